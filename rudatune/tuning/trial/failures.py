"""What an error during a trial means."""

from __future__ import annotations

import functools
import signal
import traceback

from rudatune.decision import Status
from rudatune.store.record import Cause

MAX_REASON_LENGTH = 500


class Disqualified(Exception):
    """A candidate is out of this tuning. It holds no other error, so it keeps no array alive."""

    def __init__(self, status: Status, reason: str, cause: Cause | None = None) -> None:
        super().__init__(reason)
        self.status: Status = status
        self.reason, self.cause = reason[:MAX_REASON_LENGTH], cause


def is_out_of_memory(error: BaseException) -> bool:
    """Each GPU library has an error class of its own for it."""
    return (
        isinstance(error, MemoryError)
        or "OutOfMemory" in type(error).__name__
        or "CUDA_ERROR_OUT_OF_MEMORY" in str(error)
    )


def is_from_a_signal_handler(error: BaseException) -> bool:
    """Such as the caller's timeout, which says nothing about the candidate that it interrupts."""
    handlers = set()
    for number in signal.valid_signals():
        handler = signal.getsignal(number)
        while isinstance(handler, functools.partial):
            handler = handler.func
        if callable(handler):
            handlers.add(getattr(handler, "__code__", None) or _code_of_call(handler))
    return any(frame.f_code in handlers for frame, _ in traceback.walk_tb(error.__traceback__))


def is_the_callers(error: BaseException) -> bool:
    """Whether an error in the comparison says nothing about the candidate."""
    return is_out_of_memory(error) or is_from_a_signal_handler(error)


def describe_error(error: BaseException) -> str:
    message = " ".join(str(error).split())
    return f"{type(error).__name__}: {message}" if message else type(error).__name__


def _code_of_call(handler: object) -> object:
    return getattr(type(handler).__call__, "__code__", None)
