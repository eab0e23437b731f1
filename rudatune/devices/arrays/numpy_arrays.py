"""NumPy's arrays."""

from __future__ import annotations

import ctypes
from typing import Any

import numpy as np

from rudatune.devices.arrays.adapter import Adapter, ArrayForm, Memory, form_of
from rudatune.devices.arrays.host_memory import HOST_MEMORY

_pointer_at = ctypes.c_size_t.from_address
_HEADER_BYTES = object.__basicsize__


def _address_in_struct(array: Any) -> int:
    # NumPy's ABI puts the data pointer right after the object header. Reading it there is
    # several times quicker than `array.ctypes.data`, and a warm call needs three or more.
    return _pointer_at(id(array) + _HEADER_BYTES).value


def _address_by_interface(array: Any) -> int:
    return int(array.ctypes.data)


_probe = np.empty(1)
_struct_is_readable = hasattr(ctypes, "pythonapi") and (
    _address_in_struct(_probe) == _address_by_interface(_probe)
)


class NumpyAdapter(Adapter):
    library = "numpy"
    address = staticmethod(_address_in_struct if _struct_is_readable else _address_by_interface)

    def place(self, array: Any) -> str:
        return "cpu"

    def current_stream(self, array: Any) -> int:
        return 0

    def empty(self, like: Any, shape: tuple[int, ...], stream: int | None) -> Any:
        return np.empty(shape, like.dtype)

    def allocate(self, like: Any, size: int, stream: int | None) -> Any:
        return np.empty(size, np.uint8)

    def build(self, form: ArrayForm, buffer: Any, offset: int) -> Any:
        kind: Any = np.ndarray if issubclass(form.kind, np.memmap) else form.kind
        memory = np.asarray(buffer)
        return np.ndarray.__new__(kind, form.shape, form.dtype, memory, offset, form.strides)

    def view(self, like: Any, buffer: Any, offset: int) -> Any:
        view = self.build(form_of(like, self), buffer, offset)
        if type(view) is not np.ndarray:
            view.__array_finalize__(like)  # how a subclass inherits its attributes
        view.flags.writeable = like.__array_interface__["data"][1] is False
        return view

    def memory(self, array: Any, stream: int | None) -> Memory:
        return HOST_MEMORY


NUMPY = NumpyAdapter()
