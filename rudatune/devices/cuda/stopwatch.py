"""Timing calls on a GPU with events, with the host's time kept out.

An idle stream reaches the start event at once, and would then count the time that Python takes to
launch. So a delay kernel keeps the stream busy while the host enqueues the start event, the call
and the end event. The delay has a fixed length: a kernel that waited for a signal from the host
would deadlock with a candidate that synchronises.
"""

import math
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any

from cuda.bindings import driver

from rudatune.devices.cuda.delay import delay, load_delay
from rudatune.devices.cuda_driver import checked, describe_status, primary_context
from rudatune.devices.device import Stopwatch

SHORTEST_DELAY_SECONDS = 300e-6
LONGEST_DELAY_SECONDS = 5e-3

# A GPU that has been idle, as during a compile, has lowered its clock.
IDLE_SECONDS = 0.25
WARM_UP_SECONDS = 0.025

TICK_SECONDS = 0.5e-6  # the resolution of an event
SAMPLE_SECONDS = 30 * TICK_SECONDS
MAX_CALLS_PER_SAMPLE = 4


class CudaStopwatch(Stopwatch):
    """Times calls on one stream. They run in the thread's own context, as the caller's do."""

    def __init__(self, index: int, stream: int, flush_bytes: int, cleanup: ExitStack) -> None:
        self._index, self._stream, self._flush_bytes = index, stream, flush_bytes
        self._context = primary_context(index)
        self._delay_seconds = SHORTEST_DELAY_SECONDS
        self._delay_was_short = False
        self._last_timed = -math.inf

        # Our allocations and waits would otherwise break a capture on some other stream.
        relaxed = driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        earlier_mode = checked(driver.cuThreadExchangeStreamCaptureMode(relaxed))
        cleanup.callback(driver.cuThreadExchangeStreamCaptureMode, earlier_mode)
        self._wait()  # a fault in the caller's earlier work must not be blamed on a candidate
        load_delay(index)
        with self._context:
            self._start, self._end = (self._new_event(cleanup) for _ in range(2))
            if flush_bytes:
                self._flush = checked(driver.cuMemAlloc(flush_bytes))
                cleanup.callback(self._release, driver.cuMemFree, self._flush)

    def now(self) -> float:
        return time.perf_counter()

    def run(self, call: Callable[[], Any]) -> tuple[Any, float]:
        self._wait()
        started = time.perf_counter()
        result = call()
        self._wait()
        return result, time.perf_counter() - started

    def time(self, call: Callable[[], Any]) -> float:
        with self._context:
            if time.perf_counter() - self._last_timed > IDLE_SECONDS:
                delay(self._index, self._stream, WARM_UP_SECONDS)
            if self._flush_bytes:
                checked(driver.cuMemsetD8Async(self._flush, 0, self._flush_bytes, self._stream))
            delay(self._index, self._stream, self._delay_seconds)
            delay_enqueued = time.perf_counter()
            checked(driver.cuEventRecord(self._start, self._stream))
        call()
        with self._context:
            checked(driver.cuEventRecord(self._end, self._stream))
            self._lengthen_delay(time.perf_counter() - delay_enqueued)
            checked(driver.cuEventSynchronize(self._end))
            milliseconds = checked(driver.cuEventElapsedTime(self._start, self._end))
        self._last_timed = time.perf_counter()
        return max(float(milliseconds) * 1e-3, TICK_SECONDS)

    def calls_per_sample(self, seconds: float) -> int:
        """At least two if the delay was too short, since that time may include the launch."""
        wanted = min(MAX_CALLS_PER_SAMPLE, int(SAMPLE_SECONDS / max(seconds, TICK_SECONDS)))
        return max(wanted, 2 if self._delay_was_short else 1)

    def why_lost(self) -> str | None:
        """The error of a lost context, if so. Only such an error is returned twice in a row."""
        try:
            with self._context:
                statuses = [driver.cuStreamSynchronize(self._stream)[0] for _ in range(2)]
        except RuntimeError as error:
            return str(error)
        is_lost = all(statuses) and "CAPTURE" not in statuses[1].name
        return describe_status(statuses[0]) if is_lost else None

    def _lengthen_delay(self, host_seconds: float) -> None:
        self._delay_was_short = self._delay_seconds < min(host_seconds, LONGEST_DELAY_SECONDS)
        self._delay_seconds = min(max(self._delay_seconds, 2 * host_seconds), LONGEST_DELAY_SECONDS)

    def _wait(self) -> None:
        with self._context:
            checked(driver.cuStreamSynchronize(self._stream))

    def _new_event(self, cleanup: ExitStack) -> Any:
        event = checked(driver.cuEventCreate(0))
        cleanup.callback(self._release, driver.cuEventDestroy, event)
        return event

    def _release(self, release: Callable[[Any], object], handle: Any) -> None:
        """Unchecked: on a lost device this fails too, and must not hide the cause."""
        with suppress(RuntimeError), self._context:
            release(handle)
