"""The operations' candidates on CUDA, and the heuristics that choose among them."""

from rudatune.ops.cuda.convolution import conv_tunables
from rudatune.ops.cuda.matrix_product import matmul_tunables

__all__ = ["conv_tunables", "matmul_tunables"]
