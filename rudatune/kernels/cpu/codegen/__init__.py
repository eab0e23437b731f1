"""Generating machine code: a small SIMD language, Numba intrinsics, and the compiler."""
