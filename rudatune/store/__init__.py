"""Where decisions are kept: their format, and the stores that hold them."""
