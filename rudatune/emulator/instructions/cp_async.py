"""`cp.async`. A copy completes only at its wait, and until then its target holds NaN."""

from typing import NamedTuple

import numpy as np

from rudatune.emulator.instructions.decoder import Decoder, instruction
from rudatune.emulator.instructions.load_store import PREFETCH_SIZES
from rudatune.emulator.machine.batch import Action, Batch
from rudatune.emulator.machine.memory import POISON
from rudatune.emulator.machine.spaces import UNITS
from rudatune.emulator.ptx.formats import PRED, U8, U32, Array
from rudatune.emulator.ptx.kernel import Mask, Reader
from rudatune.emulator.ptx.syntax import parse_number
from rudatune.emulator.reports import Unsupported


class _Copy(NamedTuple):
    """A copy in flight. Each field has one entry for each lane that took part."""

    lanes: Array
    groups: Array
    offsets: Array
    data: Array

    def where(self, chosen: Array) -> "_Copy":
        return _Copy(*(field[chosen] for field in self))


class _Queue:
    """The copies in flight in a batch."""

    def __init__(self, batch: Batch) -> None:
        self.committed = np.zeros(batch.size, np.int64)  # groups so far, for each lane
        self.copies: list[_Copy] = []


@instruction("cp.async")
def copy(op: Decoder) -> Action:
    op.needs(80)
    bypasses_l1 = op.require("ca", "cg") == "cg"
    if (op.space("shared"), op.space("global")) != ("shared", "global"):
        raise Unsupported("`cp.async` copies from .global to .shared")
    op.option(*PREFETCH_SIZES)
    op.cache_hint()
    d, a, size, *limit = op.operands(3, 4)
    width = parse_number(size)
    if width not in ((16,) if bypasses_l1 else (4, 8, 16)):
        raise Unsupported(f"this form does not copy {width} bytes")
    op.stores("shared", width)
    target, source = op.address(d), op.address(a)
    wanted = _bytes_to_read(op, limit[0] if limit else size, width)
    poison = np.full(width, POISON, U8).view(UNITS[width])

    def run(batch: Batch, mask: Mask) -> None:
        registers, spaces = batch.registers, batch.spaces
        data = _fetch(batch, source(registers), wanted(registers) * batch.active(mask), width)
        access = spaces.locate_shared("shared", target(registers), width, mask)
        spaces.banks.count(access.lanes, access.offsets, width)
        if batch.races:
            batch.races.start_write(access.lanes, access.offsets, width)
        access.units(width).put(access.indices(width), poison)
        queue = batch.state(_Queue)
        groups = queue.committed[access.lanes]
        queue.copies.append(_Copy(access.lanes, groups, access.offsets, data[access.lanes]))

    return run


@instruction("cp.async.commit_group")
def commit(op: Decoder) -> Action:
    op.needs(80)

    def run(batch: Batch, mask: Mask) -> None:
        batch.state(_Queue).committed += batch.active(mask)

    return run


@instruction("cp.async.wait_group", "cp.async.wait_all")
def wait(op: Decoder) -> Action:
    op.needs(80)
    commits_first = op.name.endswith("all")
    may_remain = 0 if commits_first else parse_number(op.operands(1)[0])

    def run(batch: Batch, mask: Mask) -> None:
        queue, lanes = batch.state(_Queue), batch.active(mask)
        if commits_first:
            queue.committed += lanes
        due_before = (queue.committed - may_remain) * lanes
        remaining = []
        for pending in queue.copies:
            due = pending.groups < due_before[pending.lanes]
            count = np.count_nonzero(due)
            if count:
                _complete(batch, pending if count == due.size else pending.where(due))
            if count < due.size:
                remaining.append(pending.where(~due) if count else pending)
        queue.copies = remaining

    return run


def _bytes_to_read(op: Decoder, operand: str, width: int) -> Reader:
    """The last operand is a size, or a predicate that is true when nothing is to be read."""
    if not op.is_predicate(operand):
        return op.source(operand, U32)
    ignore = op.source(operand, PRED)
    return lambda registers: np.where(ignore(registers), 0, width)


def _fetch(batch: Batch, addresses: Array, sizes: Array, width: int) -> Array:
    """The bytes past a lane's size are zeros, and are not read."""
    if (sizes > width).any():
        batch.fail("illegal instruction", "the source size exceeds the copy", sizes.argmax())
    data = batch.spaces.load("global", addresses, width, sizes == width)
    short = (sizes > 0) & (sizes < width)
    if short.any():
        batch.spaces.locate("global", addresses, 1, short, align=width)
        rows = data.view(U8).reshape(-1, width)
        for byte in range(int(sizes[short].max())):
            needed = short & (sizes > byte)
            rows[needed, byte] = batch.spaces.load("global", addresses + byte, 1, needed)[needed]
    return data


def _complete(batch: Batch, copy: _Copy) -> None:
    width = copy.data.itemsize
    batch.spaces.shared.view(copy.data.dtype).put(copy.offsets // width, copy.data)
    if batch.races:
        batch.races.finish_write(copy.lanes, copy.offsets, width)
