"""Dividing work into items for the threads. It depends on sizes alone, never on timing."""

from __future__ import annotations

import itertools
import math
from typing import NamedTuple

from rudatune.kernels.cpu.host import Host, ceil_div

ITEMS_PER_THREAD = 8  # enough that a slow thread delays the others only briefly
SMALL_LOSS = 0.02
MAX_THREADS = 256
WORK_PER_THREAD = 400_000  # vector multiply-adds that take as long as waking a thread
OPENMP_ADVANTAGE = 30  # its threads spin between calls, and so start this much sooner

Span = tuple[int, int]  # the first, and how many


class Dimension(NamedTuple):
    """A divisible axis. A part of length `n` loses about `cost / n` of its speed."""

    length: int
    step: int  # parts begin at its multiples
    cost: float
    parts: int = 1  # at the least
    max_parts: float = math.inf


def useful_threads(host: Host, vector_operations: int) -> int:
    worth = vector_operations * (OPENMP_ADVANTAGE if host.openmp else 1) // WORK_PER_THREAD
    return max(1, min(host.threads, MAX_THREADS, worth))


def split_work(threads: int, *dimensions: Dimension) -> list[list[Span]]:
    """The parts of each dimension. An item is one choice from each list."""
    parts = [dimension.parts for dimension in dimensions]
    while threads > 1 and (items := math.prod(parts)) < ITEMS_PER_THREAD * threads:
        # First reach a multiple of the thread count, then divide further while that is cheap.
        lacking = threads // math.gcd(items, threads)
        factor = next(prime for prime in itertools.count(2) if lacking % prime == 0 or lacking == 1)
        losses = list(map(_loss, dimensions, [factor * count for count in parts]))
        if math.isinf(min(losses)) and factor > 2:
            factor = 2
            losses = list(map(_loss, dimensions, [2 * count for count in parts]))
        if math.isinf(min(losses)) or (lacking == 1 and min(losses) > SMALL_LOSS):
            break
        parts[losses.index(min(losses))] *= factor
    return [_cut(dimension, count) for dimension, count in zip(dimensions, parts, strict=True)]


def _loss(dimension: Dimension, parts: int) -> float:
    steps = ceil_div(dimension.length, dimension.step)
    if parts > min(steps, dimension.max_parts):
        return math.inf
    unevenness = ceil_div(steps, parts) * parts / steps - 1
    return dimension.cost * parts / dimension.length + unevenness / 2


def _cut(dimension: Dimension, parts: int) -> list[Span]:
    steps = ceil_div(dimension.length, dimension.step)
    parts = max(min(parts, steps), 1)
    bounds = [
        min(steps * part // parts * dimension.step, dimension.length) for part in range(parts + 1)
    ]
    return [(start, end - start) for start, end in itertools.pairwise(bounds)]
