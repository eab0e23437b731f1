"""Moves between registers, and conversions between generic and state-space addresses."""

import numpy as np

from rudatune.emulator.instructions.decoder import Decoder, instruction
from rudatune.emulator.machine.batch import Action
from rudatune.emulator.machine.spaces import WINDOWS
from rudatune.emulator.ptx.formats import BITS, DTYPES, INTEGERS, U64, UNSIGNED, Array
from rudatune.emulator.ptx.kernel import Mask, Reader, Registers, Writer
from rudatune.emulator.ptx.syntax import elements
from rudatune.emulator.reports import Unsupported

_CLOCKS = ("%clock", "%clock64", "%globaltimer", "%globaltimer_lo")


def pack(registers: Registers, readers: list[Reader]) -> Array:
    """The registers of each lane side by side: `[lanes, len(readers)]`."""
    first = readers[0](registers)
    packed = np.empty((first.size, len(readers)), first.dtype)
    for column, read in enumerate(readers):
        packed[:, column] = read(registers)
    return packed


def unpack(registers: Registers, mask: Mask, writers: list[Writer], packed: Array) -> None:
    columns = np.ascontiguousarray(packed.reshape(-1, len(writers)).T)
    for write, column in zip(writers, columns, strict=True):
        write(registers, mask, column)


@instruction("mov")
def move(op: Decoder) -> Action:
    name = op.require(*BITS, *INTEGERS, "f32", "f64", "pred")
    dtype = DTYPES[name]
    d, a = op.operands(2)
    if a in _CLOCKS:
        return _read_clock(op.target(d))
    if d[0] != "{" and a[0] != "{":
        return op.uniform(name, lambda x: x, 1)
    parts = elements(d if d[0] == "{" else a)
    if dtype.itemsize // len(parts) not in UNSIGNED:
        raise Unsupported(f"a .{name} does not have {len(parts)} parts")
    part = UNSIGNED[dtype.itemsize // len(parts)]
    op.registers_only = True
    if a[0] == "{":
        write, readers = op.target(d), [op.source(x, part) for x in parts]
        return lambda batch, mask: write(
            batch.registers, mask, pack(batch.registers, readers).view(dtype).ravel()
        )
    read, writers = op.source(a, dtype), [op.target(x) for x in parts]
    return lambda batch, mask: unpack(
        batch.registers, mask, writers, read(batch.registers).view(part)
    )


@instruction("cvta")
def convert_address(op: Decoder) -> Action:
    to_space = op.option("to")
    start = np.uint64(WINDOWS.get(op.space("global", "const", *WINDOWS), 0))
    return op.uniform(
        op.require("u64"), (lambda x: x - start) if to_space else lambda x: x + start, 1
    )


@instruction("isspacep")
def is_in_space(op: Decoder) -> Action:
    space = op.space("global", *WINDOWS)
    d, a = op.operands(2)

    def inside(address: Array) -> Array:
        windows = [WINDOWS[space]] if space in WINDOWS else WINDOWS.values()
        return np.isin(address >> 36, [start >> 36 for start in windows], invert=space == "global")

    return op.compute(d, inside, (a, U64))


def _read_clock(write: Writer) -> Action:
    """A step takes one cycle and one nanosecond."""
    return lambda batch, mask: write(batch.registers, mask, np.full(batch.size, batch.ticks, U64))
