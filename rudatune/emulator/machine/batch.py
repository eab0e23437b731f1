"""The state of a batch of blocks, which run side by side as the lanes of one set of arrays."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar, cast

import numpy as np

from rudatune.emulator.machine.races import RaceChecker
from rudatune.emulator.machine.spaces import Spaces
from rudatune.emulator.machine.specials import SPECIAL_REGISTERS
from rudatune.emulator.ptx.formats import PRED, U32, UNSIGNED, Array, DType
from rudatune.emulator.ptx.kernel import Mask, Registers
from rudatune.emulator.reports import Fault, FaultKind, KernelFault

if TYPE_CHECKING:
    from rudatune.emulator.machine.launch import Launch

State = TypeVar("State")
Groups = dict[int, Array]  # step: the lanes that are at it

_UNWRITTEN = 0xFFF9_FFF9_FFF9_FFF9  # a NaN at every width, and no valid address


class Batch:
    launch: Launch
    first_block: int
    # For each lane: its block in the batch, its thread in the block, and its place in the warp.
    block: Array
    thread: Array
    lane: Array

    def __init__(self, launch: Launch, first_block: int, blocks: int) -> None:
        self.launch = launch
        self.first_block = first_block
        self.blocks = blocks
        self.threads = -(-math.prod(launch.block) // 32) * 32  # lanes for each block
        self.size = blocks * self.threads
        self.lanes = np.arange(self.size)
        self.block, self.thread = np.divmod(self.lanes, self.threads)
        self.lane = self.lanes & 31
        self.live = self.thread < math.prod(launch.block)
        self.everyone = np.ones(self.size, bool)
        self.registers = self._initial_registers()
        self.spaces = Spaces(self)
        self.races = RaceChecker(self, self.spaces.shared.size) if launch.check_races else None

        self.step = 0
        self.ready: Groups = {0: self.live}
        self.blocked: Groups = {}  # these try their step again when nothing else can run
        self.yielded: Groups = {}  # these can run, but let the others go first
        self.is_spinning = False  # the last group to run seems to wait for another
        self.progress = 0  # moves whenever something happens that could unblock a lane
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
        return self.everyone if mask is None else mask

    def send(self, groups: Groups, step: int, lanes: Array) -> None:
        groups[step] = groups[step] | lanes if step in groups else lanes

    def block_here(self, lanes: Array) -> Array | None:
        """Hold these lanes at the current step. An action returns what this does."""
        if not lanes.any():
            return None
        self.send(self.blocked, self.step, lanes)
        return lanes

    def ballot(self, flags: Array) -> Array:
        """For each lane, the flags of its warp as 32 bits."""
        return np.packbits(flags, bitorder="little").view(U32).repeat(32)

    def warps_of(self, lanes: Array) -> Array:
        return np.flatnonzero(lanes.reshape(-1, 32).any(axis=1))

    def thread_index(self, axis: int) -> Array:
        return _coordinate(self.thread, self.launch.block, axis)

    def block_index(self, axis: int) -> Array:
        return _coordinate(self.first_block + self.block, self.launch.grid, axis)

    def fail(self, kind: FaultKind, detail: str, lane: int | np.integer[Any]) -> NoReturn:
        kernel = self.launch.kernel
        step = kernel.steps[self.step]
        fault = Fault(
            kind=kind,
            detail=detail,
            kernel=kernel.function.name,
            line=step.line,
            instruction=step.text,
            block=tuple(int(self.block_index(axis)[lane]) for axis in range(3)),
            thread=tuple(int(self.thread_index(axis)[lane]) for axis in range(3)),
        )
        raise KernelFault(fault)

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


def _coordinate(index: Array, shape: tuple[int, ...], axis: int) -> Array:
    return np.asarray(index // math.prod(shape[:axis]) % shape[axis])
