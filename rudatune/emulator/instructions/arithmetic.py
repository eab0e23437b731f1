"""Arithmetic: the opcodes that integers and floats share, and their integer forms."""

from collections.abc import Callable

import numpy as np

from rudatune.emulator.instructions.decoder import Decoder, instruction
from rudatune.emulator.instructions.floating import floating
from rudatune.emulator.machine.batch import Action, Batch
from rudatune.emulator.ptx.formats import DTYPES, INTEGERS, U64, UNSIGNED, Array, DType
from rudatune.emulator.ptx.kernel import Mask
from rudatune.emulator.reports import Unsupported

Binary = Callable[[Array, Array], Array]


def _divide(a: Array, b: Array) -> Array:
    """Toward zero, where NumPy rounds down."""
    quotient: Array = a // b if a.dtype.kind == "u" else (a - np.fmod(a, b)) // b
    return quotient


_SIMPLE: dict[str, tuple[Callable[..., Array], int]] = {
    "add": (np.add, 2),
    "sub": (np.subtract, 2),
    "div": (_divide, 2),
    "rem": (np.fmod, 2),
    "min": (np.minimum, 2),
    "max": (np.maximum, 2),
    "neg": (np.negative, 1),
    "abs": (np.abs, 1),
}


@instruction(*_SIMPLE, "mul", "mad", "addc", "subc", "madc")
def arithmetic(op: Decoder) -> Action:
    name = op.option(*INTEGERS)
    if not name:
        return floating(op)
    if op.name in ("addc", "subc", "madc") or "cc" in op.modifiers:
        return _with_carry(op, DTYPES[name])
    if op.name in _SIMPLE:
        return op.uniform(name, *_SIMPLE[op.name])
    dtype = DTYPES[name]
    multiply, result = _multiplier(op.require("lo", "hi", "wide"), dtype)
    if op.name == "mul":
        return op.uniform(name, multiply, 2)
    d, a, b, c = op.operands(4)
    return op.compute(d, lambda a, b, c: multiply(a, b) + c, (a, dtype), (b, dtype), (c, result))


@instruction("mul24", "mad24")
def multiply_24_bits(op: Decoder) -> Action:
    op.require("lo")
    name = op.require("u32", "s32")

    def product(a: Array, b: Array, c: Array | int = 0) -> Array:
        result: Array = (a << 8 >> 8) * (b << 8 >> 8) + c
        return result

    return op.uniform(name, product, 2 if op.name == "mul24" else 3)


@instruction("sad")
def sum_of_absolute_differences(op: Decoder) -> Action:
    return op.uniform(op.require(*INTEGERS), lambda a, b, c: c + np.where(a < b, b - a, a - b), 3)


def _multiplier(part: str, dtype: DType) -> tuple[Binary, DType]:
    if part == "lo":
        return np.multiply, dtype
    if dtype.itemsize == 8:
        if part == "wide":
            raise Unsupported("there is no wide product of 64-bit integers")
        return _high_64, dtype
    wide = np.dtype(f"{dtype.kind}{2 * dtype.itemsize}")
    if part == "wide":
        return lambda a, b: np.multiply(a, b, dtype=wide), wide
    return lambda a, b: (np.multiply(a, b, dtype=wide) >> 8 * dtype.itemsize).astype(dtype), dtype


def _high_64(a: Array, b: Array) -> Array:
    x, y = a.view(U64), b.view(U64)
    x_low, x_high, y_low, y_high = x & 0xFFFFFFFF, x >> 32, y & 0xFFFFFFFF, y >> 32
    middle = x_high * y_low + (x_low * y_low >> 32)
    other = x_low * y_high + (middle & 0xFFFFFFFF)
    high: Array = x_high * y_high + (middle >> 32) + (other >> 32)
    if a.dtype.kind == "i":
        high = high - y * (a < 0) - x * (b < 0)
    return high.view(a.dtype)


def _carry_flags(batch: Batch) -> Array:
    return np.zeros(batch.size, bool)


def _with_carry(op: Decoder, dtype: DType) -> Action:
    """Extended precision: the forms that read or set the carry flag."""
    bits = UNSIGNED[dtype.itemsize]
    takes_carry, gives_carry = op.name.endswith("c"), op.option("cc")
    multiply = _multiplier(op.require("lo", "hi"), dtype)[0] if op.name[:3] == "mad" else None
    subtracts = op.name[:3] == "sub"
    if op.name[:3] not in ("add", "sub", "mad"):
        raise Unsupported(f"`{op.name}` has no carry")
    d, *sources = op.operands(4 if multiply else 3)
    write, readers = op.target(d), [op.source(x, dtype) for x in sources]

    def run(batch: Batch, mask: Mask) -> None:
        values = [read(batch.registers) for read in readers]
        left = (multiply(values[0], values[1]) if multiply else values[0]).view(bits)
        right = values[-1].view(bits)
        flags = batch.state(_carry_flags)
        carry = flags & takes_carry
        if subtracts:
            result, overflow = left - right - carry, (left < right) | (carry & (left == right))
        else:
            result = left + right + carry
            overflow = (result < left) | (carry & (result == left))
        write(batch.registers, mask, result)
        if gives_carry:
            np.copyto(flags, overflow, where=batch.active(mask))

    return run
