"""Loads and stores in every state space, checked for bounds, alignment and races."""

from typing import Literal, NamedTuple

import numpy as np

from rudatune.emulator.machine.banks import BankCounter
from rudatune.emulator.machine.lanes import Lanes
from rudatune.emulator.machine.memory import POISON, Allocation
from rudatune.emulator.machine.races import RaceChecker
from rudatune.emulator.ptx.formats import UNSIGNED, Array, DType
from rudatune.emulator.ptx.kernel import SHARED_OFFSET_BITS, Mask

# Where each space lies among generic addresses. The host maps nothing at these.
_WINDOW_BITS = 36
WINDOWS = {"shared": 0x81 << 36, "local": 0x82 << 36, "param": 0x83 << 36}

UNITS: dict[int, DType] = {**UNSIGNED, 16: np.dtype("V16"), 32: np.dtype("V32")}

# "plain" is an ordinary access. "volatile" may race by design. "warp" is made by a whole warp
# at once, so its lanes cannot race each other.
AccessKind = Literal["plain", "volatile", "warp"]


class Access(NamedTuple):
    """The part of an access that falls in one buffer."""

    space: str
    buffer: Array
    lanes: Array
    offsets: Array  # in bytes, one for each of `lanes`

    def units(self, width: int) -> Array:
        return self.buffer[: self.buffer.size // width * width].view(UNITS[width])

    def indices(self, width: int) -> Array:
        return self.offsets >> (width.bit_length() - 1)


class Spaces:
    """A batch's shared, local and parameter memory, and its way into global memory."""

    def __init__(self, batch: Lanes) -> None:
        self._batch = batch
        launch = batch.launch
        self.shared_start = launch.kernel.shared_start
        self.shared_end = launch.kernel.ends["shared"] + launch.dynamic_shared
        self.shared_pitch = _round_up(self.shared_end, 1024)  # keeps the banks and the swizzle
        self.shared = np.full(batch.blocks * self.shared_pitch, POISON, np.uint8)
        self._shared_bounds = np.array(
            [(self.shared_start, self.shared_end), *launch.kernel.shared_arrays]
        )
        self.shared_base = batch.block * self.shared_pitch
        self._local_pitch = _round_up(launch.kernel.ends["local"], 32)
        self._local = np.full(batch.size * self._local_pitch, POISON, np.uint8)
        self._parameters = np.frombuffer(launch.parameters, np.uint8)
        self.banks = BankCounter(batch.size)
        self.races = RaceChecker(batch, self.shared.size) if launch.check_races else None

    def load(
        self, space: str, addresses: Array, width: int, mask: Mask, kind: AccessKind = "plain"
    ) -> Array:
        """One unit of `width` bytes for every lane; zero for those outside `mask`."""
        accesses = self.locate(space, addresses, width, mask, reading=True)
        values = None
        for access in accesses:
            if access.space == "shared":
                self.banks.count(access.lanes, access.offsets, width)
                if self.races and kind != "volatile":
                    self.races.read(access.lanes, access.offsets, width, kind == "warp")
            found = access.units(width).take(access.indices(width))
            if found.size == self._batch.size:
                return found
            if values is None:
                values = np.zeros(self._batch.size, UNITS[width])
            values[access.lanes] = found
        return np.zeros(self._batch.size, UNITS[width]) if values is None else values

    def store(
        self, space: str, addresses: Array, values: Array, mask: Mask, kind: AccessKind = "plain"
    ) -> None:
        width = values.itemsize
        for access in self.locate(space, addresses, width, mask):
            if access.space == "param":
                self._batch.fail("out of bounds", "a write to a parameter", access.lanes[0])
            stored = values if access.lanes.size == values.size else values[access.lanes]
            units, indices = access.units(width), access.indices(width)
            races = self.races if kind != "volatile" else None
            before = units.take(indices) if access.space == "shared" and races else None
            units.put(indices, stored)
            if access.space == "shared":
                self.banks.count(access.lanes, access.offsets, width)
            if races and before is not None:
                races.write(access.lanes, access.offsets, before, stored, kind == "warp")
                races.check_same_address(access.lanes, access.offsets, units.take(indices), stored)

    def locate(
        self,
        space: str,
        addresses: Array,
        width: int,
        mask: Mask,
        *,
        align: int = 0,
        reading: bool = False,
    ) -> list[Access]:
        """Check an access of `width` bytes, and find the bytes that it names."""
        lanes = self._batch.lanes
        if mask is not None:
            lanes = mask.nonzero()[0]
            addresses = addresses[lanes]
        if not lanes.size:
            return []
        align = align or width
        if np.bitwise_or.reduce(addresses) & (align - 1):
            first = (addresses & (align - 1)).nonzero()[0][0]
            detail = (
                f"a {space} address that must be a multiple of {align} is {addresses[first]:#x}"
            )
            self._batch.fail("misaligned", detail, lanes[first])
        if space == "global":
            return self._in_global(lanes, addresses, width)
        if space != "generic":
            return [self._in_window(space, lanes, addresses, width, reading)]
        accesses = []
        for name, start in WINDOWS.items():
            inside = (addresses >> _WINDOW_BITS) == (start >> _WINDOW_BITS)
            if inside.any():
                relative = addresses[inside] - start
                accesses.append(self._in_window(name, lanes[inside], relative, width, reading))
                lanes, addresses = lanes[~inside], addresses[~inside]
        return accesses + self._in_global(lanes, addresses, width)

    def locate_shared(
        self, space: str, addresses: Array, width: int, mask: Mask, *, align: int = 0
    ) -> Access:
        """`locate`, for an operand that must be in shared memory. `mask` is not empty."""
        accesses = self.locate(space, addresses, width, mask, align=align)
        for access in accesses:
            if access.space != "shared":
                detail = f"expected an address in shared memory, got one in {access.space} memory"
                self._batch.fail("out of bounds", detail, access.lanes[0])
        return accesses[0]

    def allocation(self, address: int, width: int, lane: int) -> Allocation:
        """The allocation that holds these bytes of global memory."""
        launch = self._batch.launch
        found = launch.memory.find(address)
        if found is None or address + width > found.end:
            detail = f"a global access of {width} bytes at {launch.memory.describe(address)}"
            self._batch.fail("out of bounds", detail, lane)
        if found.device is not None and found.device not in launch.devices:
            detail = f"a global access to the memory of device {found.device}, which is no peer"
            self._batch.fail("out of bounds", detail, lane)
        return found

    def _in_global(self, lanes: Array, addresses: Array, width: int) -> list[Access]:
        accesses: list[Access] = []
        while lanes.size:
            lowest = addresses.argmin()
            found = self.allocation(int(addresses[lowest]), width, lanes[lowest])
            # Registered host memory can start anywhere; units are counted from an aligned start.
            skip = -found.address % width if width in UNITS else 0
            buffer, start = found.contents[skip:], found.address + skip
            if addresses.max() <= found.end - width:
                return [*accesses, Access("global", buffer, lanes, addresses - start)]
            inside = addresses <= found.end - width
            accesses.append(Access("global", buffer, lanes[inside], addresses[inside] - start))
            lanes, addresses = lanes[~inside], addresses[~inside]
        return accesses

    def _in_window(
        self, space: str, lanes: Array, addresses: Array, width: int, reading: bool
    ) -> Access:
        start, end = 0, self._batch.launch.kernel.ends[space]
        if space == "shared":
            start, end = self.shared_start, self.shared_end
            if len(self._shared_bounds) > 1:
                addresses = self._offsets_in_shared_arrays(lanes, addresses, width, reading)
            base = self.shared_base if lanes is self._batch.lanes else self.shared_base[lanes]
            access = Access(space, self.shared, lanes, addresses + base)
        elif space == "local":
            access = Access(space, self._local, lanes, addresses + lanes * self._local_pitch)
        else:
            access = Access(space, self._parameters, lanes, addresses)
        # The compiler may widen an aligned load past the end of an array, and drop the excess.
        last = end - 1 if reading and space != "param" else end - width
        if addresses.min() < start or addresses.max() > last:
            first = ((addresses < start) | (addresses > last)).argmax()
            detail = (
                f"a {space} access of {width} bytes at offset {addresses[first] - start} "
                f"of {end - start} bytes"
            )
            self._batch.fail("out of bounds", detail, lanes[first])
        return access

    def _offsets_in_shared_arrays(
        self, lanes: Array, addresses: Array, width: int, reading: bool
    ) -> Array:
        """The addresses without their arrays' numbers. Each must lie within its own array."""
        numbers = (addresses + (1 << SHARED_OFFSET_BITS - 1)) >> SHARED_OFFSET_BITS  # the nearest
        numbers = numbers.clip(0, len(self._shared_bounds) - 1)
        offsets: Array = addresses - (numbers << SHARED_OFFSET_BITS)
        starts, ends = self._shared_bounds[numbers].T
        if (outside := (offsets < starts) | (offsets > ends - (1 if reading else width))).any():
            first = outside.argmax()
            detail = (
                f"a shared access of {width} bytes at offset {offsets[first] - starts[first]} "
                f"of {'an array of ' * bool(numbers[first])}{ends[first] - starts[first]} bytes"
            )
            self._batch.fail("out of bounds", detail, lanes[first])
        return offsets


def _round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple
