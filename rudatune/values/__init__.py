"""What an input or a result consists of, for copying, comparing and recording."""
