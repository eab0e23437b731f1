"""Which thread each lane stands for."""

import math
from typing import Any, NoReturn

import numpy as np

from rudatune.emulator.architectures import WARPGROUP
from rudatune.emulator.machine.launch import Launch
from rudatune.emulator.ptx.formats import U32, Array
from rudatune.emulator.ptx.kernel import Mask
from rudatune.emulator.ptx.syntax import Statement
from rudatune.emulator.reports import FaultKind


class Lanes:
    """The threads of some consecutive blocks, as positions in arrays of length `size`.

    Each block is padded to whole warps, or to whole warpgroups if the kernel uses those. `block`
    gives each lane's block among these, `thread` its thread, and `lane` its place in the warp.
    """

    def __init__(self, launch: Launch, first_block: int, blocks: int) -> None:
        self.launch, self.first_block, self.blocks = launch, first_block, blocks
        unit = launch.kernel.widest_convergence
        self.threads = -(-math.prod(launch.block) // unit) * unit  # lanes for each block
        self.size = blocks * self.threads
        self.lanes: Array = np.arange(self.size)
        self.block: Array = self.lanes // self.threads
        self.thread: Array = self.lanes % self.threads
        self.lane: Array = self.lanes & 31
        self.step = 0  # the instruction that is being executed

    def ballot(self, flags: Array) -> Array:
        """For each lane, the flags of its warp as 32 bits."""
        return np.packbits(flags, bitorder="little").view(U32).repeat(32)

    def warps_of(self, lanes: Array) -> Array:
        return np.flatnonzero(lanes.reshape(-1, 32).any(axis=1))

    def warpgroups(self, mask: Mask) -> list[int]:
        """The first lane of each warpgroup that executes this step. Each must be complete."""
        firsts = self.lanes[::WARPGROUP]
        firsts = firsts if mask is None else firsts[mask[::WARPGROUP]]
        for first in firsts[self.thread[firsts] + WARPGROUP > math.prod(self.launch.block)]:
            self.fail("illegal instruction", "this needs a whole warpgroup of 128 threads", first)
        return [int(first) for first in firsts]

    def thread_index(self, axis: int) -> Array:
        return _coordinate(self.thread, self.launch.block, axis)

    def block_index(self, axis: int) -> Array:
        return _coordinate(self.first_block + self.block, self.launch.grid, axis)

    def fail(self, kind: FaultKind, detail: str, lane: int | np.integer[Any]) -> NoReturn:
        step = self.launch.kernel.steps[self.step]
        block = tuple(int(self.block_index(axis)[lane]) for axis in range(3))
        thread = tuple(int(self.thread_index(axis)[lane]) for axis in range(3))
        statement = Statement(step.line, step.text)
        raise self.launch.kernel.fault(kind, detail, statement, block, thread)


def _coordinate(index: Array, shape: tuple[int, ...], axis: int) -> Array:
    return np.asarray(index // math.prod(shape[:axis]) % shape[axis])
