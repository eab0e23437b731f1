"""Three ways for a warp to multiply its part of the tiles in shared memory.

A step is cut along k into slices. `load` brings one slice's fragments into registers, and
`multiply` adds their product to the accumulators. At the end `store_subtile` writes 16 rows of them
to shared memory, row-major, so that the epilogue need not know which thread held which.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import attrs

from rudatune.kernels.cuda import instructions as isa
from rudatune.kernels.cuda.elements import Element
from rudatune.kernels.cuda.gemm.tiling import SharedTile, Tile
from rudatune.kernels.cuda.instructions import CHUNK, WARP, Shared
from rudatune.kernels.cuda.tracing import Value, constant

SUBTILE_ROWS = 16
TENSOR_TYPES = {"float16": "f16", "bfloat16": "bf16", "float32": "tf32"}

Registers = Sequence[Sequence[Value]]


class Fragments(NamedTuple):
    """One slice of A and of B, in a thread's registers."""

    a: Registers
    b: Registers


class WarpOperand(NamedTuple):
    """A warp's rows of A, or its columns of B."""

    name: str
    shared: SharedTile
    first: Value
    length: int


@attrs.frozen
class Multiplier:
    """Multiplies a warp's part of the shared tiles `a` and `b`."""

    tile: Tile
    element: Element
    a: SharedTile
    b: SharedTile
    loaded_as_tf32: bool  # whether the loader has rounded float32 already
    subtile_spacing = SUBTILE_ROWS  # from one of a warp's subtiles to the next, in rows

    @staticmethod
    def padding(element: Element, k_major: bool) -> int:
        """Bytes after each line in shared memory, or 0 for the swizzle."""
        return 0

    @property
    def slice_bytes(self) -> int:
        return 2 * CHUNK

    @property
    def warp_shape(self) -> tuple[int, int]:
        """Each warp's rows and columns: as square as can be, since that takes the fewest loads."""
        rows, columns = self.tile.m, self.tile.n
        for _ in range(self.tile.warps.bit_length() - 1):
            rows, columns = (rows // 2, columns) if rows >= columns else (rows, columns // 2)
        return rows, columns

    def warp_corner(self) -> tuple[Value, Value]:
        """This warp's first row and column in the tile."""
        rows, columns = self.warp_shape
        warp, across = isa.thread_index() // WARP, self.tile.n // columns
        return warp // across * rows, warp % across * columns

    @property
    def slices(self) -> int:
        return self.tile.k_bytes // self.slice_bytes

    @property
    def fragment_registers(self) -> int:
        return sum(self.warp_shape) * self.slice_bytes // 4 // WARP

    def zeros(self) -> Registers:
        raise NotImplementedError

    def load(self, stage: Value, index: int) -> Fragments:
        k = index * self.slice_bytes // self.element.size
        return Fragments(*(self._load_operand(stage, operand, k) for operand in self._operands()))

    def multiply(self, accum: Registers, fragments: Fragments) -> Registers:
        raise NotImplementedError

    def store_subtile(self, accum: Registers, subtile: int, address: Value, pitch: int) -> None:
        raise NotImplementedError

    def _load_operand(self, stage: Value, operand: WarpOperand, k: int) -> Registers:
        raise NotImplementedError

    def _operands(self) -> list[WarpOperand]:
        fields = zip("ab", (self.a, self.b), self.warp_corner(), self.warp_shape, strict=True)
        return [WarpOperand(*each) for each in fields]

    def _at(
        self, stage: Value, operand: WarpOperand, own: tuple[Any, Any], more: tuple[int, int]
    ) -> Shared:
        """The address of an element. Each pair is a row or column of the warp's part, and a k."""
        across, size = operand.first + own[0], self.element.size
        k = constant(0) + own[1]
        if operand.shared.k_major:
            return operand.shared.address(stage, across, k * size, more[0], more[1] * size)
        return operand.shared.address(stage, k, across * size, more[1], more[0] * size)

    def _for_tensor_cores(self, words: list[Value]) -> list[Value]:
        if self.element.size == 2 or self.loaded_as_tf32:
            return words
        return [isa.round_to_tf32(word, self.element.arch) for word in words]


class FmaMultiplier(Multiplier):
    """Outer products in each thread's registers. No operand is rounded.

    A warp is 4 by 8 threads. `accum[i][j]` belongs to the thread's i-th row and j-th column.
    """

    @property
    def slice_bytes(self) -> int:
        return min(4 * self.element.size, CHUNK)

    @property
    def fragment_registers(self) -> int:
        rows, columns = self.warp_shape
        return (rows // 4 + columns // 8) * 4

    def zeros(self) -> Registers:
        rows, columns = self.warp_shape
        return [self.element.zeros(columns // 8) for _ in range(rows // 4)]

    def multiply(self, accum: Registers, fragments: Fragments) -> Registers:
        for a, b in zip(*fragments, strict=True):  # one k at a time
            accum = [
                [isa.fma(left, right, total) for right, total in zip(b, row, strict=True)]
                for left, row in zip(a, accum, strict=True)
            ]
        return accum

    def store_subtile(self, accum: Registers, subtile: int, address: Value, pitch: int) -> None:
        (first_row, rows, _), (first_column, columns, run) = map(self._places, self._operands())
        size = self.element.accum.size
        address += first_row * pitch + first_column * size
        for row, numbers in zip(rows, accum, strict=True):
            if row // SUBTILE_ROWS == subtile:
                for index in range(0, len(columns), run):
                    target = Shared(address, row % SUBTILE_ROWS * pitch + columns[index] * size)
                    isa.store_shared(
                        target, self.element.accum.encode(numbers[index : index + run])
                    )

    def _places(self, operand: WarpOperand) -> tuple[Value, list[int], int]:
        """The thread's first row or column, all of them relative to it, and how many are adjacent.

        They are adjacent where shared memory has them so, and one load then brings several.
        """
        lane = isa.thread_index() % WARP
        lanes, own = (4, lane // 8) if operand.name == "a" else (8, lane % 8)
        count = operand.length // lanes
        run = 1 if operand.shared.k_major else min(count, self.slice_bytes // self.element.size)
        return own * run, [i // run * run * lanes + i % run for i in range(count)], run

    def _load_operand(self, stage: Value, operand: WarpOperand, k: int) -> Registers:
        """Numbers indexed by k, then by the thread's row or column."""
        first, places, run = self._places(operand)
        depth = self.slice_bytes // self.element.size

        def numbers(place: int, k: int, count: int) -> list[Value]:
            address = self._at(stage, operand, (first, 0), (place, k))
            return self.element.decode(isa.load_shared(address, count * self.element.size // 4))

        if operand.shared.k_major:
            return list(zip(*(numbers(place, k, depth) for place in places), strict=True))
        return [
            [number for place in places[::run] for number in numbers(place, k + ahead, run)]
            for ahead in range(depth)
        ]


class WmmaMultiplier(Multiplier):
    """`wmma` on 16x16 blocks of accumulators. It takes only plain strides, so lines are padded."""

    @staticmethod
    def padding(element: Element, k_major: bool) -> int:
        return 2 * CHUNK if element.size == 4 and not k_major else CHUNK

    def zeros(self) -> Registers:
        rows, columns = self.warp_shape
        return [self.element.zeros(8) for _ in range(rows // 16 * columns // 16)]

    def multiply(self, accum: Registers, fragments: Fragments) -> Registers:
        kind = TENSOR_TYPES[self.element.dtype]
        types = "f32.f32" if kind == "f16" else f"f32.{kind}.{kind}.f32"
        orders = ".".join(self._order(operand) for operand in self._operands())
        instruction = f"wmma.mma.sync.aligned.{orders}.{self._shape}.{types}"
        pairs = [(a, b) for a in fragments.a for b in fragments.b]
        return [
            isa.mma(instruction, a, b, block) for (a, b), block in zip(pairs, accum, strict=True)
        ]

    def store_subtile(self, accum: Registers, subtile: int, address: Value, pitch: int) -> None:
        across = self.warp_shape[1] // 16
        instruction = f"wmma.store.d.sync.aligned.row.{self._shape}.shared.f32"
        for index, block in enumerate(accum[subtile * across : (subtile + 1) * across]):
            isa.wmma_store(instruction, Shared(address, index * 16 * 4), pitch // 4, block)

    @property
    def _shape(self) -> str:
        return f"m16n16k{self.slice_bytes // self.element.size}"

    @staticmethod
    def _order(operand: WarpOperand) -> str:
        return "row" if operand.shared.k_major == (operand.name == "a") else "col"

    def _load_operand(self, stage: Value, operand: WarpOperand, k: int) -> Registers:
        kind = TENSOR_TYPES[self.element.dtype]
        form = f"{operand.name}.sync.aligned.{self._order(operand)}.{self._shape}.shared.{kind}"
        pitch, words = operand.shared.pitch // self.element.size, 8 if kind == "f16" else 4
        addresses = [self._at(stage, operand, (0, 0), (i, k)) for i in range(0, operand.length, 16)]
        return [
            self._for_tensor_cores(isa.wmma_load(f"wmma.load.{form}", address, pitch, words))
            for address in addresses
        ]


class MmaMultiplier(Multiplier):
    """`ldmatrix` and `mma.sync` on 16x8 blocks of accumulators."""

    @staticmethod
    def padding(element: Element, k_major: bool) -> int:
        # `ldmatrix` transposes only 16-bit elements. Single words collide under the swizzle.
        return 2 * CHUNK if element.size == 4 and not k_major else 0

    def zeros(self) -> Registers:
        rows, columns = self.warp_shape
        return [self.element.zeros(4) for _ in range(rows // 16 * columns // 8)]

    def multiply(self, accum: Registers, fragments: Fragments) -> Registers:
        kind = TENSOR_TYPES[self.element.dtype]
        columns = [words[half : half + 2] for words in fragments.b for half in (0, 2)]
        pairs = [(a, b) for a in fragments.a for b in columns]
        depth = self.slice_bytes // self.element.size
        rounds = [pairs]
        if self.element.arch < 80:  # Turing's instruction is half as deep
            depth //= 2
            rounds = [[(a[2 * i : 2 * i + 2], b[i : i + 1]) for a, b in pairs] for i in (0, 1)]
        instruction = f"mma.sync.aligned.m16n8k{depth}.row.col.f32.{kind}.{kind}.f32"
        for operands in rounds:
            accum = [
                isa.mma(instruction, a, b, block)
                for (a, b), block in zip(operands, accum, strict=True)
            ]
        return accum

    def store_subtile(self, accum: Registers, subtile: int, address: Value, pitch: int) -> None:
        lane, across = isa.thread_index() % WARP, self.warp_shape[1] // 8
        address += lane // 4 * pitch + lane % 4 * 8
        for index, block in enumerate(accum[subtile * across : (subtile + 1) * across]):
            for half in (0, 1):  # two adjacent columns, in rows 8 apart
                words = self.element.accum.encode(block[2 * half : 2 * half + 2])
                isa.store_shared(Shared(address, half * 8 * pitch + index * 32), words)

    def _load_operand(self, stage: Value, operand: WarpOperand, k: int) -> Registers:
        """Four words for every 16 rows or columns: one for each quarter, 8 by one chunk of k."""
        lane, deep = isa.thread_index() % WARP, self.element.per_chunk

        def corner(quarter: Any) -> tuple[Any, Any]:
            # The instruction takes A's quarters down the rows first, and B's along k first.
            low, high = quarter % 2, quarter // 2
            return (low * 8, high * deep) if operand.name == "a" else (high * 8, low * deep)

        def words(first: int) -> list[Value]:
            if operand.shared.k_major or self.element.size == 2:
                across, along = corner(lane // 8)
                line = lane % 8
                own = (across + line, along) if operand.shared.k_major else (across, along + line)
                address = self._at(stage, operand, own, (first, k))
                return isa.ldmatrix(address, transposed=not operand.shared.k_major)
            addresses = [
                self._at(stage, operand, (lane // 4, lane % 4), (first + across, k + along))
                for across, along in map(corner, range(4))
            ]
            return [isa.load_shared(address, 1)[0] for address in addresses]

        return [self._for_tensor_cores(words(first)) for first in range(0, operand.length, 16)]
