"""The tuned keys of a set, arranged so that a key's neighbours are quick to find."""

from __future__ import annotations

import functools
import zlib
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from rudatune.results.prediction.features import Features

Floats = NDArray[np.float32]

MAX_KEYS = 4096  # of one structure; of more, a sample is kept
LEAST_SPREAD = 0.5  # octaves: a field that hardly varies must not dominate the distance
NOVEL_SHARE = 0.1  # of the keys: those farthest from a key on which every candidate was raced
NOVELTY_SAMPLE = 64


class Row(NamedTuple):
    """One tuned key."""

    key: str
    label: str
    features: Features
    candidates: NDArray[np.int32]
    losses: Floats  # against its fastest candidate; NaN is a refusal
    is_complete: bool


class Group:
    """The keys of one structure. Which are kept depends on their hashes, not on their order."""

    def __init__(self) -> None:
        self.rows: dict[str, Row] = {}
        self._hash_limit = 1 << 32
        self._table: Table | None = None

    def samples(self, key: str) -> bool:
        return zlib.crc32(key.encode()) < self._hash_limit

    def add(self, row: Row) -> None:
        self.rows[row.key], self._table = row, None
        while len(self.rows) > MAX_KEYS:
            self._hash_limit = self._hash_limit * 3 // 4
            self.rows = {key: kept for key, kept in self.rows.items() if self.samples(key)}

    def table(self) -> Table:
        if self._table is None:
            self._table = Table([self.rows[key] for key in sorted(self.rows)])
        return self._table


class Table:
    """A group's keys as points, `[fields, keys]`, between which distance is a sum of gaps.

    Each size counts in its own standard deviations, and so does the sum of all sizes, which stands
    for the amount of work. A kind counts 1 if it differs. Fields that never vary are left out.
    """

    def __init__(self, rows: Sequence[Row]) -> None:
        self.rows = rows
        self.places = {row.key: place for place, row in enumerate(rows)}
        self.is_complete = np.array([row.is_complete for row in rows])
        sizes = np.array([row.features.sizes for row in rows], np.float32).T
        self.sizes = np.vstack([sizes, sizes.sum(0) / max(len(sizes), 1)])  # and their mean
        kinds = list(zip(*(row.features.kinds for row in rows), strict=True))
        self.kinds = [{kind: n for n, kind in enumerate(dict.fromkeys(field))} for field in kinds]
        codes = [[known[k] for k in field] for known, field in zip(self.kinds, kinds, strict=True)]
        points = np.vstack([sizes, sizes.sum(0), *codes], dtype=np.float32)
        spread = points.std(axis=1)
        self._varies = spread > 1e-4
        self._varies[len(sizes)] = True
        is_size = np.arange(len(points)) <= len(sizes)
        self._weights = np.where(is_size, 1 / np.maximum(spread, LEAST_SPREAD), 1)[self._varies]
        self._weights /= len(self._weights)
        self._first_kind = int(is_size[self._varies].sum())
        self.points = points[self._varies]

    def point(self, features: Features) -> Floats:
        pairs = zip(self.kinds, features.kinds, strict=True)
        fields = [*features.sizes, sum(features.sizes), *(known.get(k, -1) for known, k in pairs)]
        return np.array(fields, np.float32).compress(self._varies)

    def distances(self, first: Floats, second: Floats) -> Floats:
        gaps = first - second
        np.abs(gaps, out=gaps)
        np.minimum(gaps[self._first_kind :], 1, out=gaps[self._first_kind :])
        return np.asarray(np.einsum("f,f...->...", self._weights, gaps))

    @functools.cached_property
    def novel_distance(self) -> float:
        """How far from every complete row a key may be, and still be as near as most keys are."""
        step = -(-len(self.rows) // NOVELTY_SAMPLE)
        sample, complete = np.arange(0, len(self.rows), step), np.flatnonzero(self.is_complete)
        distances = self.distances(self.points[:, sample, None], self.points[:, None, complete])
        distances[sample[:, None] == complete] = np.inf
        nearest = distances.min(axis=1, initial=np.inf)
        nearest = np.sort(nearest[nearest < np.inf])[::-1]
        if not len(nearest):
            return float(self._weights.sum())  # about an octave from a lone key
        return float(nearest[int(NOVEL_SHARE * len(nearest))])
