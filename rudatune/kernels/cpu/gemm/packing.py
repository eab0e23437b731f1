"""Routines that copy a block of an operand into the order in which a register tile reads it.

A packed block is `[panel][k][width]`. Columns past the end of the last panel hold anything
finite, and are never stored.
"""

from __future__ import annotations

import attrs

from rudatune.kernels.cpu.codegen.simd import Code, Int, Vector

SHUFFLE_BYTES = 16  # wider vectors shuffle cheaply only within pieces of this size


@attrs.frozen(kw_only=True)
class CopyRows:
    """For a source whose rows are the `k`: each is cut into pieces of `width`."""

    itemsize: int
    lanes: int
    width: int
    arguments = 7

    def emit(self, code: Code) -> None:
        rows, row_count, offset, columns, target, row_step, panel_step = code.arguments
        whole = columns // self.width
        rest = columns - whole * self.width
        pieces = [
            (start * self.itemsize, min(self.lanes, self.width - start))
            for start in range(0, self.width, self.lanes)
        ]
        with code.loop(0, row_count) as row:
            source = code.entry(rows, row) + offset
            first = target + row * row_step
            with code.loop(0, whole) as panel:
                piece = source + panel * (self.width * self.itemsize)
                for within, lanes in pieces:
                    vector = code.load(piece, within, lanes=lanes)
                    code.store(vector, first + panel * panel_step, within)
            with code.when(rest > 0):
                piece = source + whole * (self.width * self.itemsize)
                for within, lanes in pieces:
                    vector = code.load_first(rest - within // self.itemsize, piece, within)
                    vector = code.shuffle(vector, vector, range(lanes))
                    code.store(vector, first + whole * panel_step, within)


@attrs.frozen(kw_only=True)
class TransposeRows:
    """For a source whose rows run along `k`: each becomes a column."""

    itemsize: int
    lanes: int
    width: int
    arguments = 6

    def emit(self, code: Code) -> None:
        rows, row_count, offset, depth, target, panel_step = code.arguments
        side = SHUFFLE_BYTES // self.itemsize
        row_bytes, vectors = self.width * self.itemsize, self.width // self.lanes
        with code.loop(0, (row_count + (self.lanes - 1)) // self.lanes) as strip:
            panel = strip // vectors
            column = target + panel * panel_step + (strip - panel * vectors) * code.vector_bytes
            sources = [
                code.entry(rows, (strip * self.lanes + lane).at_most(row_count - 1)) + offset
                for lane in range(self.lanes)
            ]
            squares_end = depth // side * side
            with code.loop(0, squares_end, side) as k:
                along = code.opaque(k * self.itemsize)
                for index, vector in enumerate(load_columns(code, sources, along)):
                    code.store(vector, column + k * row_bytes, index * row_bytes)
            with code.loop(squares_end, depth) as k:
                code.store(load_column(code, sources, k * self.itemsize), column, k * row_bytes)


def load_columns(code: Code, rows: list[Int], offset: Int) -> list[Vector]:
    """Reads `SHUFFLE_BYTES` at `offset` in each of `lanes` rows. Returns a vector per column."""
    side = SHUFFLE_BYTES // code.itemsize
    pieces = [code.load(row, offset, lanes=side) for row in rows]
    return _transpose_squares(code, [_join(code, pieces[first::side]) for first in range(side)])


def load_column(code: Code, rows: list[Int], offset: Int) -> Vector:
    return _join(code, [code.load(row, offset, lanes=1) for row in rows])


def _join(code: Code, pieces: list[Vector]) -> Vector:
    while len(pieces) > 1:
        both = range(2 * pieces[0].type.count)
        pairs = zip(pieces[::2], pieces[1::2], strict=True)
        pieces = [code.shuffle(low, high, both) for low, high in pairs]
    return pieces[0]


def _transpose_squares(code: Code, vectors: list[Vector]) -> list[Vector]:
    """Transpose the squares that lie side by side in `vectors`, by rounds of interleaving."""
    side, half = len(vectors), len(vectors) // 2
    low = [
        lane // side * side + lane % side // 2 + lane % 2 * code.lanes for lane in range(code.lanes)
    ]
    high = [pick + half for pick in low]
    for _ in range(side.bit_length() - 1):
        pairs = zip(vectors[:half], vectors[half:], strict=True)
        vectors = [code.shuffle(*pair, picks) for pair in pairs for picks in (low, high)]
    return vectors
