"""Timing several ways to do one job, in alternation, so that a drifting clock is fair to all."""

from __future__ import annotations

import contextlib
import statistics
from collections.abc import Callable, Mapping
from typing import Any

from rudatune.devices.device import Stopwatch

TURN_SECONDS = 0.01
MAX_CALLS_PER_TURN = 200
LONGEST_WARM_UP = 0.25

Calls = Mapping[str, Callable[[], Any]]


def time_in_turns(
    calls: Calls,
    open_stopwatch: Callable[[], contextlib.AbstractContextManager[Stopwatch]],
    rounds: int,
) -> dict[str, float]:
    """Seconds per call: the median, over the rounds, of each turn's median.

    Every call has run once already. A turn starts when the threads of the one before are asleep,
    and a short call is repeated, so that each library is met in its steady state.
    """
    with open_stopwatch() as watch:
        first = {name: watch.time(call) for name, call in calls.items()}
    samples: dict[str, list[float]] = {name: [] for name in calls}
    names = list(calls)
    for _ in range(rounds):
        with open_stopwatch() as watch:  # anew, since a stopwatch waits only so long in all
            for name in names:
                repeats = min(MAX_CALLS_PER_TURN, int(TURN_SECONDS / max(first[name], 1e-9)))
                watch.wait_for_idle_threads()
                # The side before may have made the allocator give its pages back.
                if first[name] < LONGEST_WARM_UP:
                    watch.time(calls[name])
                times = [watch.time(calls[name]) for _ in range(max(repeats, 1))]
                samples[name].append(statistics.median(times))
        names.append(names.pop(0))  # nobody always goes first
    return {name: statistics.median(times) for name, times in samples.items()}
