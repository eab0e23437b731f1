"""The bookkeeping of the mode `adaptive`: what calls have earned, and what a tuning would cost."""

from __future__ import annotations

import math
from typing import NamedTuple

import attrs

from rudatune.results.request import Request
from rudatune.store.record import Address
from rudatune.tuner.schedule import MAX_KEYS

HORIZON = 4.0  # a key is expected to be called this many times as often as it has been
PRIOR_GAIN = 0.3  # the share of a guess's time that tuning saves, until keys have shown better
SMALL_SHARE = 0.1  # of the credit: a tuning this cheap need not wait for a better one
SURE_GAIN = 0.5  # a guess that should save this share is checked on a key's very first call

# The host's own work, in multiples of the shortest miss so far, which measures the host's speed.
TUNING_COST, CHECK_COST = 100, 12
# With many keys that work costs more: it runs from a cold cache, and each result makes other keys
# guess anew. So it is counted once more for each so many keys, up to a largest factor.
KEYS_PER_FACTOR, LARGEST_FACTOR = 50, 3
BYTES_PER_MISS, ITEMS_PER_MISS = 100_000, 25  # that are copied and compared in that time
COPIES_PER_TUNING, COPIES_PER_CHECK = 12, 2


class CheckEstimate(NamedTuple):
    """What checking a guess would bring, against one call of the candidate that answers now."""

    gain: float  # the share of such a call that it would save
    runs: float  # the time of its runs, in such calls
    copy_seconds: float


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
    # Each one's time over the reference's, in a check. It is infinite for one that refused.
    checked: dict[str, float] = attrs.field(factory=dict)
    copy_seconds: float = 0.0  # to copy and compare its inputs once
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
        return {*self.prepared, *self.times, *self.checked}

    @property
    def expected_seconds(self) -> float:
        """The expected total time of its future calls."""
        return HORIZON * self.calls * self.seconds

    @property
    def expected_saving(self) -> float:
        return self.expected_seconds * self.gain


class TuningBudget:
    """One tuner's credit: a share of the time of its calls, less the time of its trials.

    Only calls that wait for a tuning or a check are timed, so that a hit costs no more than in any
    other mode. Threads share it with no lock, since a lost update only shifts an estimate.
    """

    def __init__(self) -> None:
        self._credit = 0.0
        self._overdraft = 0.0  # of the latest tuning
        self.shortest_miss_seconds, self.latest_review_seconds = math.inf, 0.0
        self.usual_runs = Runs(8, 8)  # so that keys are not planned for long before they can pay
        self.have_raised: set[tuple[str, str]] = set()  # by set and candidate
        self._uses: dict[Address, KeyUse] = {}
        self._best_waiting: KeyUse | None = None
        self._own_work = 0.0  # the least that a check has taken, beyond its runs and copies

    @property
    def credit(self) -> float:
        return self._credit

    def add(self, seconds: float) -> None:
        self._credit += seconds

    def pay_for_a_miss(self, seconds: float, *, is_new: bool) -> None:
        """A stream of new keys must not build up a debt that keeps the others from being tuned."""
        had_credit = self._credit > 0
        self.add(-min(seconds, max(self._credit, 0)) if is_new else -seconds)
        if had_credit or self._credit >= 0:
            self._overdraft = max(-self._credit, 0)
        self.shortest_miss_seconds = min(self.shortest_miss_seconds, seconds)
        self.latest_review_seconds = min(seconds, CHECK_COST * self.shortest_miss_seconds)

    def note_own_work(self, seconds: float) -> None:
        """It is far above the estimate where the reference reaches much that must be watched."""
        self._own_work = min(self._own_work or math.inf, max(seconds, 1e-9))

    def use_of(self, address: Address) -> KeyUse:
        if (use := self._uses.get(address)) is not None:
            return use
        if len(self._uses) >= MAX_KEYS:
            uses = sorted(self._uses.copy().items(), key=lambda e: e[1].calls * e[1].seconds)
            self._uses = dict(uses[MAX_KEYS // 16 + 1 :])
        return self._uses.setdefault(address, KeyUse())

    def peek(self, address: Address) -> KeyUse:
        return self._uses.get(address) or KeyUse()

    def has_calls(self, address: Address) -> bool:
        return address in self._uses and self._uses[address].calls > 0

    def copy_seconds(self, request: Request) -> float:
        """An estimate, since even one copy of a long list may cost more than the key has earned."""
        shared = {id(request.inputs[position]) for position in request.spec.read_only}
        misses = 0.0
        for each in request.arrays:
            if isinstance(each, list | tuple | dict):
                misses += len(each) / ITEMS_PER_MISS * (id(each) not in shared)
            else:  # a result is about as large as the inputs, and is compared
                misses += getattr(each, "nbytes", 0) / BYTES_PER_MISS
        return misses * self.shortest_miss_seconds if misses else 0.0

    def close(self, address: Address) -> None:
        """The key has a finished result."""
        if self._uses.pop(address, None) is self._best_waiting:
            self._best_waiting = None

    def is_worth_checking(self, use: KeyUse, check: CheckEstimate) -> bool:
        if not use.calls:
            return check.gain >= SURE_GAIN
        return use.expected_seconds * check.gain > self._check_cost(use, check)

    def should_check(self, use: KeyUse, check: CheckEstimate) -> bool:
        """Like a tuning it may overdraw by one run. It is paid before such an overdraft is."""
        cost = self._check_cost(use, check)
        is_paid = (
            cost - check.runs * use.seconds < self._credit or cost < self._credit + self._overdraft
        )
        return is_paid and self.is_worth_checking(use, check)

    def should_tune(self, use: KeyUse, already_spent: float = 0.0) -> bool:
        """Whether the key's calls have earned a tuning, and the credit is there to begin it.

        Credit is held back for the waiting key that would save the most for its cost.
        """
        if self._payback(use) <= 1:
            return False
        best, credit = self._best_waiting, self._credit - already_spent
        if best is None or self._payback(best) <= self._payback(use):
            self._best_waiting = use
        else:
            credit = max(credit - self._least_cost(best), SMALL_SHARE * credit)
        return self._least_cost(use) <= credit

    @property
    def _own_work_factor(self) -> float:
        return min(1 + len(self._uses) / KEYS_PER_FACTOR, LARGEST_FACTOR)

    def _least_cost(self, use: KeyUse) -> float:
        return self._cost(use, (use.runs or self.usual_runs).least)

    def _cost(self, use: KeyUse, runs: float) -> float:
        own_work = self._own_work_factor * TUNING_COST * self.shortest_miss_seconds
        own_work += COPIES_PER_TUNING * use.copy_seconds
        return runs * use.seconds + use.compile_seconds + own_work

    def _check_cost(self, use: KeyUse, check: CheckEstimate) -> float:
        own_work = self._own_work_factor * max(
            CHECK_COST * self.shortest_miss_seconds, self._own_work
        )
        return check.runs * use.seconds + own_work + COPIES_PER_CHECK * check.copy_seconds

    def _payback(self, use: KeyUse) -> float:
        """The expected saving over the cost of tuning; 0 if the key may not be tuned yet."""
        if use.calls < use.least_calls or not use.seconds:
            return 0.0
        return use.expected_saving / self._cost(use, (use.runs or self.usual_runs).whole)
