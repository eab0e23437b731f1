"""One miss: from a key with no result to a stored decision."""
