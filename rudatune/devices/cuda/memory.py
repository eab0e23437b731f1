"""Raw bytes in a GPU's memory."""

from __future__ import annotations

import numpy as np
from cuda.bindings import driver

from rudatune.devices.arrays.adapter import Bytes
from rudatune.devices.cuda.context import checked, primary_context


class DeviceMemory:
    """With `wait`, each change ends before it returns, and so is seen from every stream."""

    def __init__(self, index: int, stream: int, *, wait: bool = False) -> None:
        self._context, self._stream, self._waits = primary_context(index), stream, wait

    def copy(self, target: int, source: int, size: int) -> None:
        if size:
            with self._context:
                checked(driver.cuMemcpyAsync(target, source, size, self._stream))
                self._finish(self._waits)

    def fill(self, target: int, byte: int, size: int) -> None:
        if size:
            with self._context:
                checked(driver.cuMemsetD8Async(target, byte, size, self._stream))
                self._finish(self._waits)

    def write(self, target: int, data: Bytes) -> None:
        data = np.ascontiguousarray(data)
        self._transfer(target, data.ctypes.data, data.size)

    def read(self, source: int, size: int) -> Bytes:
        data = np.empty(size, np.uint8)
        self._transfer(data.ctypes.data, source, size)
        return data

    def _transfer(self, target: int, source: int, size: int) -> None:
        """With unified addresses, the driver sees which side is the host's."""
        if size:
            with self._context:
                checked(driver.cuMemcpyAsync(target, source, size, self._stream))
                self._finish(True)

    def _finish(self, wait: bool) -> None:
        if wait:
            checked(driver.cuStreamSynchronize(self._stream))
