"""The configurations of a set's spaces as the numbered points that a search works on."""

from __future__ import annotations

import bisect
import itertools
import math
import numbers
from collections.abc import Mapping
from typing import Any

import numpy as np

from rudatune.space import Positions, value_label
from rudatune.tunable import AnyTunable, Configured, Family, Tunable
from rudatune.tuning.select.search import Axis, Search


class SpaceSearch:
    """One search over several spaces, each given with its positions in ascending order.

    Axes of one name are one axis, so that what a space shows about `tile` helps the others.
    """

    def __init__(self, pools: Mapping[Family, Positions], seed: int) -> None:
        self._pools = pools
        self._starts = [0, *itertools.accumulate(map(len, pools.values()))]
        self._search = Search(self._starts[-1], self._axes(), seed)

    def observe(self, tunable: AnyTunable, seconds: float | None) -> None:
        """`None` is a failure. A candidate from outside the pools teaches nothing."""
        for (family, pool), start in zip(self._pools.items(), self._starts, strict=False):
            is_its_own = isinstance(tunable.fn, Configured) and tunable.fn.family is family
            if is_its_own and (index := index_in(pool, tunable)) is not None:
                self._search.observe(start + index, seconds)

    def suggest(self, count: int) -> list[AnyTunable]:
        return [self._tunable(point) for point in self._search.suggest(count)]

    def _tunable(self, point: int) -> AnyTunable:
        number = bisect.bisect_right(self._starts, point) - 1
        family = list(self._pools)[number]
        return family.at(int(self._pools[family][point - self._starts[number]]))

    def _axes(self) -> list[Axis]:
        tables = [family.space._columns(pool) for family, pool in self._pools.items()]
        sizes = [len(pool) for pool in self._pools.values()]
        axes = [Axis(np.repeat(np.arange(len(sizes)), sizes), [None] * len(sizes))]
        for name in dict.fromkeys(name for table in tables for name in table):
            levels: dict[str, tuple[int, float | None]] = {}  # by the value's label
            parts = []
            for table, size in zip(tables, sizes, strict=True):
                values, own = table.get(name) or ([None], np.zeros(size, np.uint8))
                shared = [
                    levels.setdefault(value_label(value), (len(levels), _number(value)))[0]
                    for value in values
                ]
                parts.append(np.array(shared, np.min_scalar_type(len(levels)))[own])
            axes.append(Axis(np.concatenate(parts), [number for _, number in levels.values()]))
        return axes


def index_in(pool: Positions, configuration: Tunable[Any]) -> int | None:
    index = int(pool.searchsorted(position := configuration.fn.position))
    return index if index < len(pool) and pool[index] == position else None


def _number(value: Any) -> float | None:
    if isinstance(value, numbers.Integral):
        return int(value)
    return float(value) if isinstance(value, numbers.Real) and math.isfinite(value) else None
