"""The bookkeeping of the mode `adaptive`: what calls have earned, and what a tuning would cost."""

from __future__ import annotations

import math

import attrs

from rudatune.store.record import Address

MAX_KEYS = 4096  # without a finished result, whose calls are counted
HORIZON = 8.0  # a key is expected to be called this many times as often as it has been
LEAST_RUNS = 4.0  # that a tuning takes, as a multiple of one call
FIXED_COST = 50  # of a tuning's locks, copies, checks and record, as a multiple of a review
SMALL_SHARE = 0.1  # of the credit: a tuning this cheap need not wait for a better one


@attrs.define(eq=False)
class KeyUse:
    """The calls of one key that has no finished result, and the estimates for tuning it."""

    calls: int = 0
    seconds: float = 0.0  # of a typical call; 0 until the present guess has been timed
    guess: str = ""  # the candidate that comes first
    answered_by: str = ""  # and the one that ran, if that one refused
    gain: float = 1.0  # the share of `seconds` that a tuning is expected to save
    runs: float = LEAST_RUNS  # the time of its trials, as a multiple of `seconds`
    compile_seconds: float = 0.0  # of the next compile that it needs
    least_calls: int = 2  # before it is tuned, or tuned further; the first call is a warm-up
    prepared: dict[str, float] = attrs.field(factory=dict)  # with the time that each took

    def note_time(self, seconds: float) -> None:
        """A much shorter call replaces the estimate, which then held a compile or a pause."""
        if seconds < self.seconds / 4 or not self.seconds:
            self.seconds = seconds
        else:
            self.seconds += (min(seconds, 4 * self.seconds) - self.seconds) / 8

    @property
    def compiled(self) -> set[str]:
        """The candidates that are ready to run for this key."""
        return {*self.prepared, *[self.answered_by] * bool(self.seconds)}

    @property
    def expected_saving(self) -> float:
        return HORIZON * self.calls * self.seconds * self.gain


class Account:
    """One tuner's credit: a share of the time of its calls, less the time spent tuning.

    Only calls of keys without a finished result are timed, so that a hit costs no more than in any
    other mode. Threads share it with no lock, since a lost update only shifts an estimate.
    """

    def __init__(self) -> None:
        self.credit = 0.0
        self.review_seconds = math.inf  # the shortest so far, as a measure of the host's speed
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

    def cost(self, use: KeyUse) -> float:
        return use.runs * use.seconds + use.compile_seconds + FIXED_COST * self.review_seconds

    def should_tune(self, use: KeyUse) -> bool:
        """Whether the key's calls have earned a tuning, and the credit is there for it.

        Credit is held back for the waiting key that promises the most for each second spent.
        """
        cost, saving = self.cost(use), use.expected_saving
        if saving <= cost or use.calls < use.least_calls:
            return False
        best = self._best_waiting
        if best is None or self._payoff(best) <= saving / max(cost, 1e-12):
            self._best_waiting = use
            return cost <= self.credit
        return cost <= max(self.credit - self.cost(best), SMALL_SHARE * self.credit)

    def _payoff(self, use: KeyUse) -> float:
        is_waiting = use.calls >= use.least_calls
        return use.expected_saving / max(self.cost(use), 1e-12) if is_waiting else -math.inf
