"""An array of any library as a range of raw memory, and its values on the host."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import attrs
import numpy as np
from numpy.typing import NDArray

from rudatune.devices.arrays import Adapter, adapter_for
from rudatune.devices.arrays.adapter import Bytes
from rudatune.values.floats import bits_dtype


@attrs.frozen(eq=False)
class Span:
    """The bytes from `low` up to `high` hold every element of `array`, and perhaps gaps."""

    array: Any
    adapter: Adapter
    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    itemsize: int
    low: int
    high: int

    @property
    def dtype_name(self) -> str:
        return self.adapter.dtype_name(self.array)

    def view_in(self, data: Bytes, start: int, dtype: Any = None) -> NDArray[Any]:
        """The elements within `data`, a host copy of the memory that begins at `start`."""
        dtype = host_dtype(self.dtype_name, self.itemsize) if dtype is None else dtype
        return np.ndarray(self.shape, dtype, data.data, self.address - start, self.strides)

    def has_gaps(self) -> bool:
        expected = self.itemsize
        for stride, length in sorted(zip(map(abs, self.strides), self.shape, strict=True)):
            if length > 1 and stride:
                if stride > expected:
                    return True
                expected += stride * (length - 1)
        return False


def span_of(value: Any) -> Span | None:
    """`None` unless `value` is an array whose bytes are all there is to it."""
    adapter = adapter_for(value)
    if adapter is None:
        return None
    if isinstance(value, np.ndarray) and (value.dtype.hasobject or hasattr(value, "_mask")):
        return None
    shape, strides = tuple(value.shape), adapter.strides(value)
    address, itemsize = adapter.address(value), adapter.itemsize(value)
    low, high = reach(shape, strides, itemsize) if math.prod(shape) else (0, 0)
    return Span(value, adapter, address, shape, strides, itemsize, address + low, address + high)


def reach(shape: Sequence[int], strides: Sequence[int], itemsize: int) -> tuple[int, int]:
    """Where an array's bytes begin and end, relative to its first element."""
    steps = [stride * max(length - 1, 0) for length, stride in zip(shape, strides, strict=True)]
    return sum(min(step, 0) for step in steps), sum(max(step, 0) for step in steps) + itemsize


def overlapping(spans: list[Span]) -> Iterator[list[Span]]:
    """Groups of spans that touch the same bytes, each sorted by address."""

    def place(span: Span) -> str:
        return span.adapter.place(span.array)

    for _, on_device in itertools.groupby(sorted(spans, key=lambda s: (place(s), s.low)), place):
        group: list[Span] = []
        end = 0
        for span in on_device:
            if group and span.low >= end:
                yield group
                group = []
            group.append(span)
            end = max(end, span.high)
        yield group


def host_dtype(name: str, itemsize: int) -> np.dtype[Any]:
    """NumPy's dtype for `name`. Other floats travel as their bits, and the unknown as bytes."""
    try:
        return bits if (bits := bits_dtype(name)) is not None else np.dtype(name)
    except (TypeError, ValueError):
        return np.dtype(f"V{itemsize}")


def host_values(span: Span, stream: int | None) -> NDArray[Any]:
    """The elements as a NumPy array. Host memory is viewed, so it lasts as long as `span`."""
    if isinstance(span.array, np.ndarray):
        values, bits = np.asarray(span.array), bits_dtype(span.dtype_name)
        return values if bits is None else values.view(bits)
    if span.low == span.high:
        return np.empty(span.shape, host_dtype(span.dtype_name, span.itemsize))
    data = span.adapter.memory(span.array, stream).read(span.low, span.high - span.low)
    return span.view_in(data, span.low)
