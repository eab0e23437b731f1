"""Samples for the race, in an order that keeps one candidate's threads out of another's time."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Sequence

from rudatune.devices.device import Stopwatch

SPIN_SECONDS = 0.1
MAX_ROUNDS_AT_ONCE = 10

Sampler = Callable[[str], float | None]  # `None` if the candidate failed or the budget is spent


class Rounds:
    """Some libraries leave threads spinning after a call, which would slow the next candidate.

    Waiting for them in every round would take longer than the race. So while only some of the
    candidates do it, several rounds are sampled at once: first of those that do not, then
    of the others.
    """

    def __init__(self, stopwatch: Stopwatch) -> None:
        self._stopwatch = stopwatch
        self._spinners: set[str] = set()
        self._ahead: dict[str, deque[float]] = {}
        self._latest: dict[str, float] = {}

    def first(self, name: str, sample: Sampler) -> float | None:
        """A candidate's first sample, which also shows whether it leaves threads spinning."""
        self._stopwatch.wait_for_idle_threads()
        seconds = sample(name)
        if seconds is not None:
            self._ahead[name], self._latest[name] = deque(), seconds
            if self._stopwatch.has_busy_threads():
                self._spinners.add(name)
        return seconds

    def next(self, live: Sequence[str], sample: Sampler) -> dict[str, float] | None:
        """A sample of each, or `None` if the round was cut short."""
        missing = [name for name in live if not self._ahead[name]]
        others = [name for name in missing if name not in self._spinners]
        spinning = [name for name in missing if name in self._spinners]
        count = 1
        if others and spinning:
            affordable = SPIN_SECONDS / max(sum(self._latest[name] for name in missing), 1e-9)
            count = max(3, min(MAX_ROUNDS_AT_ONCE, int(affordable)))
        if others and self._spinners:
            self._stopwatch.wait_for_idle_threads()
        for name in [*others * count, *spinning * count]:
            if (seconds := sample(name)) is None:
                return None
            self._ahead[name].append(seconds)
            self._latest[name] = seconds
        return {name: self._ahead[name].popleft() for name in live}
