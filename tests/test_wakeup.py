"""Timed waits end in time, or when another thread says so."""

import threading

from rudatune.locking.device_lock import wait_for_a_release
from rudatune.wakeup import Wakeup


def ends(action):
    ended = threading.Event()
    threading.Thread(target=lambda: (action(), ended.set()), daemon=True).start()
    return ended.wait(60)


def test_a_set_ends_one_wait():
    wakeup = Wakeup()
    assert not wakeup.wait(0)
    wakeup.set()
    wakeup.set()
    assert [wakeup.wait(0), wakeup.wait(0)] == [True, False]


def test_a_set_from_another_thread_ends_a_long_wait():
    wakeup = Wakeup()
    threading.Timer(0.01, wakeup.set).start()
    assert ends(lambda: wakeup.wait(3600))


def test_a_wait_for_the_device_ends_though_its_time_is_over_before_it_blocks():
    """As when a thread is descheduled. `SimpleQueue.get` hangs in one of some 4,000 of these."""
    assert ends(lambda: [wait_for_a_release(1e-9) for _ in range(20_000)])
