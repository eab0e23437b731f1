"""Exchanges within a warp: shuffles, votes, matches, reductions and elections."""

import numpy as np

from rudatune.emulator.instructions.decoder import Decoder, instruction
from rudatune.emulator.machine.batch import Action, Batch
from rudatune.emulator.ptx.formats import DTYPES, PRED, S32, U32, Array
from rudatune.emulator.ptx.kernel import Mask, Writer

_LANE_BITS = np.uint32(1) << np.arange(32, dtype=U32)


def _value_and_predicate(op: Decoder, operand: str) -> tuple[Writer, Writer]:
    value, _, predicate = operand.partition("|")
    return op.target(value), op.target(predicate or "_")


@instruction("shfl.sync")
def shuffle(op: Decoder) -> Action:
    mode = op.require("up", "down", "bfly", "idx")
    op.require("b32")
    d, *sources, members = op.operands(5)
    op.converges(members=members)
    write, write_in_range = _value_and_predicate(op, d)
    readers = [op.source(x, S32) for x in sources]

    def run(batch: Batch, mask: Mask) -> None:
        value, distance, control = (read(batch.registers) for read in readers)
        lane, distance, segment = batch.lane, distance & 31, control >> 8 & 31
        bound = lane & segment | control & 31 & ~segment
        if mode == "up":
            source = lane - distance
        elif mode == "down":
            source = lane + distance
        else:
            source = lane ^ distance if mode == "bfly" else lane & segment | distance & ~segment
        in_range = source >= bound if mode == "up" else source <= bound
        write(batch.registers, mask, value[batch.lanes + (source - lane) * in_range])
        write_in_range(batch.registers, mask, in_range)

    return run


@instruction("vote.sync")
def vote(op: Decoder) -> Action:
    mode = op.require("all", "any", "uni", "ballot")
    op.require("b32" if mode == "ballot" else "pred")
    d, a, m = op.operands(3)
    op.converges(members=m)
    write, predicate, members = op.target(d), op.source(a, PRED), op.source(m, U32)

    def run(batch: Batch, mask: Mask) -> None:
        voters = members(batch.registers) & batch.ballot(batch.active(mask))
        true_votes = voters & batch.ballot(predicate(batch.registers))
        all_true, none_true = true_votes == voters, true_votes == 0
        results = {"all": all_true, "any": ~none_true, "uni": all_true | none_true}
        write(batch.registers, mask, results.get(mode, true_votes))

    return run


@instruction("activemask")
def active_mask(op: Decoder) -> Action:
    op.require("b32")
    write = op.target(op.operands(1)[0])
    return lambda batch, mask: write(batch.registers, mask, batch.ballot(batch.active(mask)))


@instruction("match.any.sync", "match.all.sync")
def match(op: Decoder) -> Action:
    dtype = DTYPES[op.require("b32", "b64")]
    d, a, m = op.operands(3)
    op.converges(members=m)
    write, write_agreed = _value_and_predicate(op, d)
    read, members, needs_all = op.source(a, dtype), op.source(m, U32), ".all" in op.name

    def run(batch: Batch, mask: Mask) -> None:
        values = read(batch.registers).reshape(-1, 32)
        present = members(batch.registers) & batch.ballot(batch.active(mask))
        equal = (values[:, :, None] == values[:, None, :]).ravel()
        peers = np.packbits(equal, bitorder="little").view(U32) & present
        agreed = peers == present
        write(batch.registers, mask, peers * agreed if needs_all else peers)
        write_agreed(batch.registers, mask, agreed)

    return run


@instruction("redux.sync")
def reduce(op: Decoder) -> Action:
    op.needs(80)
    dtype = DTYPES[op.require("u32", "s32", "b32")]
    reductions: dict[str, tuple[np.ufunc, int]] = {
        "add": (np.add, 0),
        "min": (np.minimum, np.iinfo(dtype).max),
        "max": (np.maximum, np.iinfo(dtype).min),
        "and": (np.bitwise_and, 0xFFFFFFFF),
        "or": (np.bitwise_or, 0),
        "xor": (np.bitwise_xor, 0),
    }
    function, neutral = reductions[op.require(*reductions)]
    d, a, m = op.operands(3)
    op.converges(members=m)
    write, read, members = op.target(d), op.source(a, dtype), op.source(m, U32)

    def run(batch: Batch, mask: Mask) -> None:
        present = members(batch.registers) & batch.ballot(batch.active(mask))
        seen: Array = read(batch.registers).reshape(-1, 32).repeat(32, axis=0)
        chosen = np.where(present[:, None] & _LANE_BITS, seen, neutral)
        write(batch.registers, mask, function.reduce(chosen, axis=1, dtype=dtype))

    return run


@instruction("elect.sync")
def elect(op: Decoder) -> Action:
    op.needs(90)
    d, m = op.operands(2)
    op.converges(members=m)
    write, write_elected = _value_and_predicate(op, d)
    members = op.source(m, U32)

    def run(batch: Batch, mask: Mask) -> None:
        present = members(batch.registers) & batch.ballot(batch.active(mask))
        leader = np.bitwise_count(~present & (present - 1)).astype(U32)
        write(batch.registers, mask, leader)
        write_elected(batch.registers, mask, batch.lane == leader)

    return run
