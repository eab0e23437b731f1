"""Tuned convolutions and matrix products, on the CPU and on CUDA."""

from rudatune.ops.convolution import conv_dgrad, conv_forward, conv_wgrad
from rudatune.ops.matrix_product import matmul
from rudatune.ops.options import ConvOptions

__all__ = ["ConvOptions", "conv_dgrad", "conv_forward", "conv_wgrad", "matmul"]
