"""PTX's syntax, its types, and the form of a decoded kernel."""
