"""One tuning at a time on a device, so that no tuning's runs overlap another's timed ones."""

from __future__ import annotations

import contextlib
import os
import sys
import threading
import time
from collections.abc import Iterator

from rudatune.store.protocol import Lease
from rudatune.wakeup import Wakeup

# A candidate may hand work to another thread that itself has to tune. That thread cannot be told
# from any other, so a holder that sits in one call lends the device. It does so soon if it is seen
# to wait on a thread, and late otherwise.
LEND_ANYWAY_SECONDS = 20.0
LONGEST_LOAN_SECONDS = 600.0

_mutex = threading.RLock()
_waiters: set[Wakeup] = set()
_holders: dict[str, list[DeviceLock]] = {}  # by device: the first holder, then each borrower


class DeviceLock:
    """Held among threads by a list of holders, and among processes by the first holder's lease."""

    def __init__(self, unit: str, lease: Lease) -> None:
        self._unit = unit
        self._lease = lease
        self._thread = threading.get_ident()
        self._lends_after: float | None = None
        self.heartbeats = 0
        self.interruptions = 0  # by other tunings: a sample that saw one is taken again

    def acquire(self) -> bool:
        """Take the device if it is free or lent, without waiting."""
        with _mutex:
            holders = _holders.setdefault(self._unit, [])
            # The first holder's lease covers the borrowers too.
            if not (holders[-1]._lends_to(self._thread) if holders else self._lease.acquire()):
                return False
            for locks in _holders.values():
                for holder in locks:
                    holder.interruptions += locks is holders or holder._thread == self._thread
            holders.append(self)
            return True

    def release(self) -> None:
        with _mutex:
            self._lease.release()
            if self in (holders := _holders.get(self._unit, [])):
                holders.remove(self)
                if self.heartbeats:  # else two waiters on a taken key would wake each other
                    for waiter in _waiters.copy():
                        waiter.set()

    def heartbeat(self) -> None:
        self.heartbeats += 1
        for holder in list(_holders.get(self._unit, [])):
            holder._lease.heartbeat()

    def progress(self) -> object:
        """For one who waits: a value that changes while the holder makes progress."""
        holders = list(_holders.get(self._unit, []))
        return [(id(holder), holder.heartbeats) for holder in holders], self._lease.progress()

    @contextlib.contextmanager
    def in_authors_code(self, expected_seconds: float) -> Iterator[None]:
        """Around the author's code. The device may be lent once that takes longer than expected."""
        self._lends_after = time.monotonic() + expected_seconds
        try:
            yield
        finally:
            with _mutex:
                self._lends_after = None
        deadline = time.monotonic() + LONGEST_LOAN_SECONDS
        while _holders.get(self._unit, [])[-1:] not in ([self], []) and time.monotonic() < deadline:
            wait_for_a_release(0.05)

    def _lends_to(self, thread: int) -> bool:
        if thread == self._thread:
            return True
        if self._lends_after is None:
            return False
        overdue = time.monotonic() - self._lends_after
        return overdue > LEND_ANYWAY_SECONDS or (overdue > 0 and _waits_on_a_thread(self._thread))


def wait_for_a_release(seconds: float) -> None:
    _waiters.add(wakeup := Wakeup())
    try:
        wakeup.wait(seconds)
    finally:
        _waiters.discard(wakeup)


def _waits_on_a_thread(thread: int) -> bool:
    """Joins, events, queues and futures all wait inside `threading`."""
    frame = sys._current_frames().get(thread)
    return frame is not None and frame.f_globals.get("__name__") == "threading"


def _forget_after_fork() -> None:
    global _mutex
    _mutex = threading.RLock()
    _holders.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_after_fork)
