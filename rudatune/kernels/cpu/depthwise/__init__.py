"""Depthwise layers, and grouped ones whose groups fit in a vector: channels lie in the lanes."""
