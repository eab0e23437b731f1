"""What the package needs from an array library, and from the memory that its arrays live in."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

Bytes = NDArray[np.uint8]

_name_of = functools.cache(str)  # NumPy takes microseconds to print a dtype


class ArrayForm(NamedTuple):
    """What it takes to see some bytes as an array."""

    kind: type
    dtype: Any  # the library's own
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in bytes


class Memory(Protocol):
    """Raw bytes on one device. On a GPU every method is ordered on one stream."""

    def copy(self, target: int, source: int, size: int) -> None: ...

    def fill(self, target: int, byte: int, size: int) -> None: ...

    def write(self, target: int, data: Bytes) -> None:
        """Copy from the host. `data` may be dropped as soon as this returns."""

    def read(self, source: int, size: int) -> Bytes:
        """The bytes on the host, once earlier work is done. Host memory is viewed, not copied."""


class Adapter(Protocol):
    """One array library. `stream` is a handle, and `None` the library's current stream."""

    library: str

    def place(self, array: Any) -> str:
        """`"cpu"` or `"cuda:N"`."""

    def address(self, array: Any) -> int:
        """Of the element at index zero."""

    def strides(self, array: Any) -> tuple[int, ...]:
        """In bytes."""
        return tuple(array.strides)

    def itemsize(self, array: Any) -> int:
        return int(array.dtype.itemsize)

    def dtype_name(self, array: Any) -> str:
        """As NumPy prints it, such as `"float32"`; also `"bfloat16"`."""
        return _name_of(array.dtype)

    def current_stream(self, array: Any) -> int: ...

    def empty(self, like: Any, shape: tuple[int, ...], stream: int | None) -> Any:
        """A new contiguous array with the dtype and device of `like`."""

    def allocate(self, like: Any, size: int, stream: int | None) -> Any:
        """`size` new bytes on the device of `like`, as an array. Raises `MemoryError`.

        They may be dropped while work on `stream` still uses them.
        """

    def build(self, form: ArrayForm, buffer: Any, offset: int) -> Any:
        """An array on the library's current device, whose first element is `buffer[offset]`."""

    def view(self, like: Any, buffer: Any, offset: int) -> Any:
        """`build` in the form of `like`, on its device and with the rest of its state."""

    def memory(self, array: Any, stream: int | None) -> Memory: ...


def form_of(array: Any, adapter: Adapter) -> ArrayForm:
    return ArrayForm(type(array), array.dtype, tuple(array.shape), adapter.strides(array))
