"""CuPy's arrays."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import cupy

from rudatune.devices.arrays.adapter import Adapter, ArrayForm, Memory, form_of
from rudatune.devices.cuda_driver import DeviceMemory


class _Handle(NamedTuple):
    value: int

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.value


class CupyAdapter(Adapter):
    library = "cupy"

    def place(self, array: Any) -> str:
        return f"cuda:{array.device.id}"

    def address(self, array: Any) -> int:
        return int(array.data.ptr)

    def current_stream(self, array: Any) -> int:
        return int(cupy.cuda.get_current_stream(array.device.id).ptr)

    def empty(self, like: Any, shape: tuple[int, ...], stream: int | None) -> Any:
        with self.on_stream(like, stream):
            return cupy.empty(shape, like.dtype)

    def allocate(self, like: Any, size: int, stream: int | None) -> Any:
        """CuPy's error for a full device is a `MemoryError` already."""
        with self.on_stream(like, stream):
            return cupy.empty(size, "uint8")

    def build(self, form: ArrayForm, buffer: Any, offset: int) -> Any:
        start = cupy.asarray(buffer).data + offset  # no copy, whoever owns the buffer
        return cupy.ndarray(form.shape, form.dtype, start, form.strides)

    def view(self, like: Any, buffer: Any, offset: int) -> Any:
        with like.device:
            return self.build(form_of(like, self), buffer, offset)

    def memory(self, array: Any, stream: int | None) -> Memory:
        handle = self.current_stream(array) if stream is None else stream
        return DeviceMemory(array.device.id, handle)

    @contextlib.contextmanager
    def on_stream(self, like: Any, stream: int | None) -> Iterator[None]:
        """CuPy's pool reuses a block only on the stream that was current when it was taken."""
        with like.device:
            if stream is None or stream == self.current_stream(like):
                yield
                return
            if hasattr(cupy.cuda.Stream, "from_external"):  # CuPy 14 deprecates ExternalStream
                external = cupy.cuda.Stream.from_external(_Handle(stream))
            else:
                external = cupy.cuda.ExternalStream(stream, like.device.id)
            with external:
                yield


CUPY = CupyAdapter()
