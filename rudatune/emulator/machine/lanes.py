"""Which thread each lane stands for."""

import math
from typing import Any, NoReturn

import numpy as np

from rudatune.emulator.machine.launch import Launch
from rudatune.emulator.ptx.formats import U32, Array
from rudatune.emulator.reports import Fault, FaultKind, KernelFault


class Lanes:
    """The threads of some consecutive blocks, as positions in arrays of length `size`.

    Each block is padded to whole warps. `block` gives each lane's block among these, `thread` its
    thread in that block, and `lane` its place in the warp.
    """

    def __init__(self, launch: Launch, first_block: int, blocks: int) -> None:
        self.launch, self.first_block, self.blocks = launch, first_block, blocks
        self.threads = -(-math.prod(launch.block) // 32) * 32  # lanes for each block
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


def _coordinate(index: Array, shape: tuple[int, ...], axis: int) -> Array:
    return np.asarray(index // math.prod(shape[:axis]) % shape[axis])
