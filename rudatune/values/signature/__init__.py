"""A call's signature: what can be read of its inputs without touching an array's values."""
