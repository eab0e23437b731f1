"""Versions of the installed compilers, read without importing them."""

from __future__ import annotations

import functools
from importlib import metadata


@functools.cache
def installed_versions(*distributions: str) -> str:
    """`"numba 0.62.1, numpy 2.3.0"`, leaving out those that are not installed."""
    found = []
    for name in distributions:
        try:
            found.append(f"{name} {metadata.version(name)}")
        except metadata.PackageNotFoundError:
            continue
    return ", ".join(found)
