"""What to tune or time: networks, and the formats of problem lists."""
