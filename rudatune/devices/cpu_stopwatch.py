"""Timing calls on the host, clear of threads that an earlier call left spinning."""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from rudatune.devices.device import Stopwatch
from rudatune.interrupts import ignoring_file_errors

SAMPLE_SECONDS = 200e-6
MAX_CALLS_PER_SAMPLE = 64

# OpenBLAS's threads spin for about 110 ms after a call, and Intel OpenMP's for 200 ms.
LONGEST_SPIN_SECONDS = 0.3
WAIT_ALLOWANCE_SECONDS = 1.5  # for one tuning

_THREADS = Path("/proc/self/task")
_SCHEDULER_COUNTS = Path("/proc/thread-self/schedstat")


class CpuStopwatch(Stopwatch):
    """Reads `perf_counter`. It waits for spinning threads only up to an allowance per tuning."""

    def __init__(self) -> None:
        self._allowance = WAIT_ALLOWANCE_SECONDS

    def now(self) -> float:
        return time.perf_counter()

    def run(self, call: Callable[[], Any]) -> tuple[Any, float]:
        start = time.perf_counter()
        result = call()
        return result, time.perf_counter() - start

    def time(self, call: Callable[[], Any]) -> float:
        clock = time.perf_counter_ns
        start = clock()
        call()
        return (clock() - start) * 1e-9

    def calls_per_sample(self, seconds: float) -> int:
        return max(1, min(MAX_CALLS_PER_SAMPLE, int(SAMPLE_SECONDS / max(seconds, 1e-9))))

    def seconds_waited(self) -> float:
        with ignoring_file_errors():
            return int(_SCHEDULER_COUNTS.read_bytes().split()[1]) * 1e-9
        return 0.0

    def has_busy_threads(self) -> bool:
        if self._allowance <= 0 or not _another_thread_runs():
            return False
        time.sleep(0.002)  # a pool's worker may only be on its way back to sleep
        return _another_thread_runs()

    def wait_for_idle_threads(self) -> None:
        start = time.perf_counter()
        while self.has_busy_threads():
            if time.perf_counter() - start > LONGEST_SPIN_SECONDS:
                self._allowance = 0  # the program's own work: waiting will not end it
            time.sleep(0.003)
        self._allowance -= time.perf_counter() - start


def _another_thread_runs() -> bool:
    try:
        threads = os.listdir(_THREADS)  # noqa: PTH208 - names are all that is needed
    except OSError:
        return _others_use_time()
    own = str(threading.get_native_id())
    return any(_is_running(thread) for thread in threads if thread != own)


def _is_running(thread: str) -> bool:
    try:
        status = (_THREADS / thread / "stat").read_bytes()
    except OSError:
        return False  # it has just ended
    return status.rpartition(b")")[2].startswith(b" R")


def _others_use_time() -> bool:
    """The slower test, for systems with no /proc: the process uses time while we sleep."""
    start = time.process_time()
    time.sleep(0.002)
    return time.process_time() - start > 0.001
