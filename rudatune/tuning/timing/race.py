"""Which candidate is fastest: the policy alone, fed with times and asked who runs next.

Every round runs those still in the race once, always in the same order. All sums are on the
logarithms of the times, so a margin is a ratio.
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

Logs = NDArray[np.float64]  # [candidates, rounds]

HOPELESS_RATIO = 4.0  # one sample is enough beyond this; a clock may run three times slow
AGREEING_RATIO = 1.3
COSTLY_SECONDS = 0.05  # no hiccup lasts this long, and a second sample would cost too much
LEAST_NOISE = 0.001
SHORTEST_SECONDS = 1e-12
HICCUP_RATIO = 6.0  # a jolt this far above the median is no ordinary noise
FEW_JOLTS = 6  # with this many, the noise may well be twice what it seems


@attrs.frozen(kw_only=True)
class Policy:
    confidence: float  # standard errors by which a candidate must trail to be dropped
    tie_confidence: float  # and by which it must lead to displace an earlier one
    least_gain: float  # smaller gains are not worth a sample
    min_rounds: int  # before anyone close is dropped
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
    seniority: Any  # sorts in the order of registration
    samples: list[float]
    first_run: float  # may hold a compile, so it can only ever speak for a candidate


class Race:
    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self._entrants: dict[str, _Entrant] = {}
        self._steps: list[float] = []  # from each sample to the same candidate's next
        self._jolts: list[float] = []  # between neighbours' steps, in which a drift cancels
        self._rounds = 1
        self._leader: str | None = None
        self.live: list[str] = []

    def enter(self, name: str, seniority: Any, sample: float, first_run: float) -> None:
        self._entrants[name] = _Entrant(seniority, [sample], first_run)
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
        """The shorter of its first two runs, which one hiccup does not spoil."""
        entrant = self._entrants[name]
        return min(entrant.samples[0], entrant.first_run)

    def close_entries(self, searched: Collection[str] = ()) -> None:
        """Drop the hopeless on their first sample, and all but the best of the `searched`."""
        if not self.live:
            return
        found = [name for name in self.live if name in searched]
        found.sort(key=lambda name: (self.best_seen(name), self._seniority(name)))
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
        self._jolts += [abs(a - b) for a, b in itertools.pairwise(steps)]
        self._rounds += 1
        if len(self.live) > 1:
            self._drop_losers()

    def seconds(self, name: str) -> float:
        return statistics.median_low(self._entrants[name].samples)

    def ranking(self) -> list[str]:
        """The winner, then the others by their times."""
        ranked = sorted(self._entrants, key=lambda n: (self.seconds(n), self._seniority(n)))
        if self._rounds == 1 or len(self.live) < 2:
            winner = next((name for name in ranked if name in self.live), None)
        else:
            view = self._standings()
            margin = max(self._policy.tie_confidence * view.error, self._policy.least_gain)
            tied = [name for name, gap in zip(self.live, view.gaps, strict=True) if gap <= margin]
            winner = min(tied, key=self._seniority)
        return sorted(ranked, key=lambda name: name != winner)

    def _seniority(self, name: str) -> Any:
        return self._entrants[name].seniority

    def _standings(self) -> _Standings:
        logs = np.array([[_log(t) for t in self._entrants[name].samples] for name in self.live])
        return _Standings(logs, np.array(self._steps), np.array(self._jolts))

    def _drop_losers(self) -> None:
        policy, view = self._policy, self._standings()
        self._leader = self.live[view.leader]
        senior = np.array([self._seniority(n) < self._seniority(self._leader) for n in self.live])
        # A junior stays while it may yet win clearly. A senior stays until it has clearly lost,
        # and since it is judged again each round, that takes more than the final verdict does.
        margins = np.where(
            senior,
            max((policy.tie_confidence + 1) * view.safe_error, policy.least_gain),
            policy.confidence * view.error - policy.least_gain,
        )
        gaps = view.gaps
        if self._rounds < policy.min_rounds:
            # Too few samples to trust the noise or to spot an outlier: it must lose every round.
            gaps = view.smallest_gaps
            margins = np.maximum(margins, 0.04 if self._rounds == 2 else 0.02)
        stays = gaps < margins
        if self._rounds >= policy.min_rounds:
            width = max(3, policy.field_width // self._rounds)
            ranks = view.gaps.argsort(kind="stable").argsort()
            kept = [name for name, is_kept in zip(self.live, stays, strict=True) if is_kept]
            eldest = min(kept, key=self._seniority, default=None)  # wins a tie, so keeps its place
            stays &= (ranks < width) | np.array([name == eldest for name in self.live])
        stays |= view.beat_the_leader_lately()
        stays[view.leader] = True
        self.live = [name for name, kept in zip(self.live, stays, strict=True) if kept]


class _Standings:
    """How far each live candidate trails the leader, with the clock's moods taken out."""

    def __init__(self, logs: Logs, steps: NDArray[np.float64], jolts: NDArray[np.float64]) -> None:
        count, rounds = logs.shape
        drift = float(np.median(steps))  # per round
        # A jolt holds four samples, so its mean size is 1.596 standard deviations of one.
        noise = float(jolts[jolts <= HICCUP_RATIO * np.median(jolts)].mean()) / 1.596
        doubt = 1 + FEW_JOLTS / len(jolts)
        self.noise = max(noise, LEAST_NOISE) * doubt
        self.error = self.noise * math.sqrt(2 / rounds)
        self.safe_error = self.error * doubt  # a tie must not be broken by a few lucky samples
        self._logs = logs

        level = logs - drift * np.arange(count)[:, None] / count  # later in a round is later
        level = level - np.median(level - np.median(level, axis=1, keepdims=True), axis=0)
        middle = np.median(level, axis=1, keepdims=True)
        usual = np.abs(level - middle) <= 3.5 * self.noise
        scores = middle[:, 0] + ((level - middle) * usual).sum(1) / np.maximum(usual.sum(1), 1)
        self.leader = int(scores.argmin())
        self.gaps = scores - scores[self.leader]
        self.smallest_gaps = (level - level[self.leader]).min(axis=1)

    def beat_the_leader_lately(self) -> NDArray[np.bool_]:
        """Who clearly beat the leader's sample that fell between its own last two.

        A slow stretch that covers both of those covers the leader's too, so the fastest
        candidate always passes this test, wherever the stretch begins and ends.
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
