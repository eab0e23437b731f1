"""Cutting work into items for the threads. The cuts depend on sizes alone, never on timing."""

from __future__ import annotations

import itertools
import math
from typing import NamedTuple

from rudatune.kernels.cpu.host import ceil_div

ITEMS_PER_THREAD = 8  # enough that a slow thread holds nobody up for long
SMALL_LOSS = 0.02

Span = tuple[int, int]  # the first, and how many


class Extent(NamedTuple):
    """One way to cut the work. A part of length `n` loses about `cost / n` of its speed."""

    length: int
    step: int  # parts begin at its multiples
    cost: float
    parts: int = 1  # at the least
    most_parts: float = math.inf


def split_work(threads: int, *extents: Extent) -> list[list[Span]]:
    """The parts of each extent. An item is one choice from each list."""
    parts = [extent.parts for extent in extents]
    while threads > 1 and (items := math.prod(parts)) < ITEMS_PER_THREAD * threads:
        # First make the shares equal; then make them finer, for as long as that is cheap.
        lacking = threads // math.gcd(items, threads)
        factor = next(prime for prime in itertools.count(2) if lacking % prime == 0 or lacking == 1)
        losses = [
            _loss(extent, count * factor) for extent, count in zip(extents, parts, strict=True)
        ]
        if math.isinf(min(losses)) and factor > 2:
            factor = 2
            losses = [
                _loss(extent, 2 * count) for extent, count in zip(extents, parts, strict=True)
            ]
        if math.isinf(min(losses)) or (lacking == 1 and min(losses) > SMALL_LOSS):
            break
        parts[losses.index(min(losses))] *= factor
    return [_cut(extent, count) for extent, count in zip(extents, parts, strict=True)]


def _loss(extent: Extent, parts: int) -> float:
    steps = ceil_div(extent.length, extent.step)
    if parts > min(steps, extent.most_parts):
        return math.inf
    unevenness = ceil_div(steps, parts) * parts / steps - 1
    return extent.cost * parts / extent.length + unevenness / 2


def _cut(extent: Extent, parts: int) -> list[Span]:
    steps = ceil_div(extent.length, extent.step)
    parts = max(min(parts, steps), 1)
    bounds = [min(steps * part // parts * extent.step, extent.length) for part in range(parts + 1)]
    return [(start, end - start) for start, end in itertools.pairwise(bounds)]
