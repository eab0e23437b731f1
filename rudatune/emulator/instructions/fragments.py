"""How a warp holds a matrix in registers, for `mma`, `wmma` and `wgmma`.

A matrix is cut into tiles of 8 rows. In a tile, lane `4 * row + q` holds the `q`th quarter of
its row. An operand's tile is one register; a float32 accumulator's is two, one for each of a
lane's two neighbouring columns.
"""

import numpy as np

from rudatune.emulator.instructions.decoder import Decoder
from rudatune.emulator.ptx.formats import F16, F32, U32, Array, decode
from rudatune.emulator.ptx.kernel import Mask, Registers


def register_count(rows: int, columns: int, name: str) -> int:
    return rows * columns // (64 if name in ("f16", "bf16") else 32)


class Fragment:
    """Registers that go down the tiles of one column, then on to the next column."""

    def __init__(self, op: Decoder, names: list[str], name: str, rows: int) -> None:
        self._name, self._tiles_down = name, rows // 8
        self._readers = [op.source(x, U32) for x in names]

    def read(self, registers: Registers) -> Array:
        """`[warps, rows, columns]`, in float32."""
        values = decode(np.array([read(registers) for read in self._readers]), self._name)
        warps = self._readers[0](registers).size // 32
        if self._name == "f32":
            tiles = values.reshape(-1, self._tiles_down, 2, warps, 8, 4).transpose(3, 1, 4, 0, 5, 2)
        else:
            across = len(self._readers) // self._tiles_down
            tiles = values.reshape(across, self._tiles_down, warps, 8, -1).transpose(2, 1, 3, 0, 4)
        return tiles.reshape(warps, 8 * self._tiles_down, -1)


class WritableFragment(Fragment):
    """A fragment that is written too: an accumulator, or what `wmma` loads."""

    def __init__(self, op: Decoder, names: list[str], name: str, rows: int) -> None:
        super().__init__(op, names, name, rows)
        self._writers = [op.target(x) for x in names]

    def write(self, registers: Registers, mask: Mask, matrix: Array) -> None:
        self.write_bits(
            registers, mask, matrix.astype(F16 if self._name == "f16" else F32, copy=False)
        )

    def write_bits(self, registers: Registers, mask: Mask, matrix: Array) -> None:
        """`matrix` is `[warps, rows, columns]`, already in the fragment's format."""
        shape = len(matrix), self._tiles_down, 8, -1, 4
        if self._name == "f32":
            tiles = matrix.reshape(*shape, 2).transpose(3, 1, 5, 0, 2, 4)
        else:
            tiles = np.ascontiguousarray(matrix).view(U32).reshape(shape).transpose(3, 1, 0, 2, 4)
        rows = np.ascontiguousarray(tiles).view(U32).reshape(-1, 32 * len(matrix))
        for index, write in enumerate(self._writers):
            write(registers, mask, rows[index % len(rows)])  # wmma holds float16 operands twice
