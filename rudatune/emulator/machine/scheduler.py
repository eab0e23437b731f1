"""Run a launch, one batch of blocks at a time.

Lanes at the same step form a group. The group at the lowest step runs first, and groups that meet
merge, so lanes that diverge at a branch reconverge after it.
"""

import itertools
import math

import numpy as np

from rudatune.emulator.architectures import MULTIPROCESSORS
from rudatune.emulator.machine.batch import Batch
from rudatune.emulator.machine.launch import Launch
from rudatune.emulator.ptx.formats import Array
from rudatune.emulator.ptx.kernel import Mask, Step
from rudatune.emulator.reports import Counters

_BATCH_LANES = 8192  # enough to hide NumPy's cost per call, few enough to stay in cache
_BATCH_BYTES = 64 << 20  # of shared and local memory
_LAUNCH_NANOSECONDS = 2000
_BLOCK_NANOSECONDS = 50
# A loop that spins on what another thread will write must let that thread run now and then.
_RUNS_BEFORE_YIELDING = 4096


def run_launch(launch: Launch) -> tuple[Counters, int]:
    """Reruns what was executed, and its duration in nanoseconds. Raises `KernelFault`."""
    blocks, threads = math.prod(launch.grid), math.prod(launch.block)
    ends = launch.kernel.ends
    block_bytes = 1 + ends["shared"] + launch.dynamic_shared + threads * ends["local"]
    at_once = max(1, min(_BATCH_LANES // max(threads, 32), _BATCH_BYTES // block_bytes))
    at_once = blocks if launch.is_cooperative else at_once
    counters = Counters(launches=1)
    executed = [0] * (len(launch.kernel.steps) + 1)
    slept = 0
    with np.errstate(all="ignore"):
        for first in range(0, blocks, at_once):
            batch = Batch(launch, first, min(at_once, blocks - first))
            try:
                _run_batch(batch, executed)
                counters.bank_conflicts += batch.spaces.banks.conflicts
                slept += batch.slept
            finally:
                batch.close()
    for step, warps in zip(launch.kernel.steps, itertools.accumulate(executed), strict=False):
        if warps:
            counters.by_opcode[step.opcode] += warps
    work = counters.instructions + counters.bank_conflicts + blocks * _BLOCK_NANOSECONDS
    return counters, _LAUNCH_NANOSECONDS + slept + work // min(blocks, MULTIPROCESSORS)


def _run_batch(batch: Batch, executed: list[int]) -> None:
    """Adds to `executed`, whose prefix sums say how many warps executed each step."""
    runs, seen = 0, -1
    while batch.ready or batch.yielded or batch.stalled:
        if not batch.ready:
            if not batch.yielded and batch.progress == seen:
                _report_deadlock(batch)
            seen = -1 if batch.yielded else batch.progress
            for groups in (batch.stalled, batch.yielded):
                while groups:
                    batch.add_lanes(batch.ready, *groups.popitem())
        start = min(batch.ready)
        lanes = batch.ready.pop(start)
        runs += 1
        if batch.is_spinning or runs % _RUNS_BEFORE_YIELDING == 0:
            batch.is_spinning = False
            batch.add_lanes(batch.yielded, start, lanes)
            continue
        _run_group(batch, start, lanes, executed)
        if batch.ticks - batch.slept > batch.launch.step_limit:
            detail = f"the kernel is still running after {batch.launch.step_limit} steps"
            batch.fail("timeout", detail, lanes.argmax())


def _run_group(batch: Batch, start: int, lanes: Array, executed: list[int]) -> None:
    """Run until the group splits, jumps or meets another."""
    steps = batch.launch.kernel.steps
    if steps[start].waits and start in batch.stalled:
        lanes = lanes | batch.stalled.pop(start)
    mask = None if np.count_nonzero(lanes) == batch.size else lanes
    if steps[start].converge_width and mask is not None:
        batch.step = start
        lanes = mask = _converge(batch, steps[start], lanes)
        if not lanes.any():
            return
    # With no other lanes alive, there are no values to preserve.
    alone = not (batch.ready or batch.stalled or batch.yielded)
    register_mask = None if alone else mask
    stop = min(batch.ready, default=-1)
    in_flight = batch.registers_in_flight
    index, left = start, None
    while index != stop and left is None:
        step = steps[index]
        if in_flight and not step.registers.isdisjoint(in_flight):
            _check_in_flight(batch, index, lanes)
        if step.registers_only:
            step.action(batch, register_mask)
        elif step.waits and index != start and not alone:
            break  # to meet the lanes that wait here
        else:
            batch.step = index
            left = _run_step(batch, step, mask)
        index += 1

    warps = batch.size // 32 if mask is None else batch.warps_of(lanes).size
    executed[start] += warps
    executed[index] -= warps
    batch.ticks += index - start
    if left is not None:
        if left is lanes or left is batch.all_lanes:
            return
        lanes = lanes & ~left
        if not lanes.any():
            return
    batch.add_lanes(batch.ready, index, lanes)


def _run_step(batch: Batch, step: Step, mask: Mask) -> Array | None:
    if step.guard is not None:
        chosen = step.guard(batch.registers)
        mask = chosen if mask is None else chosen & mask
        count = np.count_nonzero(mask)
        if count == 0:
            return None
        if count == batch.size:
            mask = None
    return step.action(batch, mask)


def _converge(batch: Batch, step: Step, lanes: Array) -> Array:
    """The lanes whose whole warp, warpgroup or member mask has arrived. The others stall."""
    present = lanes | ~batch.live
    if step.members is None:
        complete = present.reshape(-1, step.converge_width).all(axis=1).repeat(step.converge_width)
    else:
        complete = step.members(batch.registers) & ~batch.ballot(present) == 0
    batch.stall(lanes & ~complete)
    complete_lanes: Array = lanes & complete
    return complete_lanes


def _check_in_flight(batch: Batch, index: int, lanes: Array) -> None:
    step = batch.launch.kernel.steps[index]
    # A move is only a renaming, which the assembler removes.
    if step.opcode.startswith(("wgmma", "mov")):
        return
    for register in step.registers.intersection(batch.registers_in_flight):
        early = batch.registers_in_flight[register] & lanes
        if early.any():
            batch.step = index
            detail = "this instruction uses the accumulator of a wgmma that is still running"
            batch.fail("missing wait", detail, early.argmax())


def _report_deadlock(batch: Batch) -> None:
    steps = batch.launch.kernel.steps
    batch.step = min(batch.stalled)
    lane = batch.stalled[batch.step].argmax()
    same_block = batch.block == batch.block[lane]
    places = [
        f"{count} at line {steps[index].line}"
        for index, lanes in sorted(batch.stalled.items())
        if (count := np.count_nonzero(lanes & same_block))
    ]
    batch.fail("deadlock", f"every thread of the block is waiting: {', '.join(places)}", lane)
