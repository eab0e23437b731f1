"""Run one kernel over its grid, and give it a duration from what it executed."""

import itertools
import math

import attrs
import numpy as np

from rudatune.emulator.architectures import MULTIPROCESSORS
from rudatune.emulator.machine.batch import Batch
from rudatune.emulator.machine.memory import GlobalMemory
from rudatune.emulator.machine.scheduler import run_batch
from rudatune.emulator.ptx.kernel import Kernel
from rudatune.emulator.reports import Counters

STEP_LIMIT = 20_000_000  # of one batch: the watchdog for a kernel that never ends
_BATCH_LANES = 8192  # enough to hide NumPy's cost per call, few enough to stay in cache
_BATCH_BYTES = 64 << 20  # of shared and local memory
_LAUNCH_NANOSECONDS = 2000
_BLOCK_NANOSECONDS = 50


@attrs.frozen(kw_only=True)
class Launch:
    kernel: Kernel
    grid: tuple[int, ...]
    block: tuple[int, ...]
    parameters: bytes
    memory: GlobalMemory
    dynamic_shared: int = 0
    devices: frozenset[int] = frozenset({0})  # whose memory it can reach
    is_cooperative: bool = False  # every block runs at once
    check_races: bool = True
    step_limit: int = STEP_LIMIT

    def run(self) -> tuple[Counters, int]:
        """What it executed, and its nanoseconds. Raises `KernelFault`."""
        blocks, threads = math.prod(self.grid), math.prod(self.block)
        ends = self.kernel.ends
        block_bytes = 1 + ends["shared"] + self.dynamic_shared + threads * ends["local"]
        at_once = max(1, min(_BATCH_LANES // max(threads, 32), _BATCH_BYTES // block_bytes))
        at_once = blocks if self.is_cooperative else at_once
        counters = Counters(launches=1)
        executed = [0] * (len(self.kernel.steps) + 1)
        slept = 0
        with np.errstate(all="ignore"):
            for first in range(0, blocks, at_once):
                batch = Batch(self, first, min(at_once, blocks - first))
                try:
                    run_batch(batch, executed)
                    counters.bank_conflicts += batch.spaces.banks.conflicts
                    slept += batch.slept
                finally:
                    batch.close()
        for step, warps in zip(self.kernel.steps, itertools.accumulate(executed), strict=False):
            if warps:
                counters.by_opcode[step.opcode] += warps
        work = counters.instructions + counters.bank_conflicts + blocks * _BLOCK_NANOSECONDS
        return counters, _LAUNCH_NANOSECONDS + slept + work // min(blocks, MULTIPROCESSORS)
