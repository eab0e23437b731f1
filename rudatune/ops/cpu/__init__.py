"""The operations' candidates on the CPU, and the heuristics that choose among them."""

from rudatune.ops.cpu.convolution import conv_tunables
from rudatune.ops.cpu.matrix_product import matmul_tunables

__all__ = ["conv_tunables", "matmul_tunables"]
