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
    """Round a size up to a power, so that sizes near one another share a key.

    Args:
        x: The size. 0 and 1 are their own anchors.
        max: The result is capped at this.
        min: The result is then raised to this.
        base: 2 unless given. A fractional one gives finer buckets.

    Returns:
        The ceiling of the first power of `base` whose ceiling reaches `x`.

    Raises:
        ValueError: `x` is negative, or `base` is below 1.001.

    Example:
        >>> anchor(1000), anchor(1000, max=256), anchor(1000, base=4)
        (1024, 256, 1024)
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
    """Find how well an array's rows are aligned.

    Args:
        strides: The array's strides. The last is ignored.
        itemsize: The bytes of an element, for strides that are given in elements.

    Returns:
        The exponent of the largest power of two that divides each, in bytes. At most 10.

    Raises:
        ValueError: `itemsize` is below 1.

    Example:
        >>> stride_align((96, 4))
        5
    """
    if itemsize < 1:
        raise ValueError(f"stride_align needs an itemsize of 1 or more, not {itemsize}")
    bits = 1 << MAX_STRIDE_ALIGN
    for stride in strides[:-1]:
        bits |= operator.index(stride) * itemsize
    return (bits & -bits).bit_length() - 1


def pow2_factor(n: SupportsIndex) -> int:
    """Find how wide a vector divides a size.

    Args:
        n: The size.

    Returns:
        The exponent of the largest power of two that divides it. At most 4.

    Example:
        >>> pow2_factor(24), pow2_factor(1024)
        (3, 4)
    """
    bits = operator.index(n) | 1 << MAX_POW2_FACTOR
    return (bits & -bits).bit_length() - 1


def pointer_align(array: Any) -> int:
    """Find how well an array's first element is aligned.

    Args:
        array: An array of NumPy, Numba, CuPy or PyTorch.

    Returns:
        `pow2_factor` of its address.

    Raises:
        TypeError: It is no array.
    """
    if hasattr(array, "data_ptr"):
        return pow2_factor(array.data_ptr())
    for protocol in ("__cuda_array_interface__", "__array_interface__"):
        if (interface := getattr(array, protocol, None)) is not None:
            return pow2_factor(interface["data"][0] or 0)
    raise TypeError(f"pointer_align needs an array, not {type(array).__name__}")
