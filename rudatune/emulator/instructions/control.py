"""Branches, exits, sleeps and fences."""

from rudatune.emulator.instructions.decoder import Decoder, instruction
from rudatune.emulator.instructions.load_store import SCOPES
from rudatune.emulator.machine.batch import Action, Batch
from rudatune.emulator.ptx.formats import U32, Array
from rudatune.emulator.ptx.kernel import Mask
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
    """Every write is seen at once here, so a fence has nothing to do, and none is ever missed."""
    if op.option("proxy"):
        op.require("async", "alias", "tensormap::generic")
        op.space("global", "shared")
    op.option("mbarrier_init")
    op.option("sc", "acq_rel", "acquire", "release")
    op.option(*SCOPES, "gl")
    return lambda batch, mask: None
