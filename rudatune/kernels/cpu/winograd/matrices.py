"""The matrices of a Winograd algorithm along one axis, derived exactly.

A tile is `result @ ((filter @ taps)[filter_of] * (data @ window))`. A strided convolution
splits into polyphase components of stride 1, whose matrices are stacked here.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from fractions import Fraction
from typing import NamedTuple

from rudatune.errors import Unsupported
from rudatune.kernels.cpu.gemm.conv_maps import Phase

Rows = tuple[tuple[float, ...], ...]

# By the number of products; the last point is always infinity. These five give less error than
# the usual 0, ±1, ±2. More points would put float32's bound at risk.
_POINTS: dict[int, list[float]] = {
    3: [1, -1],
    4: [0, 1, -1],
    5: [0.625, -0.625, 1.5, -1.5],
    6: [0, 0.625, -0.625, 1.5, -1.5],
}
MAX_PRODUCTS = 9  # per axis; the transforms grow with its square


class AxisMatrices(NamedTuple):
    """The data, filter and result transforms along one axis."""

    data: Rows  # [product][position in the window]
    filter: Rows  # [distinct filter value][tap]
    result: Rows  # [position in the tile][product]
    filter_of: tuple[int, ...]  # by product
    window_start: int  # of the first tile
    window_step: int  # from tile to tile


class _Component(NamedTuple):
    """One polyphase component: `results[i] = sum(window[sources[i + t]] * filter[taps[t]])`"""

    sources: Sequence[int]
    taps: Sequence[int]
    results: Sequence[int]


@functools.lru_cache(maxsize=64)
def forward_matrices(tile: int, kernel: int, stride: int, padding: int) -> AxisMatrices:
    components = []
    for first in range(min(stride, kernel)):
        taps = range(first, kernel, stride)
        sources = [first - padding + stride * index for index in range(tile + len(taps) - 1)]
        components.append(_Component(sources, taps, range(tile)))
    return _stack(components, kernel, tile, window_step=tile * stride)


@functools.lru_cache(maxsize=64)
def dgrad_matrices(tile: int, kernel: int, stride: int, phases: tuple[Phase, ...]) -> AxisMatrices:
    components = [
        _Component(
            sources=range(phase.first_source, phase.first_source + tile + len(phase.taps) - 1),
            taps=phase.taps,
            results=range(phase.start, tile * stride, stride),
        )
        for phase in phases
        if phase.taps
    ]
    if not components:
        raise Unsupported("no tap reaches the input")
    return _stack(components, kernel, tile * stride, window_step=tile)


def transposed(rows: Rows) -> Rows:
    return tuple(zip(*rows, strict=True))


def _stack(components: list[_Component], kernel: int, tile: int, window_step: int) -> AxisMatrices:
    if (products := sum(len(component.sources) for component in components)) > MAX_PRODUCTS:
        raise Unsupported(f"a tile needs {products} products on one axis, over {MAX_PRODUCTS}")
    start = min(min(component.sources) for component in components)
    window = range(start, max(max(component.sources) for component in components) + 1)
    data, filters, results = [], [], []
    for component in components:
        for by_source, by_tap, by_result in _products(len(component.results), len(component.taps)):
            data.append(_spread(by_source, component.sources, window))
            filters.append(_spread(by_tap, component.taps, range(kernel)))
            results.append(_spread(by_result, component.results, range(tile)))
    distinct = tuple(dict.fromkeys(filters))
    return AxisMatrices(
        data=tuple(data),
        filter=distinct,
        result=transposed(tuple(results)),
        filter_of=tuple(map(distinct.index, filters)),
        window_start=start,
        window_step=window_step,
    )


def _spread(values: Sequence[Fraction], places: Sequence[int], row: range) -> tuple[float, ...]:
    by_place = dict(zip(places, values, strict=True))
    return tuple(float(by_place.get(place, 0)) for place in row)


def _products(results: int, taps: int) -> list[tuple[list[Fraction], ...]]:
    """Cook and Toom's construction: each product's weights on the window, taps and results."""
    count = results + taps - 1
    if taps == 1:
        return [(_unit(at, count), _unit(0, 1), _unit(at, count)) for at in range(count)]
    if count not in _POINTS:
        raise Unsupported(f"{taps} taps on a tile of {results} would lose too much precision")
    points = [Fraction(point) for point in _POINTS[count]]
    products: list[tuple[list[Fraction], ...]] = []
    for point in points:
        others = [other for other in points if other != point]
        scale = math.prod(point - other for other in others)
        by_tap = [point**tap / scale for tap in range(taps)]
        by_result = [point**result for result in range(results)]
        products.append(([*_with_roots(others), Fraction(0)], by_tap, by_result))
    at_infinity = _with_roots(points), _unit(taps - 1, taps), _unit(results - 1, results)
    return [*products, at_infinity]


def _unit(at: int, length: int) -> list[Fraction]:
    return [Fraction(index == at) for index in range(length)]


def _with_roots(roots: Sequence[Fraction]) -> list[Fraction]:
    """The coefficients of that monic polynomial, lowest first."""
    terms = [Fraction(1)]
    for root in roots:
        pairs = zip([Fraction(0), *terms], [*terms, Fraction(0)], strict=True)
        terms = [low - root * high for low, high in pairs]
    return terms
