"""Numba's arrays: on a device, managed, and mapped."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np
from cuda.bindings import driver
from numba import cuda
from numba.cuda.cudadrv.devicearray import DeviceNDArray, ManagedNDArray
from numba.cuda.cudadrv.driver import CudaAPIError, MemoryPointer, OwnedPointer

from rudatune.devices.arrays.adapter import Adapter, ArrayForm, Memory, form_of
from rudatune.devices.arrays.numpy_arrays import NUMPY
from rudatune.devices.cuda_driver import DeviceMemory, checked, device_count, primary_context


class NumbaAdapter(Adapter):
    """Numba has no current stream. The one that an array is bound to stands in for it."""

    library = "numba"

    def place(self, array: Any) -> str:
        return f"cuda:{self._index(array)}"

    def address(self, array: Any) -> int:
        return array.gpu_data.device_ctypes_pointer.value or 0

    def current_stream(self, array: Any) -> int:
        return int(getattr(array.stream, "handle", array.stream) or 0)

    def empty(self, like: Any, shape: tuple[int, ...], stream: int | None) -> Any:
        # A bare handle could outlive its stream, so an array is bound only to that of `like`.
        bound = like.stream if stream is None or stream == self.current_stream(like) else 0
        with self._allocating(like):
            return cuda.device_array(shape, like.dtype, stream=bound)

    def allocate(self, like: Any, size: int, stream: int | None) -> Any:
        """Numba frees with `cuMemFree`, which waits for work that uses the bytes."""
        with self._allocating(like):
            return cuda.device_array(size, np.uint8)

    def build(self, form: ArrayForm, buffer: Any, offset: int) -> Any:
        data = _pointer_into(buffer, offset, form)
        return DeviceNDArray(form.shape, form.strides, form.dtype, 0, data)

    def view(self, like: Any, buffer: Any, offset: int) -> Any:
        with primary_context(self._index(like)):
            view = self.build(form_of(like, self), buffer, offset)
        view.stream = like.stream
        return view

    def memory(self, array: Any, stream: int | None) -> Memory:
        if stream is not None:
            return DeviceMemory(self._index(array), stream)
        # The arrays of one call may be bound to different streams.
        return DeviceMemory(self._index(array), self.current_stream(array), wait=True)

    def _index(self, array: Any) -> int:
        if device_count() == 1:
            return 0
        if isinstance(array.gpu_data, OwnedPointer) or not self.address(array):
            return int(array.gpu_data.context.device.id)
        # Numba gives another library's memory the context that was current, not its own.
        ordinal = driver.CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
        return int(checked(driver.cuPointerGetAttribute(ordinal, self.address(array))))

    @contextlib.contextmanager
    def _allocating(self, like: Any) -> Iterator[None]:
        try:
            with primary_context(self._index(like)):
                yield
        except CudaAPIError as error:
            if error.code != driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
                raise
            raise MemoryError(str(error)) from None


class SharedWithHostAdapter(NumbaAdapter):
    """Managed and mapped arrays, which are NumPy arrays too. Their copies are of their kind."""

    def allocate(self, like: Any, size: int, stream: int | None) -> Any:
        make = cuda.managed_array if isinstance(like, ManagedNDArray) else cuda.mapped_array
        with self._allocating(like):
            return make(size, np.uint8)

    def build(self, form: ArrayForm, buffer: Any, offset: int) -> Any:
        array = NUMPY.build(form, buffer, offset)
        array.device_setup(_pointer_into(buffer, offset, form), stream=0)
        return array

    def memory(self, array: Any, stream: int | None) -> Memory:
        """The host may read these directly, so nothing is left pending."""
        handle = self.current_stream(array) if stream is None else stream
        return DeviceMemory(self._index(array), handle, wait=True)


def _pointer_into(buffer: Any, offset: int, form: ArrayForm) -> Any:
    """`buffer` may be any library's, and lives as long as the pointer."""
    last = sum((n - 1) * abs(stride) for n, stride in zip(form.shape, form.strides, strict=True))
    size = (last + form.dtype.itemsize) * all(form.shape)
    address = driver.CUdeviceptr(buffer.__cuda_array_interface__["data"][0] + offset)
    return MemoryPointer(cuda.current_context(), address, size, owner=buffer)


NUMBA = NumbaAdapter()
NUMBA_SHARED_WITH_HOST = SharedWithHostAdapter()
