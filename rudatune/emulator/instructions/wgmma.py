"""`wgmma`. The product is made at once, but counts as running until its group is awaited."""

import functools
import re

import attrs
import numpy as np

from rudatune.emulator.instructions.decoder import Decoder, instruction
from rudatune.emulator.instructions.fragments import Fragment, WritableFragment, register_count
from rudatune.emulator.machine.batch import Action, Batch
from rudatune.emulator.machine.tensor_map import swizzled
from rudatune.emulator.ptx.formats import DTYPES, F32, PRED, U64, UNSIGNED, Array, decode
from rudatune.emulator.ptx.kernel import Mask
from rudatune.emulator.ptx.syntax import parse_number
from rudatune.emulator.reports import Unsupported

_WARPGROUP = 128
_SPANS = (16, 128, 64, 32)  # by the descriptor's top two bits


@attrs.define
class _Group:
    """What some `wgmma`s of one warpgroup are still using."""

    accumulators: set[int] = attrs.Factory(set)
    reads: list[Array] = attrs.Factory(list)


class _Pipelines:
    """The `wgmma` groups in flight, for each warpgroup of a batch."""

    def __init__(self, batch: Batch) -> None:
        self.fenced = np.zeros(batch.size, bool)
        # By the warpgroup's first lane. The last group of each is the one not yet committed.
        self.groups = {first: [_Group()] for first in range(0, batch.size, _WARPGROUP)}

    def update_registers_in_flight(self, batch: Batch) -> None:
        users: dict[frozenset[int], Array] = {}
        for first, groups in self.groups.items():
            busy = frozenset().union(*(group.accumulators for group in groups))
            users.setdefault(busy, np.zeros(batch.size, bool))[first : first + _WARPGROUP] = True
        batch.registers_in_flight.clear()
        for busy, lanes in users.items():
            for register in busy:
                batch.add_lanes(batch.registers_in_flight, register, lanes)


def _start(op: Decoder) -> None:
    op.needs(90)
    op.require("sync")
    op.require("aligned")
    op.converges(_WARPGROUP)


@instruction("wgmma.fence")
def fence(op: Decoder) -> Action:
    _start(op)

    def run(batch: Batch, mask: Mask) -> None:
        batch.state(_Pipelines).fenced |= batch.active(mask)

    return run


@instruction("wgmma.commit_group")
def commit(op: Decoder) -> Action:
    _start(op)

    def run(batch: Batch, mask: Mask) -> None:
        for first in batch.warpgroups(mask):
            batch.state(_Pipelines).groups[first].append(_Group())

    return run


@instruction("wgmma.wait_group")
def wait(op: Decoder) -> Action:
    _start(op)
    may_remain = parse_number(op.operands(1)[0])

    def run(batch: Batch, mask: Mask) -> None:
        pipelines = batch.state(_Pipelines)
        for first in batch.warpgroups(mask):
            groups = pipelines.groups[first]
            while len(groups) > may_remain + 1:
                for slots in groups.pop(0).reads:
                    assert batch.races is not None
                    batch.races.finish_read(first, slots)
        pipelines.update_registers_in_flight(batch)

    return run


@instruction("wgmma.mma_async")
def multiply(op: Decoder) -> Action:
    _start(op)
    shape = op.require(*(x for x in op.modifiers if re.fullmatch(r"m64n\d+k(8|16)", x)), "m64nNk16")
    width, depth = map(int, shape[4:].split("k"))
    result, name = op.require("f32", "f16"), op.require("f16", "bf16", "tf32")
    op.require(name)
    if depth * DTYPES[name].itemsize != 32:
        raise Unsupported("this shape does not go with these types")
    a_in_registers = op.arguments[1:2] and op.arguments[1][0] == "{"
    flags = 0 if name == "tf32" else 1 if a_in_registers else 2
    d, a, b, accumulates, sign_a, sign_b, *transposed = op.operands(6 + flags)
    a_by_columns, b_by_columns = [False, False, *(bool(parse_number(x)) for x in transposed)][-2:]
    total = WritableFragment(op, op.vector(d, register_count(16, width, result)), result, 16)
    accumulators = set(op.registers)
    fragment = Fragment(op, op.vector(a, 4), name, 16) if a_in_registers else None
    a_descriptor = None if a_in_registers else op.source(a, U64)
    b_descriptor, keeps = op.source(b, U64), op.source(accumulates, PRED)
    sign = parse_number(sign_a) * parse_number(sign_b)

    def run(batch: Batch, mask: Mask) -> None:
        registers, pipelines = batch.registers, batch.state(_Pipelines)
        sums = np.array(total.read(registers), F32).reshape(-1, 64, width)
        held = fragment.read(registers).reshape(-1, 64, depth) if fragment else sums
        for first in batch.warpgroups(mask):
            if not pipelines.fenced[first]:
                batch.fail("missing wait", "no wgmma.fence comes before this wgmma", first)
            index, group = first // _WARPGROUP, pipelines.groups[first][-1]
            group.accumulators |= accumulators
            left = held[index]
            if a_descriptor:
                descriptor = int(a_descriptor(registers)[first])
                left = _read_tile(batch, first, group, descriptor, 64, name, a_by_columns)
            descriptor = int(b_descriptor(registers)[first])
            right = _read_tile(batch, first, group, descriptor, width, name, b_by_columns)
            sums[index] = sign * (left @ right.T) + (sums[index] if keeps(registers)[first] else 0)
        total.write(registers, mask, sums.reshape(-1, 16, width))
        pipelines.update_registers_in_flight(batch)

    return run


def _read_tile(
    batch: Batch, lane: int, group: _Group, descriptor: int, rows: int, name: str, by_columns: bool
) -> Array:
    """`[rows, depth]`, from shared memory."""
    if descriptor >> 49 & 7:
        batch.fail("unsupported", "a base offset in a wgmma descriptor is not modelled", lane)
    if by_columns and descriptor >> 62 == 0:
        batch.fail(
            "unsupported", "a transposed wgmma operand with no swizzle is not modelled", lane
        )
    spaces, size = batch.spaces, DTYPES[name].itemsize
    addresses, chunks = _addresses(descriptor, rows, size, by_columns)
    if chunks[0] < spaces.shared_start or chunks[-1] + 16 > spaces.shared_end:
        batch.fail("out of bounds", "a wgmma operand lies outside shared memory", lane)
    base = spaces.shared_base[lane]
    if batch.races:
        group.reads.append(batch.races.start_read(lane, base + chunks, 16))
    return decode(spaces.shared.view(UNSIGNED[size]).take((base + addresses) // size), name)


@functools.lru_cache(maxsize=256)
def _addresses(descriptor: int, rows: int, size: int, by_columns: bool) -> tuple[Array, Array]:
    """Of each element, and of each distinct 16 bytes."""
    start, leading, stride = ((descriptor >> bit & 0x3FFF) << 4 for bit in (0, 16, 32))
    span = _SPANS[descriptor >> 62]
    row, k = np.arange(rows)[:, None], np.arange(32 // size)
    # The contiguous axis runs for one span, then moves on by `leading`. The other takes a span
    # for each of 8 lines, then moves on by `stride`.
    along, across = (row * size, k) if by_columns else (k * size, row)
    offsets = along % span + along // span * leading + across % 8 * span + across // 8 * stride
    addresses = swizzled(start + offsets, span)
    return addresses, np.unique(addresses & ~15)
