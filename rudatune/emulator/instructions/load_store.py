"""Loads and stores."""

from rudatune.emulator.instructions.decoder import Decoder, instruction
from rudatune.emulator.instructions.move import pack, unpack
from rudatune.emulator.machine.batch import Action, Batch
from rudatune.emulator.machine.spaces import UNITS, AccessKind
from rudatune.emulator.ptx.formats import BITS, BYTES, DTYPES, INTEGERS, U64, DType
from rudatune.emulator.ptx.kernel import Mask

SCOPES = ("cta", "cluster", "gpu", "sys")
# No cache is modelled, so these hints change nothing.
PREFETCH_SIZES = ("L2::64B", "L2::128B", "L2::256B")
_CACHE_OPERATORS = ("ca", "cg", "cs", "lu", "cv", "wb", "wt")
_PRIORITIES = ("evict_normal", "evict_unchanged", "evict_first", "evict_last")
_L1_PRIORITIES = (*(f"L1::{x}" for x in _PRIORITIES), "L1::no_allocate")
_L2_PRIORITIES = tuple(f"L2::{x}" for x in _PRIORITIES)


@instruction("ld", "ldu")
def load(op: Decoder) -> Action:
    op.cache_hint()
    d, a = op.operands(2)
    op.option("nc")
    op.option(*PREFETCH_SIZES)
    space, dtype, count, kind = _describe(op, a)
    address, writers = op.address(a), [op.target(x) for x in op.vector(d, count)]
    width = dtype.itemsize * count

    def run(batch: Batch, mask: Mask) -> None:
        registers = batch.registers
        values = batch.spaces.load(space, address(registers), width, mask, kind).view(dtype)
        if count == 1:
            writers[0](registers, mask, values)
        else:
            unpack(registers, mask, writers, values)

    return run


@instruction("st")
def store(op: Decoder) -> Action:
    op.cache_hint()
    a, b = op.operands(2)
    space, dtype, count, kind = _describe(op, a)
    address, readers = op.address(a), [op.source(x, dtype) for x in op.vector(b, count)]
    unit = UNITS[dtype.itemsize * count]
    op.stores(space, unit.itemsize)

    def run(batch: Batch, mask: Mask) -> None:
        registers = batch.registers
        values = readers[0](registers) if count == 1 else pack(registers, readers)
        batch.spaces.store(space, address(registers), values.view(unit).ravel(), mask, kind)

    return run


@instruction("prefetch", "prefetchu")
def prefetch(op: Decoder) -> Action:
    """Like the hardware's, it never faults, whatever the address."""
    op.space("global", "local", "const", "param")
    if op.require("L1", "L2", "tensormap", *_L2_PRIORITIES) == "tensormap":
        op.needs(90)
    op.address(op.operands(1)[0])
    return lambda batch, mask: None


@instruction("createpolicy")
def create_cache_policy(op: Decoder) -> Action:
    """A policy is opaque, and nothing here reads it."""
    op.needs(80)
    op.require("fractional", "range")
    op.space("global")
    op.require(*_L2_PRIORITIES)
    op.option(*_L2_PRIORITIES)
    op.require("b64")
    return op.compute(op.operands(1, 2, 4)[0], lambda zero: zero, ("0", U64))


def _describe(op: Decoder, address: str) -> tuple[str, DType, int, AccessKind]:
    space = op.space("global", "const", "shared", "local", "param")
    symbol = op.scope.symbol(address[1:-1].partition("+")[0])
    if symbol and space in ("param", "generic"):
        space = symbol.space
    op.option(*_CACHE_OPERATORS)
    op.option(*_L1_PRIORITIES)
    op.option("weak")
    strong = op.option("volatile", "relaxed", "acquire", "release")
    op.option(*SCOPES)
    count = int(op.option("v2", "v4")[1:] or 1)
    dtype = DTYPES[op.require(*BITS, *INTEGERS, *BYTES, "b8", "f32", "f64")]
    return space, dtype, count, "volatile" if strong else "plain"
