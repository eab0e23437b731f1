"""Which candidate is fastest: the policy alone, which is given times and runs nothing.

All arithmetic is on the logarithms of the times, so a margin is a ratio.
"""

from __future__ import annotations

import itertools
import math
import statistics
from collections.abc import Collection, Mapping
from typing import Any

import attrs
import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]

HOPELESS_RATIO = 4.0  # one sample is enough beyond this; a clock may run three times slow
AGREEING_RATIO = 1.3
COSTLY_SECONDS = 0.05  # a pause of the host is shorter, and a second sample would cost too much
LEAST_NOISE = 0.001
SHORTEST_SECONDS = 1e-12
OUTLIER_RATIO = 6.0  # a residual this many times the median is an outlier, not noise
FEW_RESIDUALS = 6  # with only this many, the noise may be twice its estimate


@attrs.frozen(kw_only=True)
class Policy:
    """How much evidence a race collects before it decides."""

    confidence: float  # standard errors by which a candidate must trail to be dropped
    tie_confidence: float  # and by which it must lead to displace an earlier one
    least_gain: float  # smaller gains are not worth a sample
    min_rounds: int  # before a close candidate is dropped
    max_rounds: int
    refine_seconds: float  # once a third of the rounds are run, the race ends after this long
    field_width: int  # round n keeps at most field_width / n candidates, and at least three


PRESETS = {
    "fast": Policy(
        confidence=1.2,
        tie_confidence=2.2,
        least_gain=0.02,
        min_rounds=2,
        max_rounds=9,
        refine_seconds=0.25,
        field_width=12,
    ),
    "default": Policy(
        confidence=1.8,
        tie_confidence=2.8,
        least_gain=0.004,
        min_rounds=4,
        max_rounds=30,
        refine_seconds=2.0,
        field_width=32,
    ),
    "thorough": Policy(
        confidence=3.0,
        tie_confidence=2.8,
        least_gain=0.002,
        min_rounds=8,
        max_rounds=120,
        refine_seconds=15.0,
        field_width=160,
    ),
}


@attrs.define
class _Entrant:
    order: Any  # sorts in the order of registration
    samples: list[float]
    first_run: float  # may include a compile, so it is only an upper bound


class Race:
    """Successive elimination: each round times every `live` candidate once, in the same order.

    A candidate is dropped once it trails the leader by more than the noise explains, so slow ones
    cost a sample or two. Among those that cannot be told apart the first registered wins, which
    makes the decision repeatable.
    """

    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self._entrants: dict[str, _Entrant] = {}
        self._steps: list[float] = []  # from each sample to the same candidate's next
        self._residuals: list[float] = []  # differences of adjacent steps, which cancel drift
        self._rounds = 1
        self._leader: str | None = None
        self.live: list[str] = []

    def enter(self, name: str, order: Any, sample: float, first_run: float) -> None:
        self._entrants[name] = _Entrant(order, [sample], first_run)
        self.live.append(name)

    def withdraw(self, name: str) -> None:
        """Take out a candidate that failed. Those that it had beaten start again."""
        del self._entrants[name]
        if name in self.live:
            self.live.remove(name)
        if name == self._leader or not self.live:
            self.live, self._rounds, self._leader = list(self._entrants), 1, None
            for other, entrant in self._entrants.items():
                entrant.samples = [self.seconds(other)]

    def best_seen(self, name: str) -> float:
        """The shorter of its first two runs, which one outlier does not spoil."""
        entrant = self._entrants[name]
        return min(entrant.samples[0], entrant.first_run)

    def close_entries(self, searched: Collection[str] = ()) -> None:
        """Drop candidates whose first sample is far too slow, and all but the best `searched`."""
        if not self.live:
            return
        found = [name for name in self.live if name in searched]
        found.sort(key=lambda name: (self.best_seen(name), self._order(name)))
        dropped = set(found[self._policy.field_width // 2 :])
        limit = HOPELESS_RATIO * min(entrant.samples[0] for entrant in self._entrants.values())
        dropped |= {name for name in self.live if _is_hopeless(self._entrants[name], limit)}
        self.live = [name for name in self.live if name not in dropped] or self.live

    def wants_round(self, seconds_spent: float) -> bool:
        policy = self._policy
        if len(self.live) < 2 or self._rounds >= policy.max_rounds:
            return False
        return self._rounds < policy.max_rounds / 3 or seconds_spent < policy.refine_seconds

    def add_round(self, times: Mapping[str, float]) -> None:
        """One more sample of each live candidate."""
        steps = []
        for name in self.live:
            samples = self._entrants[name].samples
            steps.append(_log(times[name]) - _log(samples[-1]))
            samples.append(times[name])
        self._steps += steps
        self._residuals += [abs(a - b) for a, b in itertools.pairwise(steps)]
        self._rounds += 1
        if len(self.live) > 1:
            self._drop_losers()

    def seconds(self, name: str) -> float:
        return statistics.median_low(self._entrants[name].samples)

    def ranking(self) -> list[str]:
        """The winner, then the others by their times."""
        ranked = sorted(self._entrants, key=lambda n: (self.seconds(n), self._order(n)))
        if self._rounds == 1 or len(self.live) < 2:
            winner = next((name for name in ranked if name in self.live), None)
        else:
            standings = self._standings()
            margin = max(self._policy.tie_confidence * standings.error, self._policy.least_gain)
            winner = min(itertools.compress(self.live, standings.gaps <= margin), key=self._order)
        return sorted(ranked, key=lambda name: name != winner)

    def _order(self, name: str) -> Any:
        return self._entrants[name].order

    def _standings(self) -> _Standings:
        logs = np.array([[_log(t) for t in self._entrants[name].samples] for name in self.live])
        return _Standings(logs, np.array(self._steps), np.array(self._residuals))

    def _drop_losers(self) -> None:
        policy, standings = self._policy, self._standings()
        self._leader = self.live[standings.leader]
        is_earlier = np.array([self._order(n) < self._order(self._leader) for n in self.live])
        # A later-registered candidate stays while it could still beat the leader by more than the
        # noise. An earlier one is tested every round, so its margin is wider than the final one.
        margins = np.where(
            is_earlier,
            max((policy.tie_confidence + 1) * standings.safe_error, policy.least_gain),
            policy.confidence * standings.error - policy.least_gain,
        )
        gaps = standings.gaps
        if self._rounds < policy.min_rounds:
            # Too few samples to trust the noise or to spot an outlier: it must lose every round.
            gaps = standings.smallest_gaps
            margins = np.maximum(margins, 0.04 if self._rounds == 2 else 0.02)
        stays = gaps < margins
        if self._rounds >= policy.min_rounds:
            width = max(3, policy.field_width // self._rounds)
            ranks = standings.gaps.argsort(kind="stable").argsort()
            kept = itertools.compress(self.live, stays)
            earliest = min(kept, key=self._order, default=None)  # it wins a tie, so it stays
            stays &= (ranks < width) | np.array([name == earliest for name in self.live])
        stays |= standings.recently_beat_leader()
        stays[standings.leader] = True
        self.live = list(itertools.compress(self.live, stays))


class _Standings:
    """How far each live candidate trails the leader, corrected for clock drift."""

    def __init__(self, logs: Floats, steps: Floats, residuals: Floats) -> None:
        count, rounds = logs.shape
        drift = float(np.median(steps))  # per round
        # A residual combines four samples, so its mean size is 1.596 standard deviations of one.
        noise = float(residuals[residuals <= OUTLIER_RATIO * np.median(residuals)].mean()) / 1.596
        inflation = 1 + FEW_RESIDUALS / len(residuals)
        self.noise = max(noise, LEAST_NOISE) * inflation
        self.error = self.noise * math.sqrt(2 / rounds)
        self.safe_error = self.error * inflation  # a tie must not be broken by a few lucky samples
        self._logs = logs

        level = logs - drift * np.arange(count)[:, None] / count  # later in a round is later
        level = level - np.median(level - np.median(level, axis=1, keepdims=True), axis=0)
        middle = np.median(level, axis=1, keepdims=True)
        usual = np.abs(level - middle) <= 3.5 * self.noise
        scores = middle[:, 0] + ((level - middle) * usual).sum(1) / np.maximum(usual.sum(1), 1)
        self.leader = int(scores.argmin())
        self.gaps = scores - scores[self.leader]
        self.smallest_gaps = (level - level[self.leader]).min(axis=1)

    def recently_beat_leader(self) -> NDArray[np.bool_]:
        """Which candidates clearly beat the leader's sample taken between their own last two.

        A slow period that covers both of those covers the leader's too, so the fastest
        candidate always passes this test, wherever the period begins and ends.
        """
        logs, leader = self._logs, self.leader
        runs_earlier = np.arange(len(logs)) < leader
        between = np.where(runs_earlier, logs[leader, -2], logs[leader, -1])
        return np.asarray(logs[:, -2:].min(axis=1) < between - min(4 * self.noise, 0.04))


def _is_hopeless(entrant: _Entrant, limit: float) -> bool:
    sample, first_run = entrant.samples[0], entrant.first_run
    if min(sample, first_run) <= limit:
        return False
    return (
        sample > COSTLY_SECONDS
        or first_run / AGREEING_RATIO <= sample <= first_run * AGREEING_RATIO
    )


def _log(seconds: float) -> float:
    return math.log(max(seconds, SHORTEST_SECONDS))
