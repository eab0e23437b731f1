"""`wmma`. PTX leaves open which lane holds which element, so a kernel may not depend on it."""

import numpy as np

from rudatune.emulator.instructions.decoder import Decoder, instruction
from rudatune.emulator.instructions.fragments import Fragment, WritableFragment, register_count
from rudatune.emulator.machine.batch import Action, Batch
from rudatune.emulator.machine.spaces import UNITS
from rudatune.emulator.ptx.formats import DTYPES, U32, UNSIGNED, Array
from rudatune.emulator.ptx.kernel import Mask, Registers
from rudatune.emulator.reports import Unsupported

_SHAPES = {
    "m16n16k16": (16, 16, 16),
    "m32n8k16": (32, 8, 16),
    "m8n32k16": (8, 32, 16),
    "m16n16k8": (16, 16, 8),
}
_TYPES = ("f16", "bf16", "tf32", "f32")


class _Matrix:
    """Where one operand lies in memory. The warp moves it in rounds of 16 bytes for each lane."""

    def __init__(self, op: Decoder, which: str, address: str, stride: list[str]) -> None:
        m, n, k = _start(op)
        by_rows = op.require("row", "col") == "row"
        self.space = op.space("global", "shared")
        self.name = op.require(*(_TYPES[:3] if which in "ab" else ("f16", "f32")))
        op.needs(80 if self.name in ("bf16", "tf32") else 75)
        # B is held as its transpose, as `mma` holds it.
        self.rows, self.columns = {"a": (m, k), "b": (n, k)}.get(which, (m, n))
        self.flipped = by_rows == (which == "b")
        self.lines, length = (
            (self.columns, self.rows) if self.flipped else (self.rows, self.columns)
        )
        self.bits = UNSIGNED[DTYPES[self.name].itemsize]
        self.registers = _count(which, self.rows, self.columns, self.name)
        self._chunks_in_line = length * self.bits.itemsize // 16
        self._alignment = min(32, length * self.bits.itemsize)
        self._address = op.address(address)
        self._stride = op.source(stride[0] if stride else str(length), U32)

    def rounds(self, batch: Batch, mask: Mask) -> list[tuple[Array, Mask]]:
        """The addresses of each round, and the lanes that have a chunk in it."""
        start = self._address(batch.registers)
        pitch = self._stride(batch.registers).astype(np.int64) * self.bits.itemsize
        lanes = batch.active(mask)
        if (bad := lanes & ((start % self._alignment != 0) | (pitch % 16 != 0))).any():
            detail = f"wmma needs an address aligned to {self._alignment} bytes and a stride to 16"
            batch.fail("misaligned", detail, bad.argmax())
        leader = batch.lanes - batch.lane
        if (bad := lanes & ((start != start[leader]) | (pitch != pitch[leader]))).any():
            detail = "the lanes of a warp give wmma different addresses or strides"
            batch.fail("illegal instruction", detail, bad.argmax())
        chunks, rounds = self.lines * self._chunks_in_line, []
        for first in range(0, chunks, 32):
            line, chunk = np.divmod(first + batch.lane, self._chunks_in_line)
            active = mask if chunks >= 32 else lanes & (batch.lane < chunks)
            rounds.append((start + line * pitch + 16 * chunk, active))
        return rounds


@instruction("wmma.load.a", "wmma.load.b", "wmma.load.c")
def load(op: Decoder) -> Action:
    d, a, *stride = op.operands(2, 3)
    matrix = _Matrix(op, op.name[-1], a, stride)
    fragment = WritableFragment(op, op.vector(d, matrix.registers), matrix.name, matrix.rows)

    def run(batch: Batch, mask: Mask) -> None:
        warps = batch.size // 32
        rounds = [
            batch.spaces.load(matrix.space, addresses, 16, lanes, "warp").reshape(warps, 32)
            for addresses, lanes in matrix.rounds(batch, mask)
        ]
        values = np.concatenate(rounds, axis=1).view(matrix.bits)[:, : matrix.rows * matrix.columns]
        values = values.reshape(warps, matrix.lines, -1)
        fragment.write_bits(
            batch.registers, mask, values.swapaxes(1, 2) if matrix.flipped else values
        )

    return run


@instruction("wmma.store.d")
def store(op: Decoder) -> Action:
    a, b, *stride = op.operands(2, 3)
    matrix = _Matrix(op, "d", a, stride)
    op.stores(matrix.space, 16)
    fragment = Fragment(op, op.vector(b, matrix.registers), matrix.name, matrix.rows)

    def run(batch: Batch, mask: Mask) -> None:
        values = fragment.read(batch.registers)
        values = values.swapaxes(1, 2) if matrix.flipped else values
        flat = np.ascontiguousarray(values, DTYPES[matrix.name]).ravel().view(UNITS[16])
        chunks = flat.reshape(len(values), -1, 32)
        for index, (addresses, lanes) in enumerate(matrix.rounds(batch, mask)):
            batch.spaces.store(matrix.space, addresses, chunks[:, index].ravel(), lanes, "warp")

    return run


@instruction("wmma.mma")
def multiply(op: Decoder) -> Action:
    m, n, k = _start(op)
    op.require("row", "col")
    op.require("row", "col")
    types = [op.require(*_TYPES), op.require(*_TYPES)]
    if types[1] in ("bf16", "tf32"):
        op.needs(80)
        result, operand, addend = types[0], op.require(types[1]), op.require("f32")
    else:
        result, operand, addend = types[0], "f16", types[1]
    if (operand == "tf32") != (k == 8):
        raise Unsupported("this shape does not go with these types")
    d, a, b, c = op.operands(4)

    def fragment(text: str, which: str, rows: int, columns: int, name: str) -> Fragment:
        names = op.vector(text, _count(which, rows, columns, name))
        return Fragment(op, names[: register_count(rows, columns, name)], name, rows)

    out = WritableFragment(op, op.vector(d, register_count(m, n, result)), result, m)
    left, right = fragment(a, "a", m, k, operand), fragment(b, "b", n, k, operand)
    start = fragment(c, "c", m, n, addend)

    def product(registers: Registers) -> Array:
        total: Array = left.read(registers) @ right.read(registers).swapaxes(1, 2)
        return total + start.read(registers)

    return lambda batch, mask: out.write(batch.registers, mask, product(batch.registers))


def _start(op: Decoder) -> tuple[int, int, int]:
    op.require("sync")
    op.require("aligned")
    op.converges()
    return _SHAPES[op.require(*_SHAPES)]


def _count(which: str, rows: int, columns: int, name: str) -> int:
    """A float16 operand takes 8 registers whatever its shape."""
    return 8 if which in "ab" and name == "f16" else register_count(rows, columns, name)
