"""Spreading a list of jobs over a Ray cluster."""
