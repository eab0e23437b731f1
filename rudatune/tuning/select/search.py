"""Which configurations of a large space to try: the policy alone, which runs nothing."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

import attrs
import numpy as np
from numpy.typing import NDArray

from rudatune.tuning.select.surrogate import Floats, Surrogate, fit_weights

RANDOM_TRIALS = 10  # random trials before the model is used
EXPLORATION = 2.4  # standard deviations in the lower confidence bound
LOCAL_SHARE = 0.2  # of the trials
PATIENCE = 12  # neighbours tried without gain before the local search moves elsewhere
REACH = 2.5  # the prior covariance of two opposite corners of the space is exp(-REACH)
RANK_OFFSET = 0.6  # a smaller one stretches the scores of the best further apart
ROUND_SIZE_BONUS = 0.4  # standard deviations for a size that is a power of two, until trials differ
END_BONUS = 0.3  # and for the least or greatest value of an axis
SMALLEST_SIZE_AXIS = 32  # an axis whose values stay below this counts things, such as stages
SAMPLED_POINTS = 3000  # the model covers this many at random, and the neighbours of good ones
MAX_NEIGHBOURS = 96
MAX_MODELLED = 256  # trials; beyond this the model keeps the best, and a sample of the rest
REFIT_GROWTH = 1.4  # of the trials, from one fit of the model's weights to the next


@attrs.frozen(eq=False)
class Axis:
    """One parameter: which of its values each point has, and those values if they are numbers."""

    levels: NDArray[np.integer]  # [points]
    numbers: Sequence[float | None]  # [values]


class Search:
    """Bayesian optimisation, mixed with local search since real spaces are not smooth.

    A model of all trials so far picks each next one, from the whole space or from the neighbours of
    a good point. The axes take turns at these local moves, so that a long, flat one cannot use them
    all up. Points are numbered from 0. `observe` each that `suggest` gives before asking again.
    """

    def __init__(self, size: int, axes: Iterable[Axis], seed: int) -> None:
        self._size = size
        self._axes = [axis for axis in axes if axis.levels.min() < axis.levels.max()]
        self._generator = np.random.default_rng(seed)
        described = [_describe(axis.numbers) for axis in self._axes]
        self._tables = [table for table, _ in described]
        shares = np.array([share for _, shares in described for share in shares], np.float32)
        self._prior = self._weights = shares * np.float32(REACH / max(len(self._axes), 1))
        self._bonus = np.zeros(size, np.float32)
        for axis in self._axes:
            self._bonus += _bonus(axis.numbers)[axis.levels]

        self._seconds: dict[int, float] = {}
        self._points: list[int] = []  # those that the model covers
        self._slots: dict[int, int] = {}  # where each is among them
        self._used: set[int] = set()
        self._model: Surrogate | None = None
        self._refit_at = 0
        self._neighbours: dict[int, list[int]] = {}
        self._moves_tried: dict[int, int] = {}  # local moves tried, by their centre
        self._local_credit = 0.0
        self._axis_queue = list(self._axes)  # the next to have a local move comes first

    def observe(self, point: int, seconds: float | None) -> None:
        """`None` is a failure, which counts as slower than any time."""
        self._seconds[point] = math.inf if seconds is None else seconds
        self._used.add(point)

    def suggest(self, count: int) -> list[int]:
        """Up to `count` untried points."""
        count = min(count, self._size - len(self._used))
        is_early = len(self._seconds) < RANDOM_TRIALS or len(set(self._seconds.values())) < 2
        if count <= 0 or is_early or not self._axes:
            return [self._random_point() for _ in range(count)]
        model = self._updated_model(count)
        centre = self._centre()
        for point in (centre, min(self._seconds, key=self._seconds.__getitem__)):
            self._cover(model, self._neighbours_of(point))
        prior_mean = -self._bonus[self._points]
        prior_mean -= prior_mean[model.taken].mean()
        scores = self._scores([self._points[slot] for slot in model.taken])
        mean = prior_mean + model.mean(scores - prior_mean[model.taken])
        return [self._pick(model, mean, centre) for _ in range(count)]

    def _pick(self, model: Surrogate, mean: Floats, centre: int) -> int:
        bound = mean - EXPLORATION * np.sqrt(np.maximum(model.variance, 0))
        bound[[self._slots[point] for point in self._used if point in self._slots]] = np.inf
        self._local_credit += LOCAL_SHARE
        if self._local_credit >= 1 and (near := self._local_moves(centre)):
            slots = [self._slots[point] for point in near]
            slot = slots[bound[slots].argmin()]
            self._moves_tried[centre] = self._moves_tried.get(centre, 0) + 1
        else:
            slot = int(bound.argmin())
        self._local_credit %= 1
        if bound[slot] == np.inf:
            return self._random_point()
        model.take(slot)
        self._used.add(self._points[slot])
        return self._points[slot]

    def _local_moves(self, centre: int) -> list[int]:
        """The untried neighbours along the axis that has waited longest for a move."""
        near = np.array([p for p in self._neighbours_of(centre) if p not in self._used], np.intp)
        for place, axis in enumerate(self._axis_queue):
            if (moves := near[axis.levels[near] != axis.levels[centre]]).size:
                self._axis_queue.append(self._axis_queue.pop(place))
                return list(moves.tolist())
        return []

    def _centre(self) -> int:
        """The best point whose neighbourhood is not yet used up."""
        ranked = sorted(self._seconds, key=self._seconds.__getitem__)
        left: set[int] = set()
        for point in ranked:
            if point in left:
                continue
            near = self._neighbours_of(point)
            patience = PATIENCE * (2 if point == ranked[0] else 1)
            if self._moves_tried.get(point, 0) < patience and not self._used.issuperset(near):
                return point
            left.update(near)
        return ranked[0]

    def _neighbours_of(self, point: int) -> list[int]:
        """Those that differ on one axis; on more, where constraints leave too few of them."""
        if point not in self._neighbours:
            differing = np.zeros(self._size, np.uint8)
            for axis in self._axes:
                differing += axis.levels != axis.levels[point]
            differing[point] = 255
            near = np.flatnonzero(differing <= differing.min())
            if len(near) < len(self._axes):
                near = np.flatnonzero(differing <= int(differing.min()) + 1)
            if len(near) > MAX_NEIGHBOURS:
                gaps = np.abs(self._features(near) - self._features([point])).clip(0, 1).sum(0)
                # Jittered, so that on a long axis some far values are among them.
                order = np.argsort(np.argsort(gaps)) * self._generator.random(len(near))
                near = near[np.argsort(order)[:MAX_NEIGHBOURS]]
            self._neighbours[point] = near.tolist()
        return self._neighbours[point]

    def _updated_model(self, room: int) -> Surrogate:
        """Rebuilt as the trials add up, with new weights and a new sample of the space."""
        if self._model is not None and len(self._used) + room <= self._refit_at:
            return self._model
        tried = sorted(self._seconds, key=self._seconds.__getitem__)
        best = min(len(tried) // 3, MAX_MODELLED // 4)
        tried[best:] = self._generator.permutation(tried[best:]).tolist()
        tried = tried[:MAX_MODELLED]
        self._weights = fit_weights(
            self._features(tried), self._scores(tried), self._weights, self._prior
        )
        sample = self._generator.choice(self._size, min(self._size, SAMPLED_POINTS), replace=False)
        near = [point for good in tried[:5] for point in self._neighbours_of(good)]
        self._points = list(dict.fromkeys([*tried, *near, *sample.tolist()]))
        self._slots = {point: slot for slot, point in enumerate(self._points)}
        spare = room + int(len(tried) * (REFIT_GROWTH - 1))
        self._refit_at = len(self._used) + spare
        self._model = Surrogate(self._features(self._points), self._weights, len(tried) + spare)
        for slot in range(len(tried)):
            self._model.take(slot)
        return self._model

    def _cover(self, model: Surrogate, points: list[int]) -> None:
        if new := [point for point in points if point not in self._slots]:
            self._slots |= {point: slot for slot, point in enumerate(new, len(self._points))}
            self._points += new
            model.add_points(self._features(new))

    def _scores(self, points: list[int]) -> Floats:
        """Standardised log ranks: robust to outliers, and furthest apart among the best."""
        seconds = np.array([self._seconds[point] for point in points])
        ordered = np.sort(seconds)
        ranks = (ordered.searchsorted(seconds) + ordered.searchsorted(seconds, "right")) / 2
        scores = np.log(ranks + RANK_OFFSET * len(points))
        return np.asarray((scores - scores.mean()) / (scores.std() or 1), np.float32)

    def _features(self, points: Sequence[int] | NDArray[np.integer]) -> Floats:
        pairs = zip(self._tables, self._axes, strict=True)
        return np.concatenate([table.take(axis.levels[points], axis=1) for table, axis in pairs])

    def _random_point(self) -> int:
        while (point := int(self._generator.integers(self._size))) in self._used:
            pass
        self._used.add(point)
        return point


def _describe(numbers: Sequence[float | None]) -> tuple[Floats, list[float]]:
    """Features of an axis's values, `[features, values]`, and each feature's share of the axis.

    Any two values differ. Numbers also have an order, and hardware cares about their powers of two.
    """
    rows, shares = [np.arange(len(numbers), dtype=float)], [0.5]
    distinct = sorted({number for number in numbers if number is not None})
    if len(distinct) > 2:
        places = {number: rank / (len(distinct) - 1) for rank, number in enumerate(distinct)}
        rows.append(np.array([-1 if number is None else places[number] for number in numbers]))
        shares.append(0.5)
        twos = np.array([_factors_of_two(number) for number in numbers])
        if (np.diff(twos[rows[1].argsort()]) < 0).any():  # else it adds nothing to the order
            rows.append(twos / twos.max())
            shares.append(0.25)
    return np.array(rows, np.float32), [share / sum(shares) for share in shares]


def _bonus(numbers: Sequence[float | None]) -> Floats:
    """How much better each value is expected to be, before any trial.

    Tiles and blocks that are powers of two tend to fit warps, cache lines and the problem. The ends
    of an axis often take another path through the code, such as no tiling at all, which their
    neighbours give no hint of.
    """
    sizes = [number if isinstance(number, int) else 0 for number in numbers]
    is_a_size = max(sizes) >= SMALLEST_SIZE_AXIS
    is_round = np.array([is_a_size and size > 0 and size.bit_count() == 1 for size in sizes])
    ordered = sorted(number for number in numbers if number is not None)
    is_an_end = np.array([len(ordered) > 2 and n in (ordered[0], ordered[-1]) for n in numbers])
    return np.asarray(ROUND_SIZE_BONUS * is_round + END_BONUS * is_an_end, np.float32)


def _factors_of_two(number: float | None) -> int:
    return (number & -number).bit_length() if isinstance(number, int) else 0
