"""Timing tuned calls beside a peer's, in one run."""
