"""The bookkeeping of the mode `adaptive`: what calls have earned, and what a tuning would cost."""

from __future__ import annotations

import math
from typing import NamedTuple

import attrs

from rudatune.store.record import Address

MAX_KEYS = 4096  # without a finished result, whose calls are counted
HORIZON = 4.0  # a key is expected to be called this many times as often as it has been
FIXED_COST = 300  # of a tuning apart from its trials, as a multiple of `review_seconds`
SMALL_SHARE = 0.1  # of the credit: a tuning this cheap need not wait for a better one


class Runs(NamedTuple):
    """The time of a tuning's trials, as a multiple of one call of the guess."""

    whole: float
    least: float  # of the smallest part that is worth starting


@attrs.define(eq=False)
class KeyUse:
    """The calls of one key that has no finished result, and the estimates for tuning it."""

    calls: int = 0
    times: dict[str, float] = attrs.field(factory=dict)  # a typical call of each guess so far
    refused: set[str] = attrs.field(factory=set)
    prepared: dict[str, float] = attrs.field(factory=dict)  # with the time that each took
    first_runs: dict[str, float] = attrs.field(factory=dict)  # of those that a budget cut off
    answering: str = ""
    seconds: float = 0.0  # of a typical call of the one `answering`; 0 until it has been timed
    gain: float = 0.0  # the share of `seconds` that a tuning would save
    runs: Runs | None = None  # until a tuning has been planned for this guess
    compile_seconds: float = 0.0  # of the next compile that it needs
    least_calls: int = 2  # before it is tuned, or tuned further; the first call is a warm-up

    def switch_to(self, name: str) -> None:
        if name != self.answering:
            self.answering, self.seconds = name, self.times.get(name, 0.0)
            self.runs = None

    def note_time(self, seconds: float) -> None:
        """A much shorter call replaces the estimate, which then held a compile or a pause."""
        if seconds < self.seconds / 4 or not self.seconds:
            self.seconds = seconds
        else:
            self.seconds += (min(seconds, 4 * self.seconds) - self.seconds) / 8
        self.times[self.answering] = self.seconds

    @property
    def compiled(self) -> set[str]:
        """The candidates that are ready to run for this key."""
        return {*self.prepared, *self.times}

    @property
    def expected_seconds(self) -> float:
        """The expected total time of its future calls."""
        return HORIZON * self.calls * self.seconds

    @property
    def expected_saving(self) -> float:
        return self.expected_seconds * self.gain


class Account:
    """One tuner's credit: a share of the time of its calls, less the time spent tuning.

    Only calls of keys without a finished result are timed, so that a hit costs no more than in any
    other mode. Threads share it with no lock, since a lost update only shifts an estimate.
    """

    def __init__(self) -> None:
        self.credit = 0.0
        self.review_seconds = math.inf  # the shortest so far, as a measure of the host's speed
        self.usual_runs = Runs(8, 8)  # so that keys are not planned for long before they can pay
        self._uses: dict[Address, KeyUse] = {}
        self._best_waiting: KeyUse | None = None

    def use_of(self, address: Address) -> KeyUse:
        if address not in self._uses and len(self._uses) >= MAX_KEYS:
            uses = sorted(self._uses.copy().items(), key=lambda e: e[1].calls * e[1].seconds)
            self._uses = dict(uses[MAX_KEYS // 2 :])
        return self._uses.setdefault(address, KeyUse())

    def compiled(self, address: Address) -> set[str]:
        return self._uses.get(address, KeyUse()).compiled

    def close(self, address: Address) -> None:
        """The key has a finished result."""
        if self._uses.pop(address, None) is self._best_waiting:
            self._best_waiting = None

    def should_tune(self, use: KeyUse) -> bool:
        """Whether the key's calls have earned a tuning, and the credit is there to begin it.

        Credit is held back for the waiting key that would save the most for its cost.
        """
        if self._payback(use) <= 1:
            return False
        best, credit = self._best_waiting, self.credit
        if best is None or self._payback(best) <= self._payback(use):
            self._best_waiting = use
        else:
            credit = max(credit - self._least_cost(best), SMALL_SHARE * credit)
        return self._least_cost(use) <= credit

    def _least_cost(self, use: KeyUse) -> float:
        return self._cost(use, (use.runs or self.usual_runs).least)

    def _cost(self, use: KeyUse, runs: float) -> float:
        return runs * use.seconds + use.compile_seconds + FIXED_COST * self.review_seconds

    def _payback(self, use: KeyUse) -> float:
        """The expected saving over the cost of tuning; 0 if the key may not be tuned yet."""
        if use.calls < use.least_calls or not use.seconds:
            return 0.0
        return use.expected_saving / self._cost(use, (use.runs or self.usual_runs).whole)
