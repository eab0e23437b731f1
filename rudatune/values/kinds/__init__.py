"""One `Kind` for each family of types. A library's module is imported when its type is met."""
