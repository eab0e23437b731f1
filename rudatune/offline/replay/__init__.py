"""Turning a recorded miss back into a call: its inputs, and the user's tuner and set."""
