"""Lets numba-cuda 0.30 compile under NumPy 2.5, which has removed `np.row_stack`.

One of numba-cuda's modules uses the name, and only while it is being imported.
"""

import contextlib
import importlib
from collections.abc import Iterator

import numpy as np

NEEDS_ROW_STACK = "numba.cuda.np.arrayobj"


@contextlib.contextmanager
def row_stack_defined() -> Iterator[None]:
    is_missing = "row_stack" not in vars(np)
    vars(np).setdefault("row_stack", np.vstack)
    try:
        yield
    finally:
        if is_missing:
            vars(np).pop("row_stack", None)


def import_numba_array_support() -> None:
    """Call this before numba-cuda's first compile, which would import that module by itself."""
    if "row_stack" not in vars(np):
        with row_stack_defined():
            importlib.import_module(NEEDS_ROW_STACK)
