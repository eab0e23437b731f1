"""Helpers that turn sizes, strides and addresses into the buckets of a key."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any, SupportsIndex

MAX_STRIDE_ALIGN = 10
MAX_POW2_FACTOR = 4


def anchor(
    x: SupportsIndex, max: int | None = None, min: int | None = None, base: float | None = None
) -> int:
    """Round `x` up to the next power of `base` (2), cap it at `max`, then raise it to `min`.

    0 and 1 are their own anchors. A fractional base gives finer buckets: the result is the
    ceiling of the first power whose ceiling reaches `x`.
    """
    size = operator.index(x)
    if size < 0:
        raise ValueError(f"anchor needs a size of 0 or more, not {size}")
    if base is not None and not 1.001 <= base < math.inf:
        raise ValueError(f"anchor needs a finite base of at least 1.001, not {base!r}")
    if size > 1:
        size = 1 << (size - 1).bit_length() if base is None else _next_power(size, base)
    if max is not None and size > max:
        size = max
    if min is not None and size < min:
        size = min
    return size


@functools.lru_cache(maxsize=1024)
def _next_power(size: int, base: float) -> int:
    # The logarithm is only a starting point: it puts 125 above 5**3. Integers decide.
    numerator, denominator = float(base).as_integer_ratio()
    exponent = max(0, int(math.log(size - 1, base)) - 1)
    while (ceiling := -(-(numerator**exponent) // denominator**exponent)) < size:
        exponent += 1
    return int(ceiling)


def stride_align(strides: Sequence[int], *, itemsize: int = 1) -> int:
    """The exponent of the largest power of two that divides every stride but the last.

    It counts bytes and is at most 10. Pass `itemsize` for strides given in elements.
    """
    if itemsize < 1:
        raise ValueError(f"stride_align needs an itemsize of 1 or more, not {itemsize}")
    bits = 1 << MAX_STRIDE_ALIGN
    for stride in strides[:-1]:
        bits |= operator.index(stride) * itemsize
    return (bits & -bits).bit_length() - 1


def pow2_factor(n: SupportsIndex) -> int:
    """The exponent of the largest power of two that divides `n`, at most 4."""
    bits = operator.index(n) | 1 << MAX_POW2_FACTOR
    return (bits & -bits).bit_length() - 1


def pointer_align(array: Any) -> int:
    """`pow2_factor` of the address of an array from NumPy, Numba, CuPy or PyTorch."""
    if hasattr(array, "data_ptr"):
        return pow2_factor(array.data_ptr())
    for protocol in ("__cuda_array_interface__", "__array_interface__"):
        if (interface := getattr(array, protocol, None)) is not None:
            return pow2_factor(interface["data"][0] or 0)
    raise TypeError(f"pointer_align needs an array, not {type(array).__name__}")
