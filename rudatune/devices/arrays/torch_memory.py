"""Raw bytes on any of PyTorch's GPUs.

PyTorch cannot make a tensor of an address, so an address is looked up among the storages of the
tensors whose addresses have been given out.
"""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from rudatune.devices.arrays.adapter import Bytes

_serials = itertools.count(1)
_storages: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()  # with a serial each


def address_of(tensor: Any) -> int:
    _storages.setdefault(storage := tensor.untyped_storage(), next(_serials))
    return _start_of(storage) + int(tensor.storage_offset() * tensor.element_size())


def _start_of(storage: Any) -> int:
    """On MPS a pointer is a buffer's handle, so ranges that began there would seem to overlap."""
    return _storages[storage] << 40 if storage.device.type == "mps" else int(storage.data_ptr())


class StorageMemory:
    """`on_stream()` is a context manager that makes the wanted stream the current one."""

    def __init__(self, place: Any, on_stream: Callable[[], Any]) -> None:
        self._place, self._on_stream = place, on_stream

    def copy(self, target: int, source: int, size: int) -> None:
        with self._on_stream():
            self._bytes(target, size).copy_(self._bytes(source, size))

    def fill(self, target: int, byte: int, size: int) -> None:
        with self._on_stream():
            self._bytes(target, size).fill_(byte)

    def write(self, target: int, data: Bytes) -> None:
        with self._on_stream():
            self._bytes(target, data.size).copy_(torch.from_numpy(np.array(data)))

    def read(self, source: int, size: int) -> Bytes:
        with self._on_stream():
            return np.asarray(self._bytes(source, size).to("cpu", copy=True))

    def _bytes(self, address: int, size: int) -> Any:
        empty = torch.empty(0, dtype=torch.uint8, device=self._place)
        for storage in filter(None, [held() for held in reversed(_storages.keyrefs())]):
            offset = address - _start_of(storage)
            if storage.device == self._place and 0 <= offset <= storage.nbytes() - size:
                return empty.set_(storage, offset, (size,))
        if size:
            raise RuntimeError(f"no tensor's storage holds the {size} bytes at {address:#x}")
        return empty
