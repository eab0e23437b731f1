"""Tuned convolutions and matrix products, on the CPU and on CUDA.

`TUNER` is their `LocalTuner`, to export, clear and count their results.
"""

from rudatune.ops.convolution import conv_dgrad, conv_forward, conv_wgrad
from rudatune.ops.matrix_product import matmul
from rudatune.ops.options import ConvOptions
from rudatune.ops.packing import pack
from rudatune.ops.pool import gemm_heuristics, gemm_pool
from rudatune.ops.sets import TUNER, algorithms

__all__ = [
    "TUNER",
    "ConvOptions",
    "algorithms",
    "conv_dgrad",
    "conv_forward",
    "conv_wgrad",
    "gemm_heuristics",
    "gemm_pool",
    "matmul",
    "pack",
]
