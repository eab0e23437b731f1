"""What is known about a key: look-up, staleness, shipped files and merging."""
