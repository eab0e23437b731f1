"""The inner loops for sums that are too short, or results that are too narrow, for a GEMM tile."""

from __future__ import annotations

import itertools

import attrs

from rudatune.kernels.cpu.activation import clamp_all
from rudatune.kernels.cpu.codegen.simd import Code, Int, Variable, Vector
from rudatune.kernels.cpu.gemm.register_tile import SEGMENT_WORDS, TileArguments
from rudatune.kernels.cpu.host import CACHE_LINE

PREFETCH_BYTES = 4096  # how far ahead `DotTile` reads


@attrs.frozen(kw_only=True)
class WidenPixels:
    """`out[pixel, c] = bias[c] + sum of narrow[pixel, offsets[j]] * weights[j, c]`, along a line.

    There must be a whole tile of pixels and of channels. The last tile overlaps the one before.
    `residual` stands where `out` does, or is 0.
    """

    itemsize: int
    lanes: int
    rows: int
    vectors: int
    arguments = 12

    def emit(self, code: Code) -> None:
        narrow, narrow_step, out, out_step, pixels, channels, offsets, terms = code.arguments[:8]
        weights, bias, residual, bounds = code.arguments[8:]
        width, row_bytes = self.vectors * self.lanes, channels * self.itemsize
        with code.loop(0, pixels, self.rows) as pixel:
            first = pixel.at_most(pixels - self.rows)
            sources = [
                code.opaque(narrow + (first + row) * narrow_step) for row in range(self.rows)
            ]
            with code.loop(0, channels, width) as channel:
                column = channel.at_most(channels - width) * self.itemsize
                within = [j * code.vector_bytes for j in range(self.vectors)]
                addends = [code.load(bias + column, at) for at in within]
                accumulators = [[code.variable(each) for each in addends] for _ in sources]
                weight_row = code.variable(weights + column)
                with code.loop(0, terms) as term:
                    offset = code.entry(offsets, term)
                    # In this order the shorter side stays in registers, beside the accumulators.
                    pairs = sorted(
                        itertools.product(range(self.rows), range(self.vectors)),
                        key=lambda pair: pair[self.rows < self.vectors],
                    )
                    for row, j in pairs:
                        element = code.broadcast(sources[row], offset)
                        factor, total = code.load(weight_row.get(), within[j]), accumulators[row][j]
                        total.set(code.multiply_add(element, factor, total.get()))
                    weight_row.set(code.opaque(weight_row.get() + row_bytes))
                with code.when(residual.is_set()):
                    for row, by_vector in enumerate(accumulators):
                        source = code.opaque(residual + (first + row) * out_step + column)
                        for at, total in zip(within, by_vector, strict=True):
                            total.set(code.add(total.get(), code.load(source, at)))
                clamp_all(code, bounds, itertools.chain(*accumulators))
                target = out + first * out_step + column
                for by_vector in accumulators:
                    for at, total in zip(within, by_vector, strict=True):
                        if at % CACHE_LINE == 0:
                            code.prefetch(target + out_step * (2 * self.rows), at)
                        code.store(total.get(), target, at)
                    target = code.opaque(target + out_step)


@attrs.frozen(kw_only=True)
class DotTile:
    """A register tile for the main loop, with `k` in the lanes: `rows` by `width` dot products.

    `b`'s columns are contiguous, `b_panel_step` apart, and a multiple of `width` in number.
    """

    itemsize: int
    lanes: int
    rows: int
    width: int

    @property
    def arguments(self) -> int:
        return len(TileArguments._fields)

    def emit(self, code: Code) -> None:
        given = TileArguments(*code.arguments)
        with code.loop(0, given.columns, self.width) as column:
            accumulators = [
                [code.variable(code.constant(0)) for _ in range(self.width)]
                for _ in range(self.rows)
            ]
            b = code.variable(given.b + column * given.b_panel_step)
            with code.loop(0, given.segment_count) as segment:
                offset = code.entry(given.segments, segment * SEGMENT_WORDS)
                length = code.entry(given.segments, segment * SEGMENT_WORDS + 1)
                table = given.a_rows + segment * given.a_rows_step
                with code.when(code.entry(table, 0).is_set()):
                    a_rows = [code.entry(table, row) + offset for row in range(self.rows)]
                    b_columns = [b.get() + given.b_panel_step * j for j in range(self.width)]
                    whole = length // self.lanes * self.lanes
                    with code.loop(0, whole, self.lanes) as k:
                        self._step(code, accumulators, a_rows, b_columns, k, None)
                    with code.when(whole < length):
                        self._step(code, accumulators, a_rows, b_columns, whole, length - whole)
                b.set(b.get() + length * self.itemsize)
            self._store(code, given, column, accumulators)

    def _step(
        self,
        code: Code,
        accumulators: list[list[Variable]],
        a_rows: list[Int],
        b_columns: list[Int],
        k: Int,
        lanes: Int | None,
    ) -> None:
        along = code.opaque(k * self.itemsize)
        factors = [code.load_first(lanes, each, along) for each in b_columns]
        for a_row, by_column in zip(a_rows, accumulators, strict=True):
            code.prefetch(a_row, along + PREFETCH_BYTES)
            values = code.load_first(lanes, a_row, along)
            for factor, total in zip(factors, by_column, strict=True):
                total.set(code.multiply_add(values, factor, total.get()))

    def _store(
        self, code: Code, given: TileArguments, column: Int, accumulators: list[list[Variable]]
    ) -> None:
        offsets = [(column + j) * self.itemsize for j in range(self.width)]
        places = [
            (code.variable(_sum_of_lanes(code, total.get())), row, offset)
            for row, by_column in enumerate(accumulators)
            for total, offset in zip(by_column, offsets, strict=True)
        ]
        outs = [code.entry(given.out_rows, row) + given.out_offset for row in range(self.rows)]
        with code.when(given.bias.is_set()):
            for total, _, offset in places:
                total.set(code.add(total.get(), code.load(given.bias, offset, lanes=1)))
        with code.when(given.accumulate.is_set()):  # all loads come first, since rows may repeat
            for total, row, offset in places:
                addend = code.load(outs[row] + given.addend_offset, offset, lanes=1)
                total.set(code.add(total.get(), addend))
        clamp_all(code, given.bounds, (total for total, *_ in places))
        for total, row, offset in places:
            code.store(total.get(), outs[row], offset)


def _sum_of_lanes(code: Code, vector: Vector) -> Vector:
    while (half := vector.type.count // 2) > 0:
        low, high = (code.shuffle(vector, vector, range(at, at + half)) for at in (0, half))
        vector = code.add(low, high)
    return vector
