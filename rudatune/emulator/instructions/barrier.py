"""Barriers of a block and of a warp. Threads that have exited count as having arrived.

A lane that must wait is stalled, and runs the instruction again later; by then another lane's
arrival may have released it.
"""

import numpy as np

from rudatune.emulator.instructions.decoder import Decoder, instruction
from rudatune.emulator.machine.batch import Action, Batch
from rudatune.emulator.machine.races import CLOCK_SIZE
from rudatune.emulator.ptx.formats import PRED, U32, Array
from rudatune.emulator.ptx.kernel import Mask


class _BlockBarrier:
    """One numbered barrier (a block has sixteen), for every block of the batch."""

    def __init__(self, batch: Batch) -> None:
        self._batch = batch
        self.arrived = np.zeros(batch.size, bool)
        self.waiting = np.zeros(batch.size, bool)
        self.released = np.zeros(batch.size, bool)
        self.votes = np.zeros(batch.size, bool)
        self.trues = np.zeros(batch.size, U32)  # of the round that released the lane
        self.falses = np.zeros(batch.size, U32)
        self._clocks = np.zeros((batch.blocks, CLOCK_SIZE), np.int64)

    def arrive(self, lanes: Array, votes: Array | None, *, wait: bool) -> None:
        batch = self._batch
        new = lanes & ~self.waiting & ~self.released
        if not new.any():
            return
        batch.progress += 1
        self.arrived |= new
        self.waiting |= new & wait
        self.votes = np.where(new, False if votes is None else votes, self.votes)
        self._publish(new)

    def try_release(self, expected: int | None) -> None:
        """Release the blocks in which all, or `expected`, threads have arrived."""
        batch = self._batch
        present = np.asarray((self.arrived | ~batch.live).reshape(batch.blocks, -1, 32).all(axis=2))
        if expected is None:
            complete = present.all(axis=1)
        else:
            started = self.arrived.reshape(batch.blocks, -1, 32).any(axis=2)
            complete = 32 * (present & started).sum(axis=1) >= expected
        done = complete.repeat(batch.threads)
        leaving = done & self.waiting
        if not (done & self.arrived).any():
            return
        for tally, votes in ((self.trues, self.votes), (self.falses, ~self.votes)):
            counts = (votes & self.arrived).reshape(batch.blocks, -1).sum(axis=1)
            tally[leaving] = counts[batch.block[leaving]]
        if batch.races:
            if expected is None:
                self._publish(done & ~batch.live)
            warps = batch.warps_of(leaving)
            batch.races.acquire(warps, self._clocks[batch.block[warps * 32]])
            self._clocks[complete] = 0
        batch.progress += 1
        self.released |= leaving
        self.waiting &= ~done
        self.arrived &= ~done

    def _publish(self, lanes: Array) -> None:
        batch = self._batch
        if batch.races and (warps := batch.warps_of(lanes)).size:
            np.maximum.at(self._clocks, batch.block[warps * 32], batch.races.release(warps))


def _block_barriers(batch: Batch) -> dict[int, _BlockBarrier]:
    return {}


@instruction("bar", "barrier")
def block_barrier(op: Decoder) -> Action:
    op.option("cta")
    op.option("aligned")
    mode = op.require("sync", "arrive", "red")
    operands, reduction, write, vote = list(op.operands(1, 2, 3, 4)), "", None, None
    if mode == "red":
        reduction = op.require("popc", "and", "or")
        op.require("u32" if reduction == "popc" else "pred")
        write, vote = op.target(operands.pop(0)), op.source(operands.pop(), PRED)
    number, *counts = (op.source(x, U32) for x in operands)
    simple = mode == "sync" and not counts and operands[0].isdigit()
    op.waits = True

    def run(batch: Batch, mask: Mask) -> Array | None:
        registers, barriers = batch.registers, batch.state(_block_barriers)
        lanes = batch.active(mask)
        everyone_is_here = mask is None or not (batch.live & ~mask).any()
        if simple and everyone_is_here and not any(x.released.any() for x in barriers.values()):
            barriers.pop(int(operands[0]), None)
            if batch.races:
                batch.races.sync_blocks()
            return None
        numbers, held = number(registers), np.zeros(batch.size, bool)
        for which in np.unique(numbers[lanes]).tolist():
            arriving = lanes & (numbers == which)
            if which not in barriers:
                barriers[which] = _BlockBarrier(batch)
            barrier = barriers[which]
            barrier.arrive(arriving, vote(registers) if vote else None, wait=mode != "arrive")
            barrier.try_release(int(counts[0](registers)[arriving.argmax()]) if counts else None)
            leaving = arriving & barrier.released
            barrier.released &= ~leaving
            held |= arriving & barrier.waiting
            if write:
                results = {
                    "popc": barrier.trues,
                    "or": barrier.trues > 0,
                    "and": barrier.falses == 0,
                }
                write(registers, leaving, results[reduction])
        return batch.stall(held)

    return run


class _WarpBarrier:
    """The state of `bar.warp.sync`. A warp's lanes may wait at different instructions."""

    def __init__(self, batch: Batch) -> None:
        self.waiting = np.zeros(batch.size, bool)
        self.released = np.zeros(batch.size, bool)
        self.members = np.zeros(batch.size, U32)


@instruction("bar.warp.sync")
def warp_barrier(op: Decoder) -> Action:
    members = op.source(op.operands(1)[0], U32)
    op.waits = True

    def run(batch: Batch, mask: Mask) -> Array | None:
        barrier, lanes = batch.state(_WarpBarrier), batch.active(mask)
        new = lanes & ~barrier.waiting & ~barrier.released
        barrier.members = np.where(new, members(batch.registers), barrier.members)
        barrier.waiting |= new
        absent = barrier.members & ~batch.ballot(barrier.waiting | ~batch.live)
        complete = barrier.waiting & (absent == 0)
        batch.progress += bool((new | complete).any())
        if batch.races:
            batch.races.sync_warps(batch.warps_of(complete))
        barrier.waiting &= ~complete
        barrier.released = (barrier.released | complete) & ~lanes
        return batch.stall(lanes & barrier.waiting)

    return run
