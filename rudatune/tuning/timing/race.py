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
COMPILE_SECONDS = (0.01, 5.0)  # the range in which a slow run is suspected of holding a compile
LEAST_NOISE = 0.001
SHORTEST_SECONDS = 1e-12
OUTLIER_RATIO = 6.0  # a residual this many times the median is an outlier, not noise
PAUSE = 0.35  # a log time this far above the candidate's usual ones is a pause, never noise
PAUSE_SECONDS = (0.001, 0.02)  # the usual range of a scheduler's time slice
ALL_PAUSED_CHANCE = 0.003  # below this, a candidate's slow runs are not put down to pauses
FEW_RESIDUALS = 6  # with only this many, the noise may be twice its estimate


@attrs.frozen(kw_only=True)
class Policy:
    """How much evidence a race collects before it decides."""

    confidence: float  # standard errors by which a candidate must trail to be dropped
    tie_confidence: float  # and by which it must lead to displace an earlier one
    least_gain: float  # smaller gains are not worth a sample
    widest_tie: float  # a larger gap is never a tie, however noisy the samples
    min_rounds: int  # before a close candidate is dropped
    max_rounds: int
    refine_seconds: float  # once a third of the rounds are run, the race ends after this long
    field_width: int  # round n keeps at most field_width / n candidates, and at least three
    overtime: int = 3  # an undecided race may run this many times as many rounds


PRESETS = {
    "fast": Policy(
        confidence=1.2,
        tie_confidence=2.2,
        least_gain=0.02,
        widest_tie=0.05,
        min_rounds=2,
        max_rounds=9,
        refine_seconds=0.25,
        field_width=12,
    ),
    "default": Policy(
        confidence=1.8,
        tie_confidence=2.8,
        least_gain=0.004,
        widest_tie=0.02,
        min_rounds=4,
        max_rounds=30,
        refine_seconds=2.0,
        field_width=32,
    ),
    "thorough": Policy(
        confidence=3.0,
        tie_confidence=2.8,
        least_gain=0.002,
        widest_tie=0.01,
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

    @property
    def fastest(self) -> float:
        return _log(min(self.first_run, *self.samples))


class Race:
    """Successive elimination: each round times every `live` candidate once, in the same order.

    A candidate is dropped once it trails the leader by more than the noise explains, so slow ones
    cost a sample or two. Among those that cannot be told apart the first registered wins, which
    makes the decision repeatable. That costs up to the width of a tie, so the width has a limit,
    and a race whose noise is wider than the limit runs extra rounds before it decides.
    """

    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self._entrants: dict[str, _Entrant] = {}
        self._steps: list[float] = []  # from each sample to the same candidate's next
        self._residuals: list[float] = []  # differences of adjacent steps, which cancel drift
        self._rounds = self._last_round = 1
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

    def may_be_warming_up(self, reference: str | None) -> list[str]:
        """Those whose one sample is far too slow, and as long as a compile.

        A reference is often slow on purpose, so it counts only if its two runs disagree.
        """
        samples = {name: self._entrants[name].samples[0] for name in self.live}
        least = max(HOPELESS_RATIO * min(samples.values(), default=0), COMPILE_SECONDS[0])
        return [
            name
            for name, sample in samples.items()
            if least < sample < COMPILE_SECONDS[1]
            and not (name == reference and _runs_agree(self._entrants[name]))
        ]

    def replace_first_sample(self, name: str, sample: float) -> None:
        entrant = self._entrants[name]
        entrant.first_run, entrant.samples = entrant.samples[0], [sample]

    def close_entries(self, searched: Collection[str] = ()) -> None:
        """Drop candidates whose first sample is far too slow, and all but the best `searched`."""
        if not self.live:
            return
        found = [name for name in self.live if name in searched]
        found.sort(key=lambda name: (self.best_seen(name), self._order(name)))
        dropped = set(found[self._policy.field_width // 2 :])
        limit = HOPELESS_RATIO * min(entrant.samples[0] for entrant in self._entrants.values())
        hopeless = {name for name in self.live if _is_hopeless(self._entrants[name], limit)}
        # Two runs in a row may both be paused. With few candidates, that is all there is to see.
        if len(self.live) - len(hopeless) < 2 and hopeless:
            runner_up = min(hopeless, key=lambda name: (self.best_seen(name), self._order(name)))
            if PAUSE_SECONDS[0] < self.best_seen(runner_up) < PAUSE_SECONDS[1]:
                hopeless.remove(runner_up)
        dropped |= hopeless
        self.live = [name for name in self.live if name not in dropped] or self.live

    def wants_round(self, seconds_spent: float) -> bool:
        """Whether to run another round, after `seconds_spent` on the rounds so far."""
        policy, rounds = self._policy, self._rounds
        if len(self.live) < 2:
            return False
        has_time = rounds < policy.max_rounds / 3 or seconds_spent < policy.refine_seconds
        if has_time and rounds < policy.max_rounds:
            self._last_round = policy.overtime * (rounds + 1)
            return True
        if rounds >= self._last_round:
            return False
        # Undecided: the noise could explain the leader's gain, but it is too large to give up.
        return self._winner(math.inf) != self._winner(policy.widest_tie)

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
            winner = self._winner(self._policy.widest_tie)
        return sorted(ranked, key=lambda name: name != winner)

    def _order(self, name: str) -> Any:
        return self._entrants[name].order

    def _winner(self, widest_tie: float) -> str:
        """The first registered of those that are tied with the leader."""
        policy, standings = self._policy, self._standings()
        margin = min(max(policy.tie_confidence * standings.error, policy.least_gain), widest_tie)
        return min(itertools.compress(self.live, standings.gaps <= margin), key=self._order)

    def _standings(self) -> _Standings:
        logs = np.array([[_log(t) for t in self._entrants[name].samples] for name in self.live])
        return _Standings(logs, np.array(self._steps), np.array(self._residuals))

    def _may_be_paused(self, standings: _Standings) -> NDArray[np.bool_]:
        """Which live candidates may trail only because the host paused during their few samples."""
        entrants = self._entrants
        rate = statistics.fmean(
            _log(sample) > entrant.fastest + PAUSE
            for entrant in entrants.values()
            for sample in entrant.samples
        )
        is_host_busy = rate ** (self._rounds + 1) > ALL_PAUSED_CHANCE
        fastest = np.array([entrants[name].fastest for name in self.live])
        was_faster = fastest < fastest[standings.leader] - PAUSE / 2
        return np.asarray(was_faster | (is_host_busy & (standings.gaps > PAUSE)))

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
        if self._rounds < 2 * policy.min_rounds:
            stays |= self._may_be_paused(standings)
        stays[standings.leader] = True
        self.live = list(itertools.compress(self.live, stays))


class _Standings:
    """How far each live candidate trails the leader, corrected for clock drift.

    A score is the mean of a candidate's usual samples. Pauses only add time, and on a busy host
    they hit most samples, so what is usual is found from the lower quartile, not from the median.
    """

    def __init__(self, logs: Floats, steps: Floats, residuals: Floats) -> None:
        count, rounds = logs.shape
        drift = _median(steps[np.abs(steps) < PAUSE])  # per round
        # A residual combines four samples, so its mean size is 1.596 standard deviations of one.
        residuals = residuals[residuals < 1.5 * PAUSE]
        residuals = residuals[residuals <= OUTLIER_RATIO * _median(residuals)]
        noise = float(residuals.mean()) / 1.596 if len(residuals) else PAUSE
        inflation = 1 + FEW_RESIDUALS / max(len(residuals), 1)
        self.noise = max(noise, LEAST_NOISE) * inflation
        self._logs = logs

        level = logs - drift * np.arange(count)[:, None] / count  # later in a round is later
        quartile = [(rounds - 1) // 4]
        excess = level - np.sort(level)[:, quartile]
        level -= np.sort(excess, axis=0)[(count - 1) // 2]  # what a whole round has in common
        ordered = np.sort(level)
        unpaused = (ordered <= ordered[:, quartile] + PAUSE).sum(1)
        middle = ordered[np.arange(count), (unpaused - 1) // 2, None]
        usual = np.abs(level - middle) <= min(3.5 * self.noise, PAUSE)
        scores = (level * usual).sum(1) / usual.sum(1)
        self.leader = int(scores.argmin())
        self.gaps = scores - scores[self.leader]
        self.smallest_gaps = (level - level[self.leader]).min(axis=1)
        self.error = self.noise * math.sqrt(2 / usual.sum(1).mean())
        self.safe_error = self.error * inflation  # a tie must not be broken by a few lucky samples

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
    return sample > COSTLY_SECONDS or _runs_agree(entrant)


def _runs_agree(entrant: _Entrant) -> bool:
    sample, first_run = entrant.samples[0], entrant.first_run
    return first_run / AGREEING_RATIO <= sample <= first_run * AGREEING_RATIO


def _log(seconds: float) -> float:
    return math.log(max(seconds, SHORTEST_SECONDS))


def _median(values: Floats) -> float:
    return float(statistics.median(values.tolist() or [0.0]))
