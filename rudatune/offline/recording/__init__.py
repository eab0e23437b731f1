"""Writing down misses, so that they can be tuned later."""
