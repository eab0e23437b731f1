"""Winograd's convolutions, which trade multiplications for additions."""
