"""The mode `adaptive`: answer at once, time the calls, and spend a share of that on trials."""
