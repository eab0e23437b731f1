"""Raw bytes in the host's memory."""

from __future__ import annotations

import ctypes

import numpy as np

from rudatune.devices.arrays.adapter import Bytes
from rudatune.raw_memory import view_at


class HostMemory:
    def copy(self, target: int, source: int, size: int) -> None:
        ctypes.memmove(target, source, size)

    def fill(self, target: int, byte: int, size: int) -> None:
        ctypes.memset(target, byte, size)

    def write(self, target: int, data: Bytes) -> None:
        self.read(target, data.size)[:] = data

    def read(self, source: int, size: int) -> Bytes:
        return view_at(source, (size,), (1,), np.dtype(np.uint8)) if size else np.empty(0, np.uint8)


HOST_MEMORY = HostMemory()
