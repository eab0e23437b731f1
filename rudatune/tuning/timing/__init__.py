"""Timing the candidates that passed the check, and picking the fastest."""
