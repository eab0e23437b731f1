"""Work in child processes: compiling candidates ahead, and isolating their first runs."""
