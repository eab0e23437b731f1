"""Telling the log how far a long tuning is."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable

from rudatune.results.request import Request

log = logging.getLogger("rudatune")

FIRST_WORD_SECONDS = 2.0
BETWEEN_WORDS_SECONDS = 5.0


class Progress:
    """Time is read on the device's clock and on the wall, since a scripted one may stand still."""

    def __init__(self, request: Request, clock: Callable[[], float], planned: int) -> None:
        self._request, self._clock, self._planned = request, clock, planned
        self._started = clock(), time.monotonic()
        self._next_word = FIRST_WORD_SECONDS

    def note(self, *, tried: int, prepared: int = 0, racing: int = 0) -> None:
        seconds = max(self._clock() - self._started[0], time.monotonic() - self._started[1])
        if seconds < self._next_word:
            return
        self._next_word = seconds + BETWEEN_WORDS_SECONDS
        state = f"{tried} of {max(tried, self._planned)} candidates tried"
        if racing:
            state += f", {racing} left in the race"
        elif prepared > tried:
            state += f", {prepared} prepared"
        log.info("tuning %s for %.0f s now: %s", str(self._request), seconds, state)
