"""The innermost loops: a few rows of the result, summed in vector registers.

Both routines here take the arguments of `TileArguments`, so one main loop drives either.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import NamedTuple

import attrs

from rudatune.kernels.cpu.host import CACHE_LINE
from rudatune.kernels.cpu.simd import WORD, Code, Int, Variable

SEGMENT_WORDS = 6  # an entry of `segments`: its offset, its length, and four that gather.py uses
UNROLL = 4

Sums = list[list[Variable]]  # [row][vector]


class TileArguments(NamedTuple):
    """`out[i, j] (+)= bias[j] + sum of a[i, k] * b[k, j]`, with `k` running through segments.

    A tile with fewer rows than the routine repeats its last row in both tables.
    """

    a_rows: Int  # a table of addresses; a segment whose first one is 0 is skipped
    a_rows_step: Int  # to the next segment's table; 0 if they all share one
    a_step: Int  # from one k to the next
    segments: Int
    segment_count: Int
    b: Int
    b_step: Int  # from one k to the next
    b_panel_step: Int  # from one panel of columns to the next
    out_rows: Int  # a table of addresses
    out_offset: Int
    height: Int
    columns: Int
    bias: Int  # or 0
    accumulate: Int
    ahead: Int  # a table with as many addresses as `a_rows`, of rows that will be needed next


@attrs.frozen(kw_only=True)
class ProductTile:
    """Each element of `a` is broadcast, and multiplied by `vectors` vectors of `b`."""

    itemsize: int
    lanes: int
    rows: int
    vectors: int

    @property
    def width(self) -> int:
        return self.vectors * self.lanes

    @property
    def arguments(self) -> int:
        return len(TileArguments._fields)

    def emit(self, code: Code) -> None:
        given = TileArguments(*code.arguments)
        heights = [0, *(rows for rows in (2, 4) if rows < self.rows), self.rows]
        for below, rows in itertools.pairwise(heights):
            with code.when(given.height > below, given.height < rows + 1):
                self._emit_panels(code, given, rows)

    def _emit_panels(self, code: Code, given: TileArguments, rows: int) -> None:
        whole = given.columns // self.width
        with code.loop(0, whole) as panel:
            self._emit_panel(code, given, panel, rows, self.vectors, None)
        rest = given.columns - whole * self.width
        for vectors in range(1, self.vectors + 1):
            last = rest - (vectors - 1) * self.lanes
            with code.when(last > 0, last < self.lanes + 1):
                self._emit_panel(code, given, whole, rows, vectors, last)

    def _emit_panel(
        self,
        code: Code,
        given: TileArguments,
        panel: Int,
        rows: int,
        vectors: int,
        last: Int | None,
    ) -> None:
        column = panel * (self.width * self.itemsize)
        sums = _start_sums(code, given, column, rows, vectors, last)
        b_start = code.variable(given.b + panel * given.b_panel_step)
        # Between them, the first few panels ask for all of the next tile's rows.
        ahead = [
            code.entry(given.ahead, (panel * 2 + each).at_most(self.rows - 1)) for each in (0, 1)
        ]
        with code.loop(0, given.segment_count) as segment:
            offset = code.entry(given.segments, segment * SEGMENT_WORDS)
            length = code.entry(given.segments, segment * SEGMENT_WORDS + 1)
            table = given.a_rows + segment * given.a_rows_step
            with code.when(code.entry(table, 0).is_set()):
                a_rows = [code.entry(table, row) for row in range(rows)]
                along, b = code.variable(offset), code.variable(b_start.get())

                def step() -> None:
                    factors = [code.load(b.get(), code.vector_bytes * j) for j in range(vectors)]
                    for a_row, row_sums in zip(a_rows, sums, strict=True):
                        element = code.broadcast(a_row, along.get())
                        for factor, total in zip(factors, row_sums, strict=True):
                            total.set(code.multiply_add(element, factor, total.get()))
                    along.set(code.opaque(along.get() + given.a_step))
                    b.set(code.opaque(b.get() + given.b_step))

                with code.loop(0, length // UNROLL):
                    for row in ahead if self.rows <= 6 else ():  # more would spill addresses
                        code.prefetch(row, along.get(), level=2)
                    for _ in range(UNROLL):
                        step()
                with code.loop(length // UNROLL * UNROLL, length):
                    step()
            b_start.set(b_start.get() + length * given.b_step)
        _store_sums(code, given, column, sums, last)


@attrs.frozen(kw_only=True)
class LanewiseTile:
    """For groups that fit in a vector: each lane meets only the lanes of its own group.

    `a` moves along with the result's columns. A segment is one tap, and `b` has a row for each
    tap and member of a group.
    """

    itemsize: int
    lanes: int
    rows: int
    vectors: int
    group: int  # channels in a group; 1 is depthwise

    @property
    def width(self) -> int:
        return self.vectors * self.lanes

    @property
    def arguments(self) -> int:
        return len(TileArguments._fields)

    def emit(self, code: Code) -> None:
        given = TileArguments(*code.arguments)
        for_each_strip(
            code,
            given.columns,
            self.vectors,
            lambda column, vectors, last: self._emit_strip(code, given, column, vectors, last),
        )

    def _emit_strip(
        self, code: Code, given: TileArguments, column: Int, vectors: int, last: Int | None
    ) -> None:
        sums = _start_sums(code, given, column, self.rows, vectors, last)
        with code.loop(0, given.segment_count) as segment:
            table = given.a_rows + segment * given.a_rows_step
            offset = code.entry(given.segments, segment * SEGMENT_WORDS)
            along = code.opaque(offset + given.out_offset + column)
            b = given.b + column + segment * given.b_step * self.group
            with code.when(code.entry(table, 0).is_set()):
                a_rows = [code.entry(table, row) for row in range(self.rows)]
                for j in range(vectors):
                    within = j * code.vector_bytes
                    pixels = [code.load_first(last, row, along + within) for row in a_rows]
                    for member in range(self.group):
                        factor = code.load(b + given.b_step * member, within)
                        for pixel, row_sums in zip(pixels, sums, strict=True):
                            spread = spread_member(code, pixel, member, self.group)
                            row_sums[j].set(code.multiply_add(spread, factor, row_sums[j].get()))
        _store_sums(code, given, column, sums, last)


def for_each_strip(
    code: Code, columns: Int, vectors: int, emit: Callable[[Int, int, Int | None], None]
) -> None:
    """Cover the columns with wide strips, then single vectors, then a part of one.

    `emit` takes a strip's offset, its vectors, and its lanes if it is that last part.
    """
    wide_end = columns // (vectors * code.lanes) * (vectors * code.lanes)
    whole_end = columns // code.lanes * code.lanes
    with code.loop(0, wide_end, vectors * code.lanes) as column:
        emit(column * code.itemsize, vectors, None)
    with code.loop(wide_end, whole_end, code.lanes) as column:
        emit(column * code.itemsize, 1, None)
    with code.when(whole_end < columns):
        emit(whole_end * code.itemsize, 1, columns - whole_end)


def spread_member(code: Code, vector: object, member: int, group: int) -> object:
    """Each group's lane number `member`, in all of that group's lanes."""
    picks = [lane // group * group + member for lane in range(code.lanes)]
    return vector if group == 1 else code.shuffle(vector, vector, picks)


def _lanes_of(vectors: int, last: Int | None) -> list[Int | None]:
    return [*[None] * (vectors - 1), last]


def _start_sums(
    code: Code, given: TileArguments, column: Int, rows: int, vectors: int, last: Int | None
) -> Sums:
    for row in range(rows):
        out = code.entry(given.out_rows, row) + given.out_offset + column
        for line in range(0, vectors * code.vector_bytes, CACHE_LINE):
            code.prefetch(out, line)
    sums = [[code.variable(code.constant(0)) for _ in range(vectors)] for _ in range(rows)]
    with code.when(given.bias.is_set()):
        for j, lanes in enumerate(_lanes_of(vectors, last)):
            bias = code.load_first(lanes, given.bias + column, j * code.vector_bytes)
            for row_sums in sums:
                row_sums[j].set(bias)
    return sums


def _store_sums(
    code: Code, given: TileArguments, column: Int, sums: Sums, last: Int | None
) -> None:
    # Reading the table afresh frees the registers that held it during the loop.
    table, offset = code.opaque(given.out_rows), given.out_offset + column
    places = [
        (total, lanes, code.entry(table + row * WORD, 0), offset + j * code.vector_bytes)
        for row, row_sums in enumerate(sums)
        for j, (total, lanes) in enumerate(
            zip(row_sums, _lanes_of(len(row_sums), last), strict=True)
        )
    ]
    # Adding last keeps a long sum's error small. All loads come first, since rows may repeat.
    with code.when(given.accumulate.is_set()):
        for total, lanes, out, within in places:
            total.set(code.add(total.get(), code.load_first(lanes, out, within)))
    for total, lanes, out, within in places:
        code.store_first(lanes, total.get(), out, within)
