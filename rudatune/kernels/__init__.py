"""Compute only: kernels know no tuner, and are handed their cache folder and thread count."""
