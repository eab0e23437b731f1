"""The routine that moves a tile into or out of Winograd's domain, with channels in the lanes."""

from __future__ import annotations

import math
from collections.abc import Sequence

import attrs

from rudatune.kernels.cpu.codegen.simd import Code, Vector
from rudatune.kernels.cpu.winograd.matrices import Rows

Terms = list[tuple[float, Vector]]


@attrs.frozen(kw_only=True, cache_hash=True)
class Transform:
    """`targets = down @ sources @ across.T`, plus `addends` if it `adds`.

    The three are tables of addresses in row-major order, each with an offset. `length` is at
    least one vector; if it is ragged, the last vector overlaps the one before. If it `finishes`,
    it also adds `bias` to every target, and clamps to `bounds` unless that is 0.
    """

    itemsize: int
    lanes: int
    down: Rows
    across: Rows
    adds: bool = False
    finishes: bool = False
    arguments = 9  # the last two may be left out, unless it `finishes`

    def emit(self, code: Code) -> None:
        sources, source_offset, targets, target_offset = code.arguments[:4]
        addends, addend_offset, length, bias, bounds = code.arguments[4:]
        limits = [code.variable(code.constant(limit)) for limit in (-math.inf, math.inf)]
        if self.finishes:
            with code.when(bounds.is_set()):
                for at, limit in enumerate(limits):
                    limit.set(code.broadcast(bounds, at * self.itemsize))
        height, width = len(self.down[0]), len(self.across[0])
        with code.loop(0, length, self.lanes) as channel:
            along = channel.at_most(length - self.lanes) * self.itemsize
            read_at, write_at = (
                code.opaque(source_offset + along),
                code.opaque(target_offset + along),
            )
            columns = []
            for x in range(width):
                places = [code.entry(sources, y * width + x) for y in range(height)]
                column = [code.load(place, read_at) for place in places]
                columns.append(_apply(code, self.down, column))
            for y, row in enumerate(zip(*columns, strict=True)):
                for x, value in enumerate(_apply(code, self.across, row)):
                    index = y * len(self.across) + x
                    if self.adds:
                        addend = code.load(code.entry(addends, index), addend_offset + along)
                        value = code.add(value, addend)
                    if self.finishes:
                        value = code.add(value, code.load(bias, along))
                        value = code.clamp(value, *(limit.get() for limit in limits))
                    code.store(value, code.entry(targets, index), write_at)


def _apply(code: Code, rows: Rows, values: Sequence[Vector]) -> list[Vector]:
    """Written so that rows share their sums, which LLVM then computes once."""
    results = []
    for row in rows:
        # The rows of the points p and -p differ only in signs.
        twins = [other for other in rows if list(map(abs, other)) == list(map(abs, row))]
        terms = list(zip(twins[0], twins[-1], values, strict=True))
        alike = [(first, value) for first, last, value in terms if first and first == last]
        opposed = [(first, value) for first, last, value in terms if first != last]
        if len(twins) == 2 and alike and opposed:
            join = code.add if row == twins[0] else code.subtract
            results.append(join(_weighted_sum(code, alike), _weighted_sum(code, opposed)))
        else:
            results.append(_weighted_sum(code, list(zip(row, values, strict=True))))
    return results


def _weighted_sum(code: Code, terms: Terms) -> Vector:
    by_size: dict[float, tuple[float, Vector]] = {}
    for weight, value in terms:
        if abs(weight) in by_size:
            first, total = by_size[abs(weight)]
            join = code.add if weight == first else code.subtract
            by_size[abs(weight)] = first, join(total, value)
        elif weight:
            by_size[abs(weight)] = weight, value
    if not by_size:
        return code.constant(0)
    # A weight of 1 needs no multiplication if it comes first.
    (weight, total), *rest = sorted(by_size.values(), key=lambda term: term[0] != 1)
    if weight != 1:
        total = code.multiply(code.constant(weight), total)
    for weight, value in rest:
        total = code.multiply_add(code.constant(weight), value, total)
    return total
