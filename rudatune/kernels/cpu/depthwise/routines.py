"""The inner loops. Each lane is multiplied only by lanes of its own group."""

from __future__ import annotations

import math
from collections.abc import Callable

import attrs

from rudatune.kernels.cpu.activation import clamp_all
from rudatune.kernels.cpu.codegen.simd import WORD, Code, Int, Variable, Vector
from rudatune.kernels.cpu.host import CACHE_LINE

Stencil = tuple[tuple[tuple[int, int], ...], ...]  # by pixel of a window: its (result, tap) pairs


@attrs.frozen(kw_only=True, cache_hash=True)
class SlideAlongRow:
    """A row of the forward pass or dgrad, `pixels` results at a time, each source loaded once.

    `lines` has, for each source row that is not padding, a table of its pixels' addresses and the
    offset of its weights. The weights are `[strip of channels][tap][member of a group][lane]`.
    `residuals` is a table like `outs`, or 0.
    """

    itemsize: int
    lanes: int
    vectors: int
    group: int
    pixels: int
    stencil: Stencil
    window_step: int
    sources_per_result: float
    arguments = 12

    def emit(self, code: Code) -> None:
        lines, line_count, outs, tiles, channels, weights, strip_step = code.arguments[:7]
        bias, residuals, bounds, *next_rows = code.arguments[7:]
        cursors = [code.variable(address) for address in next_rows]
        strip_bytes = self.vectors * code.vector_bytes
        with code.loop(0, tiles) as tile:

            def emit_strip(column: Int, vectors: int, last: Int | None) -> None:
                size = self.pixels * vectors * code.vector_bytes
                _prefetch(code, cursors, size * self.sources_per_result, size)
                sums = [
                    [code.variable(code.constant(0)) for _ in range(self.pixels)]
                    for _ in range(vectors)
                ]
                with code.when(bias.is_set()):
                    for j, by_pixel in enumerate(sums):
                        addend = code.load_first(last, bias + column, j * code.vector_bytes)
                        for total in by_pixel:
                            total.set(addend)
                strip = column // strip_bytes
                own_weights = weights + strip * strip_step + (column - strip * strip_bytes)
                with code.loop(0, line_count) as line:
                    window = code.entry(lines, line * 2) + tile * (self.window_step * WORD)
                    taps = own_weights + code.entry(lines, line * 2 + 1)
                    self._add_line(code, sums, window, taps, column, last)
                with code.when(residuals.is_set()):
                    for pixel in range(self.pixels):
                        residual = code.entry(residuals, tile * self.pixels + pixel) + column
                        for j, by_pixel in enumerate(sums):
                            addend = code.load_first(last, residual, j * code.vector_bytes)
                            by_pixel[pixel].set(code.add(by_pixel[pixel].get(), addend))
                clamp_all(code, bounds, (total for by_pixel in sums for total in by_pixel))
                for pixel in range(self.pixels):
                    out = code.entry(outs, tile * self.pixels + pixel) + column
                    for j, by_pixel in enumerate(sums):
                        code.store_first(last, by_pixel[pixel].get(), out, j * code.vector_bytes)

            _for_each_strip(code, channels, self.vectors, emit_strip)

    def _add_line(
        self,
        code: Code,
        sums: list[list[Variable]],
        window: Int,
        taps: Int,
        column: Int,
        last: Int | None,
    ) -> None:
        for j, by_pixel in enumerate(sums):
            for member in range(self.group):
                # Opaque, or LLVM would hold every source and address at once, and spill.
                table, along = code.opaque(window), code.opaque(column + j * code.vector_bytes)
                for index, uses in enumerate(self.stencil):
                    for pixel, tap in uses:
                        source = code.load_first(last, code.entry(table, index), along)
                        row = (tap * self.group + member) * self.vectors + j
                        weight = code.load(taps, row * code.vector_bytes)
                        source = _spread_member(code, source, member, self.group)
                        by_pixel[pixel].set(
                            code.multiply_add(source, weight, by_pixel[pixel].get())
                        )


@attrs.frozen(kw_only=True)
class LanewiseSums:
    """`sums[tap, member] += sum over pixels of grad * x[tap][member of its group]`"""

    itemsize: int
    lanes: int
    taps: int
    group: int
    passes: int  # calls that cover all taps, and share the prefetching between them
    sources_per_result: int
    arguments = 9

    def emit(self, code: Code) -> None:
        x_tables, pitch, grad_rows, count, channels, sums, row_step, *next_pixels = code.arguments
        cursors = [code.variable(address) for address in next_pixels]

        def emit_strip(column: Int, vectors: int, last: Int | None) -> None:
            totals = [
                [code.variable(code.constant(0)) for _ in range(self.taps * self.group)]
                for _ in range(vectors)
            ]
            with code.loop(0, count) as pixel:
                size = vectors * code.vector_bytes / self.passes
                _prefetch(code, cursors, size * self.sources_per_result, size)
                grad_row = code.entry(grad_rows, pixel) + column
                x_rows = [
                    code.entry(x_tables + pitch * tap, pixel) + column for tap in range(self.taps)
                ]
                for j, by_weight in enumerate(totals):
                    grad = code.load_first(last, grad_row, j * code.vector_bytes)
                    for index, total in enumerate(by_weight):
                        tap, member = divmod(index, self.group)
                        x = code.load_first(last, x_rows[tap], j * code.vector_bytes)
                        x = _spread_member(code, x, member, self.group)
                        total.set(code.multiply_add(x, grad, total.get()))
            for j, by_weight in enumerate(totals):
                for index, total in enumerate(by_weight):
                    place = sums + row_step * index + column + j * code.vector_bytes
                    code.store(code.add(total.get(), code.load(place)), place)

        _for_each_strip(code, channels, max(12 // (self.taps * self.group), 1), emit_strip)


def _prefetch(code: Code, cursors: list[Variable], *sizes: float) -> None:
    """Prefetch the next bytes of each stream.

    These loops hop between pixels, which the processor's own prefetcher cannot follow.
    """
    for cursor, size in zip(cursors, map(math.ceil, sizes), strict=True):
        for line in range(0, size, CACHE_LINE):
            code.prefetch(cursor.get(), line, level=2)
        cursor.set(cursor.get() + size)


def _for_each_strip(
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


def _spread_member(code: Code, vector: Vector, member: int, group: int) -> Vector:
    """Each group's lane number `member`, in all of that group's lanes."""
    picks = [lane // group * group + member for lane in range(code.lanes)]
    return vector if group == 1 else code.shuffle(vector, vector, picks)
