"""Raw bytes in the host's memory."""

from __future__ import annotations

import ctypes

import numpy as np

from rudatune.devices.arrays.adapter import Bytes


class _Window:
    def __init__(self, address: int, size: int) -> None:
        self.__array_interface__ = {
            "version": 3,
            "typestr": "|u1",
            "shape": (size,),
            "data": (address, False),
        }


class HostMemory:
    def copy(self, target: int, source: int, size: int) -> None:
        ctypes.memmove(target, source, size)

    def fill(self, target: int, byte: int, size: int) -> None:
        ctypes.memset(target, byte, size)

    def write(self, target: int, data: Bytes) -> None:
        self.read(target, data.size)[:] = data

    def read(self, source: int, size: int) -> Bytes:
        return np.asarray(_Window(source, size)) if size else np.empty(0, np.uint8)


HOST_MEMORY = HostMemory()
