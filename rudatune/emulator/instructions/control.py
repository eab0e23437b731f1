"""Branches, exits, sleeps, fences and `setmaxnreg`."""

import numpy as np

from rudatune.emulator.architectures import WARPGROUP
from rudatune.emulator.instructions.decoder import Decoder, instruction
from rudatune.emulator.instructions.load_store import SCOPES
from rudatune.emulator.machine.batch import Action, Batch
from rudatune.emulator.ptx.formats import U32, Array
from rudatune.emulator.ptx.kernel import Mask
from rudatune.emulator.ptx.syntax import parse_number
from rudatune.emulator.reports import Unsupported


@instruction("bra")
def branch(op: Decoder) -> Action:
    op.option("uni")
    (label,) = op.operands(1)
    target = op.scope.label(label)
    if target is None:
        raise Unsupported(f"there is no label `{label}`")

    def run(batch: Batch, mask: Mask) -> Array:
        lanes = batch.active(mask)
        batch.add_lanes(batch.ready, target, lanes)
        return lanes

    return run


@instruction("ret", "exit")
def leave(op: Decoder) -> Action:
    op.option("uni")

    def run(batch: Batch, mask: Mask) -> Array:
        lanes = batch.active(mask)
        batch.live = batch.live & ~lanes
        batch.progress += 1
        return lanes

    return run


@instruction("trap", "brkpt")
def trap(op: Decoder) -> Action:
    return lambda batch, mask: batch.fail("trap", "the kernel aborted", batch.active(mask).argmax())


@instruction("nanosleep")
def sleep(op: Decoder) -> Action:
    op.require("u32")
    duration = op.source(op.operands(1)[0], U32)

    def run(batch: Batch, mask: Mask) -> None:
        longest = min(int(duration(batch.registers)[batch.active(mask)].max()), 1_000_000)
        batch.ticks += longest
        batch.slept += longest

    return run


@instruction("membar", "fence")
def fence(op: Decoder) -> Action:
    """Every write is seen at once here, so only the race check cares, and only for one fence."""
    proxy = op.option("proxy") and op.require("async", "alias", "tensormap::generic")
    covers_shared = bool(proxy) and op.space("global", "shared") != "global"
    op.option("mbarrier_init")
    op.option("sc", "acq_rel", "acquire", "release")
    op.option(*SCOPES, "gl")

    def run(batch: Batch, mask: Mask) -> None:
        if batch.races and proxy == "async" and covers_shared:
            batch.races.fence_async_proxy(batch.warps_of(batch.active(mask)))

    return run


def _registers_held(batch: Batch) -> Array:
    """The registers per thread, for each block and warpgroup."""
    return np.full((batch.blocks, batch.threads // WARPGROUP), batch.launch.registers)


@instruction("setmaxnreg")
def set_register_count(op: Decoder) -> Action:
    """An increase stalls until the block's other warpgroups have released enough registers."""
    op.needs(90)
    increases = op.require("inc", "dec") == "inc"
    for modifier in ("sync", "aligned", "u32"):
        op.require(modifier)
    count = parse_number(op.operands(1)[0])
    if count not in range(24, 257, 8):
        raise Unsupported("the register count must be a multiple of 8, from 24 to 256")
    op.converges(WARPGROUP)

    def run(batch: Batch, mask: Mask) -> Array | None:
        waiting = np.zeros(batch.size, bool)
        for first in batch.warpgroups(mask) if batch.launch.registers else ():
            held = batch.state(_registers_held)[batch.block[first]]
            index = batch.thread[first] // WARPGROUP
            change = count - held[index]
            if change and (change > 0) != increases:
                detail = f"this changes {held[index]} registers to {count}, the wrong way"
                batch.fail("illegal instruction", detail, first)
            if held.sum() + change > held.size * batch.launch.registers:
                waiting[first : first + WARPGROUP] = True
            else:
                held[index] = count
                batch.progress += 1
        return batch.stall(waiting & batch.active(mask))

    return run
