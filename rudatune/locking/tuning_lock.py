"""The lock that a tuning holds on its key and its device, among threads and among processes."""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import TypeVar

from rudatune.interrupts import run_then_release
from rudatune.locking.device_lock import DeviceLock, wait_for_a_release
from rudatune.results.request import Request
from rudatune.store.protocol import Store

T = TypeVar("T")

STALL_SECONDS = 30.0  # a holder that shows no progress for this long is not waited for
LONGEST_WAIT_SECONDS = 600.0
PARENT_STALL_SECONDS = 3.0  # a parent that forked in mid-tuning may be waiting for its child
_LONGEST_POLL_SECONDS = 0.1

_held: dict[object, TuningLock] = {}
_held_at_fork: set[str] = set()  # devices on which the parent was tuning
_given_up_on: dict[str, list[object]] = {}  # by device: the progress at which holders stalled


class TuningLock:
    """The device is taken first and the key second, and neither is held while waiting.

    So whoever holds a key can also run, and nested tunings cannot deadlock.
    """

    def __init__(self, request: Request, store: Store) -> None:
        self._unit = unit = request.device._backend.unit
        self._device = DeviceLock(unit, store.device_lease(unit))
        self._lease = store.key_lease(request.address)
        self._name = (id(store), request.address)
        self._thread = threading.get_ident()
        self._waits_for_device = False

    @property
    def is_held_by_this_thread(self) -> bool:
        """Whether a candidate is asking for the very key that it is on trial for."""
        holder = _held.get(self._name)
        return holder is not None and holder._thread == self._thread

    @property
    def interruptions(self) -> int:
        return self._device.interruptions

    def in_authors_code(self, expected_seconds: float) -> AbstractContextManager[None]:
        return self._device.in_authors_code(expected_seconds)

    def releasing_after(self, work: Callable[[], T]) -> T:
        """`work()`. Whenever an interrupt comes, nothing stays held."""
        return run_then_release(work, self.release)

    def acquire(self) -> bool:
        """Try once. Call it, or either `wait`, from the `work` of `releasing_after`."""
        if self._name in _held:
            return False
        self._waits_for_device = not self._device.acquire()
        if self._waits_for_device:
            return False
        if _held.setdefault(self._name, self) is self and self._lease.acquire():
            return True
        self.release()
        return False

    def wait(self, is_unneeded: Callable[[], bool], stall_seconds: float) -> bool:
        """Try until it is held, or is no longer needed, or its holder has stalled."""
        started = last_progress = time.monotonic()
        seen, poll = None, 0.002
        while not self.acquire():
            now = time.monotonic()
            if (latest := self._progress()) != seen:
                seen, last_progress = latest, now
            if now - last_progress >= stall_seconds or now - started >= LONGEST_WAIT_SECONDS:
                return False
            wait_for_a_release(poll)
            poll = min(2 * poll, _LONGEST_POLL_SECONDS)
            if is_unneeded():
                return False
        return True

    def wait_for_a_call(self, is_unneeded: Callable[[], bool], stall_seconds: float) -> bool:
        """Like `wait`, but a caller can run untuned, so nobody waits twice for one stall."""
        if self.acquire():
            _given_up_on.pop(self._unit, None)
            return True
        if self._progress() in _given_up_on.get(self._unit, []):
            return False
        if self._unit in _held_at_fork:
            stall_seconds = min(stall_seconds, PARENT_STALL_SECONDS)
        if self.wait(is_unneeded, stall_seconds):
            return True
        if stall_seconds and not is_unneeded() and (seen := self._progress()) is not None:
            _given_up_on.setdefault(self._unit, []).append(seen)
        return False

    def heartbeat(self) -> None:
        self._device.heartbeat()
        self._lease.heartbeat()

    def release(self) -> None:
        self._lease.release()
        if _held.get(self._name) is self:
            del _held[self._name]
        self._device.release()

    def _progress(self) -> object:
        if (holder := _held.get(self._name)) is not None:
            return id(holder), holder._device.heartbeats
        return self._device.progress() if self._waits_for_device else self._lease.progress()


def _forget_after_fork() -> None:
    _held_at_fork.update(lock._unit for lock in _held.values())
    _held.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_after_fork)
