"""Run a batch to its end.

Lanes at the same step form a group. The group at the lowest step runs first, and groups that meet
merge, so lanes that part at a branch come together again after it.
"""

import numpy as np

from rudatune.emulator.machine.batch import Batch
from rudatune.emulator.ptx.formats import Array
from rudatune.emulator.ptx.kernel import Mask, Step

# A loop that spins on what another thread will write must let that thread run now and then.
_TURNS_BEFORE_YIELDING = 4096


def run_batch(batch: Batch, executed: list[int]) -> None:
    """`executed` gains the differences, from step to step, of how many warps ran each."""
    turns, seen = 0, -1
    while batch.ready or batch.yielded or batch.blocked:
        if not batch.ready:
            if not batch.yielded and batch.progress == seen:
                _report_deadlock(batch)
            seen = -1 if batch.yielded else batch.progress
            for groups in (batch.blocked, batch.yielded):
                while groups:
                    batch.send(batch.ready, *groups.popitem())
        start = min(batch.ready)
        lanes = batch.ready.pop(start)
        turns += 1
        if batch.is_spinning or turns % _TURNS_BEFORE_YIELDING == 0:
            batch.is_spinning = False
            batch.send(batch.yielded, start, lanes)
            continue
        _run_group(batch, start, lanes, executed)
        if batch.ticks - batch.slept > batch.launch.step_limit:
            detail = f"the kernel is still running after {batch.launch.step_limit} steps"
            batch.fail("timeout", detail, lanes.argmax())


def _run_group(batch: Batch, start: int, lanes: Array, executed: list[int]) -> None:
    """Run until the group splits, jumps or meets another."""
    steps = batch.launch.kernel.steps
    if steps[start].waits and start in batch.blocked:
        lanes = lanes | batch.blocked.pop(start)
    mask = None if np.count_nonzero(lanes) == batch.size else lanes
    if steps[start].together and mask is not None:
        batch.step = start
        lanes = mask = _converge(batch, steps[start], lanes)
        if not lanes.any():
            return
    # With no other lanes alive, there are no values to preserve.
    alone = not (batch.ready or batch.blocked or batch.yielded)
    plain_mask = None if alone else mask
    stop = min(batch.ready, default=-1)
    in_flight = batch.registers_in_flight
    index, gone = start, None
    while index != stop and gone is None:
        step = steps[index]
        if in_flight and not step.registers.isdisjoint(in_flight):
            _check_in_flight(batch, index, lanes)
        if step.plain:
            step.action(batch, plain_mask)
        elif step.waits and index != start and not alone:
            break  # to meet the lanes that wait here
        else:
            batch.step = index
            gone = _run_step(batch, step, mask)
        index += 1

    warps = batch.size // 32 if mask is None else batch.warps_of(lanes).size
    executed[start] += warps
    executed[index] -= warps
    batch.ticks += index - start
    if gone is not None:
        if gone is lanes or gone is batch.everyone:
            return
        lanes = lanes & ~gone
        if not lanes.any():
            return
    batch.send(batch.ready, index, lanes)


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
    """The lanes whose partners are all here or have exited. The rest are blocked."""
    present = lanes | ~batch.live
    if step.members is None:
        complete = present.reshape(-1, step.together).all(axis=1).repeat(step.together)
    else:
        complete = step.members(batch.registers) & ~batch.ballot(present) == 0
    batch.block_here(lanes & ~complete)
    going: Array = lanes & complete
    return going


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
    batch.step = min(batch.blocked)
    lane = batch.blocked[batch.step].argmax()
    same_block = batch.block == batch.block[lane]
    places = [
        f"{count} at line {steps[index].line}"
        for index, lanes in sorted(batch.blocked.items())
        if (count := np.count_nonzero(lanes & same_block))
    ]
    batch.fail("deadlock", f"every thread of the block is waiting: {', '.join(places)}", lane)
