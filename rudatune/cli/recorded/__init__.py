"""Turning recorded misses back into calls."""
