"""Arrays that hold one value throughout, such as a warm-up's zeros, on which agreement is cheap."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from rudatune.values.contents import ArrayValue, contents_of
from rudatune.values.spans import host_values, span_of

_SAMPLE, _CHUNK = 16, 1 << 16

# Places among a signature's arrays. That of an array which the reference writes is given as ~place.
Places = tuple[int, ...]


def still_constant(places: Iterable[int], arrays: Sequence[Any], stream: int | None) -> bool:
    """An array that is about to be written is only sampled, since `np.empty` often gives zeros."""
    return all(
        max(place, ~place) < len(arrays)
        and is_constant(arrays[max(place, ~place)], stream, is_sampled=place < 0)
        for place in places
    )


def is_constant(array: Any, stream: int | None, *, is_sampled: bool = False) -> bool:
    if type(array) is np.ndarray:
        return _holds_one_value(array, is_sampled)
    if span := span_of(array):
        return _holds_one_value(host_values(span, stream), is_sampled)
    found = [
        each.values
        for path, each in contents_of(array, "", stream).items()
        if isinstance(each, ArrayValue) and not path.startswith((".index", ".columns", ".mask"))
    ]
    return bool(found) and all(_holds_one_value(values, is_sampled) for values in found)


def _holds_one_value(values: Any, is_sampled: bool) -> bool:
    if values.size < 2 or values.dtype.kind not in "biufc":
        return False
    first = values.item(0)
    if first == first and first != values.item(-1):
        return False
    pieces = [values.flat[:: values.size // _SAMPLE | 1]]
    if not is_sampled:
        step = max(1, _CHUNK * len(values) // values.size)
        pieces += [values[start : start + step] for start in range(0, len(values), step)]
    return all((np.isnan(each) if first != first else each == first).all() for each in pieces)
