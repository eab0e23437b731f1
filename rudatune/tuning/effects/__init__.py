"""Keeping trials from repeating what the caller's own call does to the rest of the program."""
