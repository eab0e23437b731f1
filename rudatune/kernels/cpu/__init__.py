"""The CPU kernels: Numba loops around routines in explicit SIMD."""
