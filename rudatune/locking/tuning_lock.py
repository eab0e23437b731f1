"""The sole right to tune one key on one device, among threads and among processes."""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Callable

from rudatune.locking.device_lock import Turn, wait_for_a_release
from rudatune.results.request import Request
from rudatune.store.protocol import Store

STALL_SECONDS = 30.0  # a holder that shows no progress for this long is not waited for
LONGEST_WAIT_SECONDS = 600.0
PARENT_STALL_SECONDS = 3.0  # a parent that forked in mid-tuning may be waiting for its child
_LONGEST_POLL_SECONDS = 0.1

_claims: dict[object, Claim] = {}
_held_at_fork: set[str] = set()  # units on which the parent was tuning
_given_up_on: dict[str, list[object]] = {}  # by unit: the pulses of holders that have stalled


class Claim:
    """The device is taken first and the key second, and neither is held while waiting.

    So whoever holds a key can also run, and nested tunings cannot deadlock.
    """

    def __init__(self, request: Request, store: Store) -> None:
        self._unit = unit = request.device._backend.unit
        self.turn = Turn(unit, store.device_lease(unit))
        self._lease = store.key_lease(request.address)
        self._name = (id(store), request.address)
        self._thread = threading.get_ident()
        self._waits_for_device = False

    @property
    def is_nested_in_itself(self) -> bool:
        """Whether a candidate is asking for the very key that it is on trial for."""
        holder = _claims.get(self._name)
        return holder is not None and holder._thread == self._thread

    def acquire(self) -> bool:
        """Try once. Call `release` afterwards, whatever came of it."""
        if self._name in _claims:
            return False
        self._waits_for_device = not self.turn.acquire()
        if self._waits_for_device:
            return False
        if _claims.setdefault(self._name, self) is self and self._lease.acquire():
            return True
        self.release()
        return False

    def wait(self, is_needless: Callable[[], bool], stall_seconds: float) -> bool:
        """Try until it is held, or is needless, or its holder has stalled."""
        started = last_progress = time.monotonic()
        pulse, poll = None, 0.002
        while not self.acquire():
            now = time.monotonic()
            if (latest := self._pulse()) != pulse:
                pulse, last_progress = latest, now
            if now - last_progress >= stall_seconds or now - started >= LONGEST_WAIT_SECONDS:
                return False
            wait_for_a_release(poll)
            poll = min(2 * poll, _LONGEST_POLL_SECONDS)
            if is_needless():
                return False
        return True

    def wait_for_a_call(self, is_needless: Callable[[], bool], stall_seconds: float) -> bool:
        """Like `wait`, but a caller can run untuned, so nobody waits twice for one stall."""
        if self.acquire():
            _given_up_on.pop(self._unit, None)
            return True
        if self._pulse() in _given_up_on.get(self._unit, []):
            return False
        if self._unit in _held_at_fork:
            stall_seconds = min(stall_seconds, PARENT_STALL_SECONDS)
        if self.wait(is_needless, stall_seconds):
            return True
        if stall_seconds and not is_needless() and (pulse := self._pulse()) is not None:
            _given_up_on.setdefault(self._unit, []).append(pulse)
        return False

    def beat(self) -> None:
        self.turn.beat()
        self._lease.heartbeat()

    def release(self) -> None:
        self._lease.release()
        if _claims.get(self._name) is self:
            del _claims[self._name]
        self.turn.release()

    def _pulse(self) -> object:
        if (holder := _claims.get(self._name)) is not None:
            return id(holder), holder.turn.calls
        return self.turn.pulse() if self._waits_for_device else self._lease.progress()


def _forget_after_fork() -> None:
    _held_at_fork.update(claim._unit for claim in _claims.values())
    _claims.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_after_fork)
