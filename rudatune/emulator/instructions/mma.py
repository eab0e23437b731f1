"""`mma.sync`, and the loads and stores of its tiles. Products are summed in float32."""

import numpy as np

from rudatune.emulator.instructions.decoder import Decoder, instruction
from rudatune.emulator.instructions.fragments import Fragment, WritableFragment, register_count
from rudatune.emulator.machine.batch import Action, Batch
from rudatune.emulator.machine.spaces import UNITS
from rudatune.emulator.ptx.formats import U16, U32, Array
from rudatune.emulator.ptx.kernel import Mask
from rudatune.emulator.reports import Unsupported

_FIRST_SM = {
    ("m16n8k8", "f16"): 75,
    ("m16n8k16", "f16"): 80,
    ("m16n8k8", "bf16"): 80,
    ("m16n8k16", "bf16"): 80,
    ("m16n8k4", "tf32"): 80,
    ("m16n8k8", "tf32"): 80,
}


@instruction("mma.sync.aligned")
def multiply(op: Decoder) -> Action:
    shape = op.require("m16n8k4", "m16n8k8", "m16n8k16")
    if op.require("row", "col") != "row" or op.require("row", "col") != "col":
        raise Unsupported("this shape has only the layout .row.col")
    result, left, right, addend = (op.require("f16", "bf16", "tf32", "f32") for _ in range(4))
    sums = ("f16", "f32") if left == "f16" else ("f32",)
    if (shape, left) not in _FIRST_SM or left != right or result not in sums or addend not in sums:
        raise Unsupported("this shape is not modelled with these types")
    op.needs(_FIRST_SM[shape, left])
    op.converges()
    depth = int(shape.partition("k")[2])
    d, a, b, c = op.operands(4)
    out = WritableFragment(op, op.vector(d, register_count(16, 8, result)), result, 16)
    rows = Fragment(op, op.vector(a, register_count(16, depth, left)), left, 16)
    columns = Fragment(op, op.vector(b, register_count(8, depth, left)), left, 8)
    start = Fragment(op, op.vector(c, register_count(16, 8, addend)), addend, 16)

    def run(batch: Batch, mask: Mask) -> None:
        registers = batch.registers
        product = rows.read(registers) @ columns.read(registers).swapaxes(1, 2)
        product += start.read(registers)
        out.write(registers, mask, product)

    return run


@instruction("ldmatrix.sync.aligned")
def load_tiles(op: Decoder) -> Action:
    op.needs(75)
    space, count, transposed = _describe(op)
    d, a = op.operands(2)
    writers, address = [op.target(x) for x in op.vector(d, count)], op.address(a)

    def run(batch: Batch, mask: Mask) -> None:
        addresses = address(batch.registers)
        rows = batch.spaces.load(space, addresses, 16, _row_lanes(batch, mask, count), "warp")
        tiles = rows.view(U16).reshape(-1, 4, 8, 8)[:, :count]
        tiles = tiles.transpose(1, 0, 3, 2) if transposed else tiles.transpose(1, 0, 2, 3)
        values = np.ascontiguousarray(tiles).view(U32).reshape(count, -1)
        for write, value in zip(writers, values, strict=True):
            write(batch.registers, mask, value)

    return run


@instruction("stmatrix.sync.aligned")
def store_tiles(op: Decoder) -> Action:
    op.needs(90)
    space, count, transposed = _describe(op)
    op.stores(space, 16)
    a, b = op.operands(2)
    address, readers = op.address(a), [op.source(x, U32) for x in op.vector(b, count)]

    def run(batch: Batch, mask: Mask) -> None:
        tiles = np.zeros((batch.size // 32, 4, 8, 8), U16)
        for index, read in enumerate(readers):
            tile = read(batch.registers).view(U16).reshape(-1, 8, 8)
            tiles[:, index] = tile.swapaxes(1, 2) if transposed else tile
        rows, lanes = tiles.ravel().view(UNITS[16]), _row_lanes(batch, mask, count)
        batch.spaces.store(space, address(batch.registers), rows, lanes, "warp")

    return run


def _describe(op: Decoder) -> tuple[str, int, bool]:
    op.require("m8n8")
    op.require("b16")
    op.converges()
    return op.space("shared"), int(op.require("x1", "x2", "x4")[1]), bool(op.option("trans"))


def _row_lanes(batch: Batch, mask: Mask, count: int) -> Array | None:
    """Each of the first 8 lanes for each tile gives the address of one row."""
    return mask if count == 4 else batch.active(mask) & (batch.lane < 8 * count)
