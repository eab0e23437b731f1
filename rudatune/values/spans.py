"""An array of any library as a stretch of raw memory, and its values on the host."""

from __future__ import annotations

import math
from typing import Any

import attrs
import numpy as np
from numpy.typing import NDArray

from rudatune.devices.arrays import Adapter, adapter_for
from rudatune.devices.arrays.adapter import Bytes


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


def is_raw_copyable(array: Any) -> bool:
    """Bytes alone do not copy the objects that an array refers to, nor a mask."""
    return not isinstance(array, np.ndarray) or not (
        array.dtype.hasobject or hasattr(array, "_mask")
    )


def span_of(value: Any) -> Span | None:
    """`None` unless `value` is an array whose bytes are all there is to it."""
    adapter = adapter_for(value)
    if adapter is None or not is_raw_copyable(value):
        return None
    shape, strides = tuple(value.shape), adapter.strides(value)
    address, itemsize = adapter.address(value), adapter.itemsize(value)
    low = high = address
    if math.prod(shape):
        reaches = [stride * (length - 1) for length, stride in zip(shape, strides, strict=True)]
        low += sum(reach for reach in reaches if reach < 0)
        high += sum(reach for reach in reaches if reach > 0) + itemsize
    return Span(value, adapter, address, shape, strides, itemsize, low, high)


def host_dtype(name: str, itemsize: int) -> np.dtype[Any]:
    """NumPy's dtype for `name`. bfloat16 travels as its bits, and the unknown as bytes."""
    if name == "bfloat16":
        return np.dtype(np.uint16)
    try:
        return np.dtype(name)
    except (TypeError, ValueError):
        return np.dtype(f"V{itemsize}")


def host_values(span: Span, stream: int | None) -> NDArray[Any]:
    """The elements as a NumPy array. Host memory is viewed, so it lasts as long as `span`."""
    if isinstance(span.array, np.ndarray):
        values = np.asarray(span.array)
        return values.view(np.uint16) if span.dtype_name == "bfloat16" else values
    if span.low == span.high:
        return np.empty(span.shape, host_dtype(span.dtype_name, span.itemsize))
    data = span.adapter.memory(span.array, stream).read(span.low, span.high - span.low)
    return span.view_in(data, span.low)


def bfloat16_values(bits: NDArray[Any]) -> NDArray[np.float32]:
    return np.asarray(bits.astype(np.uint32) << 16).view(np.float32)
