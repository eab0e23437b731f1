"""Dividing a kernel into work items, and running them on several threads."""
