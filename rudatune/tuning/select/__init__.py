"""Which candidates a tuning tries, and in what order."""
