"""Running a candidate on copies of the inputs, and checking what it returns and writes."""
