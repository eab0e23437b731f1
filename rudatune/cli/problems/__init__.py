"""What to tune or time: networks, and the files that list problems."""
