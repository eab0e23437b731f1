"""rudatune for Numba's CUDA kernels: `autotune`, which goes above `cuda.jit`."""

from rudatune.cuda.tuned_kernel import autotune

__all__ = ["autotune"]
