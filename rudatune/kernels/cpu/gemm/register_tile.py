"""The innermost loop: the GEMM microkernel, with a few rows of accumulators in vector registers."""

from __future__ import annotations

import itertools
from typing import NamedTuple, Protocol

import attrs

from rudatune.kernels.cpu.activation import clamp_all
from rudatune.kernels.cpu.codegen.compiler import Routine
from rudatune.kernels.cpu.codegen.simd import WORD, Code, Int, Variable
from rudatune.kernels.cpu.host import CACHE_LINE

SEGMENT_WORDS = 6  # an entry of `segments`: its offset, its length, and four that gather.py uses
UNROLL = 4

Accumulators = list[list[Variable]]  # [row][vector]


class TileArguments(NamedTuple):
    """`out[i, j] = clamp(bias[j] + sum of a[i, k] * b[k, j] + addend[i, j])`

    `k` runs through segments. The addend is what `out` holds so far, or else a residual.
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
    accumulate: Int  # whether there is an addend
    addend_offset: Int  # from an element of `out` to its addend
    bounds: Int  # the address of two floats to clamp to, or 0
    prefetch: Int  # a table of addresses to prefetch from, plus a segment's offset: two per panel
    prefetch_last: Int  # the index of its last entry
    prefetch_step: Int  # how far they move in each `UNROLL` steps


class Tile(Routine, Protocol):
    """A routine that takes `TileArguments`, and works on `rows` by `width` results at a time."""

    @property
    def rows(self) -> int: ...

    @property
    def width(self) -> int: ...


@attrs.frozen(kw_only=True)
class ProductTile:
    """Each element of `a` is broadcast, and multiplied by `vectors` vectors of `b`."""

    itemsize: int
    lanes: int
    rows: int
    vectors: int
    streams_b: bool = False  # prefetch the next block of an unpacked `b`, and nothing else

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
        accumulators = _init_accumulators(code, given, column, rows, vectors, last)
        b_start = code.variable(given.b + panel * given.b_panel_step)
        prefetch = [
            code.entry(given.prefetch, (panel * 2 + each).at_most(given.prefetch_last))
            for each in (0, 1)
        ]
        with code.loop(0, given.segment_count) as segment:
            offset = code.entry(given.segments, segment * SEGMENT_WORDS)
            length = code.entry(given.segments, segment * SEGMENT_WORDS + 1)
            table = given.a_rows + segment * given.a_rows_step
            with code.when(code.entry(table, 0).is_set()):
                a_rows = [code.entry(table, row) for row in range(rows)]
                along, b = code.variable(offset), code.variable(b_start.get())

                def step() -> None:
                    if self.streams_b:
                        for line in range(0, vectors * code.vector_bytes, CACHE_LINE):
                            code.prefetch(b.get() + length * given.b_step, line, level=2)
                    factors = [code.load(b.get(), code.vector_bytes * j) for j in range(vectors)]
                    for a_row, by_vector in zip(a_rows, accumulators, strict=True):
                        element = code.broadcast(a_row, along.get())
                        for factor, total in zip(factors, by_vector, strict=True):
                            total.set(code.multiply_add(element, factor, total.get()))
                    along.set(code.opaque(along.get() + given.a_step))
                    b.set(code.opaque(b.get() + given.b_step))

                # Beside more rows than six, these would not fit in x86's registers.
                cursors = [
                    code.variable(each + offset)
                    for each in prefetch
                    if rows <= 6 and not self.streams_b
                ]
                with code.loop(0, length // UNROLL):
                    for cursor in cursors:
                        code.prefetch(cursor.get(), level=2)
                        cursor.set(code.opaque(cursor.get() + given.prefetch_step))
                    for _ in range(UNROLL):
                        step()
                with code.loop(length // UNROLL * UNROLL, length):
                    step()
            b_start.set(b_start.get() + length * given.b_step)
        _store_accumulators(code, given, column, accumulators, last)


def _lanes_of(vectors: int, last: Int | None) -> list[Int | None]:
    return [*[None] * (vectors - 1), last]


def _init_accumulators(
    code: Code, given: TileArguments, column: Int, rows: int, vectors: int, last: Int | None
) -> Accumulators:
    for row in range(rows):
        out = code.entry(given.out_rows, row) + (given.out_offset + given.addend_offset) + column
        for line in range(0, vectors * code.vector_bytes, CACHE_LINE):
            code.prefetch(out, line)
    accumulators = [[code.variable(code.constant(0)) for _ in range(vectors)] for _ in range(rows)]
    with code.when(given.bias.is_set()):
        for j, lanes in enumerate(_lanes_of(vectors, last)):
            bias = code.load_first(lanes, given.bias + column, j * code.vector_bytes)
            for by_vector in accumulators:
                by_vector[j].set(bias)
    return accumulators


def _store_accumulators(
    code: Code, given: TileArguments, column: Int, accumulators: Accumulators, last: Int | None
) -> None:
    # Reading the table afresh frees the registers that held it during the loop.
    table, offset = code.opaque(given.out_rows), given.out_offset + column
    places = [
        (total, lanes, code.entry(table + row * WORD, 0), offset + j * code.vector_bytes)
        for row, by_vector in enumerate(accumulators)
        for j, (total, lanes) in enumerate(
            zip(by_vector, _lanes_of(len(by_vector), last), strict=True)
        )
    ]
    # Adding last keeps a long sum's error small. All loads come first, since rows may repeat.
    with code.when(given.accumulate.is_set()):
        for total, lanes, out, within in places:
            addend = code.load_first(lanes, out + given.addend_offset, within)
            total.set(code.add(total.get(), addend))
    clamp_all(code, given.bounds, (total for total, *_ in places))
    for total, lanes, out, within in places:
        if lanes is None:
            code.store(total.get(), out, within)
    if last is None:
        return
    # On some processors a masked store is very slow, so a whole vector does not get one.
    for condition, count in (last < code.lanes, last), (last > code.lanes - 1, None):
        with code.when(condition):
            for total, lanes, out, within in places:
                if lanes is not None:
                    code.store_first(count, total.get(), out, within)
