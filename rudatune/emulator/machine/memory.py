"""Global memory: the allocations of every device, in one address space."""

import bisect
import mmap

import attrs
import numpy as np

from rudatune.emulator.ptx.formats import Array

POISON = 0xFF  # a NaN in every floating-point format, so that reading it shows
_FIRST_ADDRESS = 0x10 << 40  # nothing of the host's is mapped here
_ALIGNMENT = 512
_GAP = 1 << 20  # between allocations, so that an overrun does not land in a neighbour
_LARGEST_POISONED = 64 << 20  # larger ones stay untouched, and cost nothing until used


@attrs.define(eq=False)
class Allocation:
    """One range of global memory, with the NumPy array that holds its bytes."""

    address: int
    contents: Array  # bytes
    device: int | None  # None if every device can reach it
    on_host: bool = False  # the host can use the same address
    managed: bool = False

    @property
    def end(self) -> int:
        return self.address + self.contents.size


class GlobalMemory:
    """Device addresses are never reused, so a use after free is always out of bounds."""

    def __init__(self) -> None:
        self._next = _FIRST_ADDRESS
        self._starts: list[int] = []
        self._allocations: dict[int, Allocation] = {}

    def allocate(self, size: int, device: int | None = None) -> Allocation:
        allocation = Allocation(self._next, _fresh_bytes(size), device)
        self._next += (size + _GAP) // _ALIGNMENT * _ALIGNMENT
        return self.add(allocation)

    def allocate_on_host(self, size: int, *, managed: bool = False) -> Allocation:
        padded = _fresh_bytes(size + _ALIGNMENT)
        contents = padded[-padded.ctypes.data % _ALIGNMENT :][:size]
        return self.add(Allocation(contents.ctypes.data, contents, None, True, managed))

    def add(self, allocation: Allocation) -> Allocation:
        self._allocations[allocation.address] = allocation
        bisect.insort(self._starts, allocation.address)
        return allocation

    def free(self, address: int) -> None:
        self._starts.remove(address)
        del self._allocations[address]

    def find(self, address: int) -> Allocation | None:
        allocation = self.nearest_below(address)
        return allocation if allocation and address < allocation.end else None

    def nearest_below(self, address: int) -> Allocation | None:
        index = bisect.bisect_right(self._starts, address)
        return self._allocations[self._starts[index - 1]] if index else None

    def owned_by(self, device: int) -> list[Allocation]:
        return [x for x in list(self._allocations.values()) if x.device == device]

    def describe(self, address: int) -> str:
        """Where an address lies, for a report."""
        below = self.nearest_below(address + _GAP // 2)
        if below is None or address > below.end + _GAP // 2:
            return f"{address:#x}, which is in no allocation"
        return f"offset {address - below.address} of an allocation of {below.contents.size} bytes"


def _fresh_bytes(size: int) -> Array:
    if size <= _LARGEST_POISONED:
        return np.full(size, POISON, np.uint8)
    no_reserve = 0x4000  # MAP_NORESERVE, which `mmap` names only from Python 3.13
    return np.frombuffer(mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | no_reserve), np.uint8)
