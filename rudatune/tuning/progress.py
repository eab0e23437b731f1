"""Telling the log, and whoever waits for a tuning, how far it is."""

from __future__ import annotations

import time
from contextlib import AbstractContextManager, nullcontext
from typing import Protocol

from rudatune.log import log
from rudatune.results.request import Request
from rudatune.tuning.budget import Budget

FIRST_MESSAGE_SECONDS = 2.0
BETWEEN_MESSAGES_SECONDS = 5.0
WARNING_SECONDS = 30.0


class Monitor(Protocol):
    """What a tuning tells whoever started it. A `TuningLock` passes it on to those who wait."""

    @property
    def interruptions(self) -> int:
        """How many other tunings have run on the device since this one began."""

    def heartbeat(self) -> None:
        """The tuning is making progress."""

    def in_authors_code(self, expected_seconds: float) -> AbstractContextManager[None]:
        """Around a candidate or another of the author's functions, which may itself tune."""


class NoMonitor:
    """For trials that hold no lock."""

    interruptions = 0

    def heartbeat(self) -> None:
        return

    def in_authors_code(self, expected_seconds: float) -> AbstractContextManager[None]:
        return nullcontext()


class Progress:
    """Time is read on the device's clock and on the wall, since a scripted one may stand still."""

    def __init__(self, request: Request, budget: Budget) -> None:
        self._request, self._budget = request, budget
        self._started = time.monotonic()
        self._next_message = FIRST_MESSAGE_SECONDS
        self._has_warned = False
        self.planned = 0

    def warn_if_long(self) -> float:
        """Once, at the level that default logging shows. Returns the seconds so far."""
        seconds = max(self._budget.elapsed, time.monotonic() - self._started)
        if seconds > WARNING_SECONDS and not self._has_warned:
            self._has_warned = True
            log.warning(
                "tuning %s has held up its call for %.0f s. Set RUDATUNE_BUDGET=SECONDS to limit "
                "that, or tune ahead of time and run with RUDATUNE_MODE=frozen.",
                str(self._request),
                seconds,
            )
        return seconds

    def note(self, *, tried: int, prepared: int = 0, racing: int = 0) -> None:
        seconds = self.warn_if_long()
        if seconds < self._next_message:
            return
        self._next_message = seconds + BETWEEN_MESSAGES_SECONDS
        state = f"{tried} of {max(tried, self.planned)} candidates tried"
        if racing:
            state += f", {racing} left in the race"
        elif prepared > tried:
            state += f", {prepared} prepared"
        log.info("tuning %s for %.0f s now: %s", str(self._request), seconds, state)
