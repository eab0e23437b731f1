"""Timing calls on a GPU with events, with the host's time kept out.

An idle stream reaches the start event at once, and would then count the time that Python takes to
launch. So a delay keeps the stream busy while the host enqueues the start event, the call and the
end event. The delay has a fixed length: a kernel that waited for a signal from the host would
deadlock with a candidate that synchronises.
"""

from __future__ import annotations

import abc
import math
import threading
import time
from collections.abc import Callable
from typing import Any

from rudatune.devices.device import Stopwatch

SHORTEST_DELAY_SECONDS = 300e-6
LONGEST_DELAY_SECONDS = 5e-3

# A GPU that has been idle, as during a compile, has lowered its clock.
IDLE_SECONDS = 0.25
WARM_UP_SECONDS = 0.025

TICK_SECONDS = 0.5e-6  # the resolution of an event
SAMPLE_SECONDS = 30 * TICK_SECONDS
MAX_CALLS_PER_SAMPLE = 4


class GpuStopwatch(Stopwatch):
    """The order of a sample. A subclass enqueues each step, through the driver or a library."""

    def __init__(self) -> None:
        self._delay_seconds = SHORTEST_DELAY_SECONDS
        self._delay_was_short = False
        self._last_timed = -math.inf

    def now(self) -> float:
        return time.perf_counter()

    def run(self, call: Callable[[], Any]) -> tuple[Any, float]:
        self._wait()
        started = self.now()
        result = call()
        self._wait()
        return result, self.now() - started

    def time(self, call: Callable[[], Any]) -> float:
        if self.now() - self._last_timed > IDLE_SECONDS:
            self._delay(WARM_UP_SECONDS)
        self._flush_cache()
        self._delay(self._delay_seconds)
        delay_enqueued = self.now()
        self._record_start()
        call()
        self._record_end()
        self._lengthen_delay(self.now() - delay_enqueued)
        seconds = self._elapsed()
        self._last_timed = self.now()
        return max(seconds, TICK_SECONDS)

    def calls_per_sample(self, seconds: float) -> int:
        """At least two if the delay was too short, since that time may include the launch."""
        wanted = min(MAX_CALLS_PER_SAMPLE, int(SAMPLE_SECONDS / max(seconds, TICK_SECONDS)))
        return max(wanted, 2 if self._delay_was_short else 1)

    def _lengthen_delay(self, host_seconds: float) -> None:
        self._delay_was_short = self._delay_seconds < min(host_seconds, LONGEST_DELAY_SECONDS)
        self._delay_seconds = min(max(self._delay_seconds, 2 * host_seconds), LONGEST_DELAY_SECONDS)

    @abc.abstractmethod
    def _wait(self) -> None: ...

    @abc.abstractmethod
    def _delay(self, seconds: float) -> None: ...

    @abc.abstractmethod
    def _flush_cache(self) -> None: ...

    @abc.abstractmethod
    def _record_start(self) -> None: ...

    @abc.abstractmethod
    def _record_end(self) -> None: ...

    @abc.abstractmethod
    def _elapsed(self) -> float: ...


def may_wait_for_every_stream() -> bool:
    """Such a wait breaks any graph capture, and no call tells whether another thread has one."""
    working = [thread for thread in threading.enumerate() if not thread.daemon]
    return working == [threading.current_thread()]
