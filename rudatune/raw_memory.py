"""NumPy views of memory that is known only by its address."""

from __future__ import annotations

from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import NDArray


def view_at(
    address: int, shape: tuple[int, ...], strides: tuple[int, ...], dtype: np.dtype[Any]
) -> NDArray[Any]:
    """The caller keeps the memory alive. Making the view does not read it."""
    interface = {"version": 3, "typestr": dtype.str, "shape": shape, "strides": strides}
    return np.asarray(SimpleNamespace(__array_interface__={**interface, "data": (address, False)}))
