"""When a key's calls leave the hit path: to be sampled, or to try again what could not be done."""

from __future__ import annotations

import os
import random
import time
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

import attrs

from rudatune.devices import Device

K = TypeVar("K")
V = TypeVar("V")

SAMPLING_SHARE = 0.02  # of the elapsed time
FIRST_GAP = 16  # calls
LONGEST_PAUSE = 1 << 14  # calls
NEVER = 1 << 29  # calls; such a countdown is only ever reset by a miss
MAX_KEYS = 1 << 14  # in each table that has an entry per key

_evictions = random.Random(0)


class Countdown:
    """The calls that are left before one takes the miss path. Threads share it with no lock."""

    __slots__ = ("left",)

    def __init__(self, left: int = 0) -> None:
        self.left = left

    def is_put_off(self) -> bool:
        """Asked once `left` is below zero: whether the call may stay on the hit path after all."""
        return False


class Retries(Countdown):
    """The first few tries follow one another. After those, the pauses between them double."""

    __slots__ = ("_at_once", "tries")

    def __init__(self, at_once: int) -> None:
        super().__init__()
        self._at_once, self.tries = at_once, 0

    def is_paused(self) -> bool:
        """Counts this call."""
        self.left -= 1
        return self.left >= 0

    def note_try(self) -> None:
        self.tries += 1
        self.left = min(1 << max(self.tries - self._at_once, 0) >> 1, LONGEST_PAUSE)


class SamplingPause:
    """Follows each sample of one tuner on one device.

    Else all of a model's layers would spend the credit of a long start-up within a few steps.
    """

    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock, self._end = clock, clock()

    @property
    def is_over(self) -> bool:
        return self._clock() >= self._end

    def start(self, sample_seconds: float) -> None:
        self._end = self._clock() + sample_seconds / SAMPLING_SHARE


class Sampling(Countdown):
    """The gap doubles after each sample, and grows a little after one that could not be taken."""

    __slots__ = ("_gap", "is_urgent", "pause")

    def __init__(self, pause: SamplingPause) -> None:
        super().__init__(FIRST_GAP)
        self.pause, self._gap = pause, FIRST_GAP
        self.is_urgent = False  # so it waits for no pause, only for the credit

    def is_put_off(self) -> bool:
        if self.is_urgent or self.pause.is_over:
            return False
        self.left = self._gap // 16
        return True

    def is_due(self) -> bool:
        """Counts this call."""
        self.left -= 1
        return self.left < 0 and not self.is_put_off()

    def start_gap(self, *, after_a_sample: bool) -> None:
        self.left = self._gap = self._gap * (8 if after_a_sample else 5) // 4


@attrs.define(eq=False)
class KeySchedule:
    """What this process remembers about one key's trials."""

    sampling: Sampling
    tuning: Retries = attrs.field(factory=lambda: Retries(3))
    checking: Retries = attrs.field(factory=lambda: Retries(3))
    scanning: Retries = attrs.field(factory=lambda: Retries(32))  # a GPU's constant arrays
    checks: int = 0  # of new signatures
    check_seconds: float = 0.0  # that the latest added to its call
    check_runs: float = 0.0  # the time of its runs, of which one may have been the call's own
    race_pause: float = 0.0  # from the winner's own race, until the next second race may begin
    raced: set[str] = attrs.field(factory=set)  # the rivals of the second race that is under way


class SamplingBudget:
    """A share of the time since the process began, less what its checks and second races took."""

    def __init__(self, clock: Callable[[], float], started: float) -> None:
        self._clock, self._started, self._spent = clock, started, 0.0

    @property
    def credit(self) -> float:
        return SAMPLING_SHARE * (self._clock() - self._started) - self._spent

    def spend(self, seconds: float) -> None:
        self._spent += seconds


def budget_for(device: Device) -> SamplingBudget:
    """The process has one. A `FakeDevice` has its own, on its scripted clock."""
    if type(device) is Device:
        return _budgets[None]
    if device not in _scripted_budgets:
        _scripted_budgets[device] = SamplingBudget(device._backend.now, 0.0)
    return _scripted_budgets[device]


def put_within(table: dict[K, V], key: K, value: V, limit: int) -> V:
    """A full table drops a few entries at random, so that a cycle of keys still mostly hits."""
    if len(table) >= limit and key not in table:
        keys = list(table)
        for dropped in _evictions.sample(keys, len(keys) // 64 + 1):
            table.pop(dropped, None)
    table[key] = value
    return value


def _start_the_clock() -> None:
    _budgets[None] = SamplingBudget(time.perf_counter, time.perf_counter())


_budgets: dict[Any, SamplingBudget] = {}
_scripted_budgets: weakref.WeakKeyDictionary[Device, SamplingBudget] = weakref.WeakKeyDictionary()
_start_the_clock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_start_the_clock)
