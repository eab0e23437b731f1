"""Logic, shifts and bit fields."""

import numpy as np

from rudatune.emulator.instructions.decoder import Decoder, instruction
from rudatune.emulator.machine.batch import Action
from rudatune.emulator.ptx.formats import BITS, DTYPES, INTEGERS, U8, U32, U64, UNSIGNED, Array
from rudatune.emulator.ptx.syntax import parse_number

_REVERSED_BYTES = np.array([int(f"{byte:08b}"[::-1], 2) for byte in range(256)], U8)


@instruction("and", "or", "xor", "not")
def logic(op: Decoder) -> Action:
    name = op.require(*BITS, "pred")
    if op.name == "not":
        return op.uniform(name, np.invert, 1)
    functions = {"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor}
    return op.uniform(name, functions[op.name], 2)


@instruction("lop3")
def three_input_logic(op: Decoder) -> Action:
    op.require("b32")
    d, *sources, table = op.operands(5)
    true_rows = [row for row in range(8) if parse_number(table) >> row & 1]

    def look_up(a: Array, b: Array, c: Array) -> Array:
        result = np.zeros_like(a)
        for row in true_rows:
            result |= (a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c)
        return result

    return op.compute(d, look_up, *((x, U32) for x in sources))


@instruction("shl", "shr")
def shift(op: Decoder) -> Action:
    """Like PTX, NumPy lets a shift past the width push every bit out."""
    dtype = DTYPES[op.require(*BITS, *INTEGERS)]
    function = np.left_shift if op.name == "shl" else np.right_shift
    d, a, b = op.operands(3)
    if b.isdigit():
        amount = dtype.type(min(int(b), 64))
        return op.compute(d, lambda x: function(x, amount), (a, dtype))
    return op.compute(
        d, lambda x, n: function(x, np.minimum(n, 64).astype(dtype)), (a, dtype), (b, U32)
    )


@instruction("shf")
def funnel_shift(op: Decoder) -> Action:
    left, clamps = op.require("l", "r") == "l", op.require("clamp", "wrap") == "clamp"

    def funnel(low: Array, high: Array, amount: Array) -> Array:
        both = high.astype(U64) << 32 | low
        amount = np.minimum(amount, 32) if clamps else amount & 31
        return np.asarray(both << amount >> 32 if left else both >> amount).astype(U32)

    return op.uniform(op.require("b32"), funnel, 3)


@instruction("bfe")
def extract_field(op: Decoder) -> Action:
    dtype = DTYPES[op.require("u32", "s32", "u64", "s64")]
    width = 8 * dtype.itemsize

    def extract(x: Array, start: Array, length: Array) -> Array:
        length = np.minimum(length & 255, width)
        excess = (width - length).astype(dtype)
        field = x >> (start & 255).astype(dtype) << excess >> excess
        return np.where(length == 0, 0, field)

    d, a, b, c = op.operands(4)
    return op.compute(d, extract, (a, dtype), (b, U32), (c, U32))


@instruction("bfi")
def insert_field(op: Decoder) -> Action:
    dtype = DTYPES[op.require("b32", "b64")]

    def insert(field: Array, x: Array, start: Array, length: Array) -> Array:
        start, length = (start & 255).astype(dtype), (length & 255).astype(dtype)
        covered = ((dtype.type(1) << length) - 1) << start
        return np.asarray(x & ~covered | field << start & covered)

    d, a, b, start, length = op.operands(5)
    return op.compute(d, insert, (a, dtype), (b, dtype), (start, U32), (length, U32))


@instruction("prmt")
def permute_bytes(op: Decoder) -> Action:
    def permute(low: Array, high: Array, selector: Array) -> Array:
        both, result = high.astype(U64) << 32 | low, np.zeros_like(low)
        for position in range(4):
            choice = selector >> 4 * position
            byte = (both >> (choice & 7) * 8).astype(U32) & 255
            result |= np.where(choice & 8, (byte >> 7) * 255, byte) << 8 * position
        return result

    return op.uniform(op.require("b32"), permute, 3)


@instruction("popc")
def count_ones(op: Decoder) -> Action:
    return op.uniform(op.require("b32", "b64"), lambda x: np.bitwise_count(x).astype(U32), 1)


@instruction("clz")
def count_leading_zeros(op: Decoder) -> Action:
    return op.uniform(op.require("b32", "b64"), lambda x: 8 * x.itemsize - _bit_length(x), 1)


@instruction("bfind")
def find_leading_bit(op: Decoder) -> Action:
    as_shift = op.option("shiftamt")

    def find(x: Array) -> Array:
        length = _bit_length(np.where(x < 0, ~x, x).view(UNSIGNED[x.itemsize]))
        return np.where(
            length == 0, 0xFFFFFFFF, 8 * x.itemsize - length if as_shift else length - 1
        )

    return op.uniform(op.require("u32", "s32", "u64", "s64"), find, 1)


@instruction("brev")
def reverse_bits(op: Decoder) -> Action:
    def reverse(x: Array) -> Array:
        return _REVERSED_BYTES[x.byteswap().view(U8)].view(x.dtype)

    return op.uniform(op.require("b32", "b64"), reverse, 1)


def _bit_length(x: Array) -> Array:
    for distance in (1, 2, 4, 8, 16, 32):
        x = x | x >> distance
    return np.asarray(np.bitwise_count(x), U32)
