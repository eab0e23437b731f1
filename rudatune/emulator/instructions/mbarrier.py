"""`mbarrier`. The bulk copies that it tracks complete only when a thread waits for them."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from rudatune.emulator.instructions.decoder import Decoder, instruction
from rudatune.emulator.machine.batch import Action, Batch
from rudatune.emulator.machine.races import CLOCK_SIZE
from rudatune.emulator.machine.spaces import UNITS
from rudatune.emulator.ptx.formats import U32, U64, Array
from rudatune.emulator.ptx.kernel import Mask, Reader

_LIMIT = 2**20 - 1  # of arrivals, and of bytes outstanding


class BulkCopy(NamedTuple):
    """A TMA copy in flight."""

    offsets: Array  # of each 16 bytes in shared memory
    data: Array
    cells: Array | None  # the race checker's


class MBarrier:
    """One mbarrier of one block: its phase, and the arrivals and bytes that are pending."""

    def __init__(self, batch: Batch, offset: int, count: int) -> None:
        self._batch = batch
        self._engine = offset // 8
        self.expected = self.pending = count
        self.pending_bytes = 0
        self.phase = 0
        self.copies: list[BulkCopy] = []
        self._current_clock = np.zeros(CLOCK_SIZE, np.int64)  # the clock of the phase under way
        self.clock = self._current_clock.copy()  # of the phases that are complete

    def arrive(self, lanes: Array, count: int) -> None:
        batch = self._batch
        if count > self.pending:
            detail = f"{count} arrivals at an mbarrier that expects {self.pending} more"
            batch.fail("illegal instruction", detail, lanes[-1])
        if batch.races:
            clocks = batch.races.release(np.unique(lanes >> 5))
            np.maximum(self._current_clock, clocks.max(axis=0), out=self._current_clock)
        self.pending -= count
        self._try_advance()

    def complete_copies(self) -> None:
        """Complete pending copies, oldest first, until the phase ends."""
        batch, phase = self._batch, self.phase
        while self.copies and self.phase == phase:
            copy = self.copies.pop(0)
            batch.spaces.shared.view(UNITS[16]).put(copy.offsets >> 4, copy.data)
            if batch.races and copy.cells is not None:
                batch.races.finish_engine_write(copy.cells, self._engine, self._current_clock)
            self.pending_bytes -= copy.data.nbytes
            self._try_advance()

    def _try_advance(self) -> None:
        self._batch.progress += 1
        if self.pending == 0 and self.pending_bytes == 0:
            self.phase += 1
            self.pending = self.expected
            self.clock = self._current_clock.copy()


def _mbarriers(batch: Batch) -> dict[int, MBarrier]:
    return {}


def find_mbarriers(
    batch: Batch, space: str, addresses: Array, mask: Mask
) -> Iterator[tuple[MBarrier, Array]]:
    """Each mbarrier that the lanes name, with those lanes."""
    access = batch.spaces.locate_shared(space, addresses, 8, mask)
    known = batch.state(_mbarriers)
    order = np.argsort(access.offsets, kind="stable")
    offsets, starts = np.unique(access.offsets[order], return_index=True)
    groups = np.split(access.lanes[order], starts[1:])
    for offset, lanes in zip(offsets.tolist(), groups, strict=True):
        if offset not in known:
            batch.fail("illegal instruction", "this mbarrier is not initialised", lanes[0])
        yield known[offset], lanes


def _barrier_operand(op: Decoder, operand: str) -> tuple[str, Reader]:
    op.needs(80)
    op.require("b64")
    op.option("release", "acquire")
    op.option("cta", "cluster")
    return op.space("shared"), op.address(operand)


@instruction("mbarrier.init", "mbarrier.inval")
def initialise(op: Decoder) -> Action:
    a, *counts = op.operands(2 if op.name == "mbarrier.init" else 1)
    space, address = _barrier_operand(op, a)
    read = op.source(counts[0], U32) if counts else None

    def run(batch: Batch, mask: Mask) -> None:
        access = batch.spaces.locate_shared(space, address(batch.registers), 8, mask)
        known = batch.state(_mbarriers)
        for lane, offset in zip(access.lanes, access.offsets.tolist(), strict=True):
            if read is None:
                known.pop(offset, None)
                continue
            count = int(read(batch.registers)[lane])
            if not 1 <= count <= _LIMIT:
                batch.fail("illegal instruction", f"an mbarrier cannot count {count}", lane)
            known[offset] = MBarrier(batch, offset, count)

    return run


@instruction("mbarrier.arrive", "mbarrier.expect_tx")
def arrive(op: Decoder) -> Action:
    arrives = op.name == "mbarrier.arrive"
    expects = bool(op.option("expect_tx")) or not arrives
    if expects:
        op.needs(90)
    if not arrives:
        op.option("relaxed")
    d, a, *amounts = op.operands(2, 3) if arrives else ["_", *op.operands(2)]
    space, address = _barrier_operand(op, a)
    write, amount = op.target(d), op.source(amounts[0] if amounts else "1", U32)

    def run(batch: Batch, mask: Mask) -> None:
        phases = np.zeros(batch.size, U64)
        for barrier, lanes in find_mbarriers(batch, space, address(batch.registers), mask):
            phases[lanes] = barrier.phase
            total = int(amount(batch.registers)[lanes].sum())
            if expects:
                barrier.pending_bytes += total
                if barrier.pending_bytes > _LIMIT:
                    detail = f"an mbarrier cannot expect {barrier.pending_bytes} bytes"
                    batch.fail("illegal instruction", detail, lanes[0])
            if arrives:
                barrier.arrive(lanes, lanes.size if expects else total)
        write(batch.registers, mask, phases)

    return run


@instruction("mbarrier.try_wait", "mbarrier.test_wait")
def wait(op: Decoder) -> Action:
    """`try_wait` stalls with no time limit, so a wait that cannot end is a deadlock."""
    stalls = op.name == "mbarrier.try_wait"
    op.needs(90 if stalls else 80)
    d, a, token = op.operands(*((3, 4) if stalls else (3,)))[:3]
    awaited = op.source(token, U32 if op.option("parity") else U64)
    space, address = _barrier_operand(op, a)
    write = op.target(d)
    op.waits = True

    def run(batch: Batch, mask: Mask) -> Array | None:
        parity, done = awaited(batch.registers) & 1, np.zeros(batch.size, bool)
        for barrier, lanes in find_mbarriers(batch, space, address(batch.registers), mask):
            if (parity[lanes] == barrier.phase & 1).any():
                barrier.complete_copies()
            passing = lanes[parity[lanes] != barrier.phase & 1]
            done[passing] = True
            if batch.races:
                batch.races.acquire(passing >> 5, barrier.clock)
        waiting = batch.active(mask) & ~done
        write(batch.registers, done if stalls else mask, done)
        if stalls:
            return batch.stall(waiting)
        if not waiting.any():
            return None
        batch.add_lanes(batch.yielded, batch.step + 1, waiting)
        return waiting

    return run
