"""The state of a batch of blocks, which run side by side as the lanes of one set of arrays."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, TypeVar, cast

import numpy as np

from rudatune.emulator.machine.lanes import Lanes
from rudatune.emulator.machine.launch import Launch
from rudatune.emulator.machine.spaces import Spaces
from rudatune.emulator.machine.specials import SPECIAL_REGISTERS
from rudatune.emulator.ptx.formats import PRED, UNSIGNED, Array, DType
from rudatune.emulator.ptx.kernel import Mask, Registers

State = TypeVar("State")
Groups = dict[int, Array]  # step: the lanes that are at it

_UNWRITTEN = 0xFFF9_FFF9_FFF9_FFF9  # a NaN at every width, and no valid address


class Batch(Lanes):
    """The registers, memory and scheduling state of the blocks that run together."""

    def __init__(self, launch: Launch, first_block: int, blocks: int) -> None:
        super().__init__(launch, first_block, blocks)
        self.live = self.thread < math.prod(launch.block)
        self.all_lanes = np.ones(self.size, bool)
        self.registers = self._initial_registers()
        self.spaces = Spaces(self)
        self.races = self.spaces.races

        self.ready: Groups = {0: self.live}
        self.stalled: Groups = {}  # these try their step again when nothing else can run
        self.yielded: Groups = {}  # these can run, but let the others go first
        self.is_spinning = False  # the last group to run seems to wait for another
        self.progress = 0  # grows whenever something happens that could wake a stalled lane
        self.ticks = 0  # steps so far, plus the time slept: the kernel's own clock
        self.slept = 0
        self.registers_in_flight: dict[int, Array] = {}  # register: the lanes that await it
        self._states: dict[object, Any] = {}

    def state(self, make: Callable[[Batch], State]) -> State:
        """What an instruction family keeps between steps, made when it is first asked for."""
        if make not in self._states:
            self._states[make] = make(self)
        return cast(State, self._states[make])

    def active(self, mask: Mask) -> Array:
        return self.all_lanes if mask is None else mask

    def add_lanes(self, groups: Groups, step: int, lanes: Array) -> None:
        groups[step] = groups[step] | lanes if step in groups else lanes

    def stall(self, lanes: Array) -> Array | None:
        """Make these lanes wait at the current step. An action returns this method's result."""
        if not lanes.any():
            return None
        self.add_lanes(self.stalled, self.step, lanes)
        return lanes

    def close(self) -> None:
        """Break the cycles, so that the arrays go now and not at the next collection."""
        self.__dict__.clear()

    def _initial_registers(self) -> Registers:
        kernel = self.launch.kernel
        unwritten = {x: self._filled(_UNWRITTEN, x) for x in set(kernel.register_types)}
        registers = [unwritten[dtype] for dtype in kernel.register_types]
        for index, constant in kernel.constants.items():
            value = SPECIAL_REGISTERS[constant](self) if isinstance(constant, str) else constant
            registers[index] = self._filled(value, kernel.register_types[index])
        return registers

    def _filled(self, value: Array | int, dtype: DType) -> Array:
        bits = PRED if dtype == PRED else UNSIGNED[dtype.itemsize]
        if isinstance(value, int):
            return np.full(self.size, value % (1 << 8 * dtype.itemsize), bits).view(dtype)
        return value.astype(bits).view(dtype)


# Executes one instruction. Returns the lanes that do not go on to the next, or None if all do.
Action = Callable[[Batch, Mask], Array | None]
