"""The interpreter: a register is a NumPy array with one lane for each thread."""
