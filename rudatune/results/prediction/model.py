"""How fast each candidate will be on a key, from its times on the nearest keys that were tuned.

The model is a Gaussian process over the keys, solved anew for each question on a few neighbours.
So there is nothing to fit, adding a key is cheap, and a question costs about the same however many
keys are known. Products are `einsum`s and the one solve is tiny: BLAS must start no threads, since
they would spin on into the caller's work.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rudatune.results.prediction.features import Features, features_of
from rudatune.results.prediction.neighbours import Floats, Group, Row, Table

NEIGHBOURS = 32
REACH_OCTAVES = 2.0  # how far each number of a key may lie from a value that was seen
NOISE = 0.1  # the share of a loss's variance that the key does not explain
LEAST_LOSS = 0.01  # of a candidate that a tuning left out, so that it is not taken for the winner
FALL_OFF = 4.0  # a neighbour's weight in an average is exp(-FALL_OFF * distance)
LIKELY_REFUSAL = 0.8  # the weight of the neighbours on which a candidate refused
MEAN_SHARE = 0.05  # of a candidate's own expected loss, in its worth to a shortlist
HOPELESS_SLOWDOWN = 3.0
SLOPE_PENALTY = 0.1  # squared octaves: a number that varies less than this shows no trend


class Model:
    """The candidates' times on the tuned keys of one set. Keys are JSON, as in an address."""

    def __init__(self) -> None:
        self._names: list[str] = []
        self._numbers: dict[str, int] = {}
        self._groups: dict[str, Group] = {}
        self._latest: dict[str, Forecast] = {}  # one miss asks about its key several times

    def add(
        self,
        key: str,
        seconds: Mapping[str, float],
        refused: Collection[str] = (),
        *,
        is_complete: bool = True,
        label: str = "",
    ) -> None:
        """Learn one key's times, in place of any earlier ones.

        `is_complete` says that its tuning left no candidate out. `label` names it for people.
        """
        features = features_of(key)
        group = self._groups.get(features.structure) or Group()
        if not seconds or not group.samples(key):
            return
        for name in (*seconds, *refused):
            if name not in self._numbers:
                self._numbers[name] = len(self._names)
                self._names.append(name)
        numbers = np.array([self._numbers[name] for name in (*seconds, *refused)], np.int32)
        times = np.maximum([*seconds.values(), *[math.nan] * len(refused)], 1e-12)
        losses = _loss(times / times[: len(seconds)].min())
        group.add(Row(key, label, features, numbers, losses, is_complete))
        self._groups[features.structure], self._latest = group, {}

    def forecast(self, key: str) -> Forecast | None:
        """From the other keys alone. `None` if none of them has this key's structure."""
        if not self._groups or key in self._latest:
            return self._latest.get(key)
        features = features_of(key)
        group = self._groups.get(features.structure)
        if group is None or len(group.rows) <= (key in group.rows):
            return None
        self._latest = {key: Forecast(group.table(), key, features, self._names)}
        return self._latest[key]


class _Losses(NamedTuple):
    """The candidates that passed on a neighbour, and how they fared on each: `[keys, names]`."""

    names: list[str]
    values: Floats  # where one was not timed, its mean stands in
    is_timed: NDArray[np.bool_]
    refusal_chances: Floats  # [names]


class Forecast:
    """What a key's neighbours say about it. Each part is worked out when it is first asked for."""

    def __init__(self, table: Table, key: str, features: Features, names: Sequence[str]) -> None:
        self._table, self._features, self._all_names = table, features, names
        self._own_row = [table.places[key]] if key in table.places else []
        sizes = np.array([*features.sizes, features.mean_size], np.float32)
        self._octaves = np.abs(table.sizes - sizes[:, None])
        for place in self._own_row:
            self._octaves[:, place] = np.inf

    @functools.cached_property
    def is_near(self) -> bool:
        """Whether each of the key's kinds was seen, and each number is within reach of one seen.

        So must their mean be: long signals and long filters say little about both at once.
        """
        pairs = zip(self._features.kinds, self._table.kinds, strict=True)
        is_within_reach = self._octaves.min(axis=1).max(initial=0) <= REACH_OCTAVES
        return bool(is_within_reach) and all(kind in known for kind, known in pairs)

    @property
    def is_novel(self) -> bool:
        """Whether to race every candidate. Shortlists alone would only confirm their guesses."""
        if not self.is_near:
            return True
        nearest = self._distances[self._table.is_complete].min(initial=np.inf)
        return bool(nearest > 1.01 * self._table.novel_distance)

    @property
    def tuned_keys(self) -> int:
        """How many keys there are to go by: 0 until one of them has raced every candidate."""
        return len(self._table.rows) if self._table.is_complete.any() else 0

    def nearest(self, count: int) -> list[str]:
        """The labels of the nearest keys."""
        return [self._table.rows[place].label for place in self._neighbours[:count].tolist()]

    def ranking(self) -> list[str]:
        """The candidates that passed on a neighbour, best first. Those likely to refuse go last."""
        losses = self._losses
        order = np.lexsort((self._expected, losses.refusal_chances > LIKELY_REFUSAL))
        return list(map(losses.names.__getitem__, order.tolist()))

    def covering_order(self, beside: str) -> Iterator[str]:
        """The best guess, then each time the one that most improves on those before it.

        So a shortlist, raced `beside` one other candidate, is not filled with near copies of one.
        """
        names, values, _, refusal_chances = self._losses
        best = values[:, names.index(beside)] if beside in names else np.full(len(values), np.inf)
        left = np.array([name != beside for name in names])
        penalty = MEAN_SHARE * self._expected + (refusal_chances > LIKELY_REFUSAL)
        scores = self._expected + penalty
        while left.any():
            column = int(np.where(left, scores, np.inf).argmin())
            yield names[column]
            left[column], best = False, np.minimum(best, values[:, column])
            scores = penalty + self._average(np.minimum(values, best[:, None]))

    @functools.cached_property
    def slowdowns(self) -> dict[str, float]:
        """Each candidate's typical time on the nearest keys, over the best there."""
        typical = _slowdown(self._average(self._losses.values))
        return dict(zip(self._losses.names, typical.tolist(), strict=True))

    @functools.cached_property
    def extrapolated_slowdowns(self) -> dict[str, float]:
        """Each candidate's time over the best on this key, as a power law in the key's numbers.

        It is a ridge regression of logarithms, on the neighbours that timed the candidate. One is
        seldom timed where it is slow, so the average in `slowdowns` misses how slow it can get.
        """
        names, values, is_timed, _ = self._losses
        offsets = self._table.sizes[:-1, self._neighbours].T - self._features.sizes
        terms = np.column_stack([np.ones(len(offsets)), offsets])
        weights = is_timed / is_timed.sum(axis=0)
        normal = np.einsum("kc,kfg->cfg", weights, terms[:, :, None] * terms[:, None, :])
        normal += np.diag([0, *[SLOPE_PENALTY] * offsets.shape[1]])
        moments = np.einsum("kc,kf->cf", weights * np.log(_slowdown(values)), terms)
        logs = np.linalg.solve(normal, moments[:, :, None])[:, 0, 0]
        return dict(zip(names, np.exp(np.minimum(logs, 20)).tolist(), strict=True))

    def gain(self, name: str, beaten: Collection[str] = ()) -> float | None:
        """The share of this candidate's time that a tuning is expected to save.

        Those that it has already `beaten` on this key can save nothing.
        """
        names, values, _, _ = self._losses
        if name not in names:
            return None
        best = values[:, [each == name or each not in beaten for each in names]].min(axis=1)
        losses = values[:, names.index(name)] - best
        # The regression overstates it at the edge of the known keys, and the average within them.
        loss = min(
            (weights * losses).sum() for weights in (self._regression_weights, self._weights)
        )
        return 1 - 1 / float(_slowdown(np.maximum(loss, 0)))

    @functools.cached_property
    def hopeless(self) -> frozenset[str]:
        """The candidates that were far too slow on each of the nearest keys that timed them.

        The farther those keys are, the slower a candidate must have been, unless it only gets
        slower on the way from the other neighbours towards this key.
        """
        names, values, is_timed, _ = self._losses
        nearest = is_timed & (is_timed.cumsum(axis=0) <= 3)
        least = _slowdown(np.where(nearest, values, np.inf).min(axis=0))
        first_timed = is_timed.argmax(axis=0)
        closest = values[first_timed, np.arange(len(names))]
        is_worsening = closest > 1.3 * values.mean(axis=0)
        octaves = self._octaves[:, self._neighbours].max(axis=0, initial=0)[first_timed]
        is_hopeless = least > HOPELESS_SLOWDOWN * 2 ** np.minimum(octaves, 64)
        is_hopeless |= is_worsening & (_slowdown(closest) > HOPELESS_SLOWDOWN) & (not self.is_near)
        return frozenset(names[column] for column in np.flatnonzero(is_hopeless).tolist())

    @functools.cached_property
    def _distances(self) -> Floats:
        table = self._table
        distances = table.distances(table.points, table.point(self._features)[:, None])
        for place in self._own_row:
            distances[place] = np.inf
        return distances

    @functools.cached_property
    def _neighbours(self) -> NDArray[np.intp]:
        """The nearest first."""
        count = min(NEIGHBOURS, len(self._distances) - len(self._own_row))
        places = self._distances.argpartition(count - 1)[:count]
        return places[self._distances[places].argsort()]

    @functools.cached_property
    def _weights(self) -> Floats:
        distances = self._distances[self._neighbours]
        weights = np.exp(FALL_OFF * (distances[0] - distances)) + np.float32(1e-9)
        return np.asarray(weights / weights.sum())

    def _average(self, values: NDArray[Any]) -> Floats:
        return np.asarray(np.einsum("k,kc->c", self._weights, values))

    @functools.cached_property
    def _losses(self) -> _Losses:
        rows = [self._table.rows[place] for place in self._neighbours.tolist()]
        numbers = np.concatenate([row.candidates for row in rows], dtype=np.intp)
        losses = np.concatenate([row.losses for row in rows])
        has_passed = np.zeros(len(self._all_names), bool)
        has_passed[numbers.compress(losses >= 0)] = True
        names = list(itertools.compress(self._all_names, has_passed.tolist()))
        columns = has_passed.cumsum() * has_passed  # those that only refused share column 0
        grid = np.full((len(rows), len(names) + 1), np.inf, np.float32)
        starts = np.arange(0, grid.size, grid.shape[1]).repeat([len(row.losses) for row in rows])
        grid.reshape(-1)[starts + columns.take(numbers)] = losses  # quicker than two indices
        values = grid[:, 1:].copy()
        is_timed, has_refused = values < np.inf, np.isnan(values)
        means = values.sum(axis=0, where=is_timed) / is_timed.sum(axis=0, dtype=np.float32)
        np.copyto(values, np.maximum(means, LEAST_LOSS), where=~is_timed)
        chances = self._average(has_refused) / self._average(has_refused | is_timed)
        return _Losses(names, values, is_timed, chances)

    @functools.cached_property
    def _expected(self) -> Floats:
        """Each candidate's loss on this key: the mean of the Gaussian process."""
        return np.asarray(np.einsum("k,kc->c", self._regression_weights, self._losses.values))

    @functools.cached_property
    def _regression_weights(self) -> Floats:
        table = self._table
        points = table.points[:, self._neighbours]
        covariance = np.exp(-table.distances(points[:, :, None], points[:, None, :]))
        covariance.flat[:: len(covariance) + 1] += NOISE
        weights = np.linalg.solve(covariance, np.exp(-self._distances[self._neighbours]))
        weights += (1 - weights.sum()) / len(weights)  # the rest goes to the neighbours' mean
        return np.asarray(weights)


def _loss(slowdowns: NDArray[Any]) -> Floats:
    """The slowdown less 1 near the best. Far from it, it grows too slowly to drive the fit."""
    return np.asarray(0.5 * np.log1p(2 * np.log(slowdowns)), np.float32)


def _slowdown(losses: Floats) -> Floats:
    return np.asarray(np.exp(np.expm1(2 * np.minimum(losses, 2)) / 2))
