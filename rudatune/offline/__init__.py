"""Tuning outside the program that needs the results."""
