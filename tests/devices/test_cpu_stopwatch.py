import hashlib
import threading

from rudatune.devices import cpu_stopwatch
from rudatune.devices.cpu_stopwatch import CpuStopwatch
from tests.scripted import wait_until


def test_short_calls_are_repeated_within_a_sample():
    counts = [CpuStopwatch().calls_per_sample(seconds) for seconds in (0, 2e-7, 19e-6, 1)]
    assert counts == [64, 64, 10, 1]


def test_a_running_thread_is_seen_and_one_that_never_rests_is_not_awaited_again(monkeypatch):
    monkeypatch.setattr(cpu_stopwatch, "LONGEST_SPIN_SECONDS", 0)
    stopwatch, stop, data = CpuStopwatch(), threading.Event(), bytes(8 << 20)

    def spin():
        while not stop.is_set():
            hashlib.sha256(data)  # without the GIL

    thread = threading.Thread(target=spin)
    thread.start()
    try:
        wait_until(stopwatch.has_busy_threads)
        for _ in range(20):
            stopwatch.wait_for_idle_threads()
        assert not stopwatch.has_busy_threads()
    finally:
        stop.set()
        thread.join()
