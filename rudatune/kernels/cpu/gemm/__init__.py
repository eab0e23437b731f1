"""One blocked GEMM loop, and the convolutions and matrix products that are mapped onto it."""
