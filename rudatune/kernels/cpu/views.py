"""NumPy views of operands that are known by address, and conversions of their elements."""

from __future__ import annotations

import itertools
import math
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rudatune.kernels.cpu.host import CACHE_LINE
from rudatune.kernels.tasks import ITEMSIZE, DType, Layout
from rudatune.raw_memory import view_at

Array = NDArray[Any]

_BFLOAT16_BITS = np.dtype(np.uint16)  # NumPy has no such type, so it is carried as bits
_STORED_AS = {name: _BFLOAT16_BITS if name == "bfloat16" else np.dtype(name) for name in ITEMSIZE}
_QUIET_NAN = 0x7FC0
# A view into a buffer is several times quicker to make than one through the array interface.
_ALL_MEMORY = view_at(1, (sys.maxsize - 1,), (1,), np.dtype(np.uint8))


def float_type(itemsize: int) -> np.dtype[Any]:
    return np.dtype(np.float32 if itemsize == 4 else np.float64)


def aligned_empty(shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    """NumPy's own arrays start anywhere in a cache line, so some vectors would straddle two."""
    buffer = np.empty(math.prod(shape) * dtype.itemsize + CACHE_LINE, np.uint8)
    return np.ndarray(shape, dtype, buffer, -buffer.ctypes.data % CACHE_LINE)


def view_of(address: int, layout: Layout, dtype: DType) -> Array:
    return np.ndarray(layout.shape, _STORED_AS[dtype], _ALL_MEMORY, address - 1, layout.strides)


def widened(view: Array, dtype: Any) -> Array:
    """A contiguous copy, in a float type that is at least as wide."""
    if view.dtype == _BFLOAT16_BITS:
        bits = view.astype(np.uint32, order="C")
        bits <<= 16
        return bits.view(np.float32).astype(dtype, copy=False)
    return view.astype(dtype, order="C")


def store_rounded(view: Array, values: Array) -> None:
    """`view[...] = values`, to nearest. It may overwrite `values`."""
    with np.errstate(over="ignore"):
        if view.dtype != _BFLOAT16_BITS:
            view[...] = values
            return
        values = values.astype(np.float32, copy=False)
    bits, is_nan = values.view(np.uint32), np.isnan(values)
    np.right_shift(bits, 16, out=view, casting="unsafe")
    view &= 1  # a tie goes to the even neighbour
    bits += view
    bits += 0x7FFF
    np.right_shift(bits, 16, out=view, casting="unsafe")
    np.copyto(view, _QUIET_NAN, where=is_nan)


def boxes(shape: Sequence[int], most: int) -> Iterator[tuple[slice, ...]]:
    """Cover `shape` with boxes of at most `most` elements, or of one."""
    cuts: list[list[slice]] = []
    for size in reversed(shape):
        side = max(min(most, size), 1)
        cuts.insert(0, [slice(start, min(start + side, size)) for start in range(0, size, side)])
        most //= size
    return itertools.product(*cuts)
