"""Cleaning up and catching errors in code that a signal handler may interrupt at any moment."""

from __future__ import annotations

import functools
import signal
import traceback
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")


def run_then_release(work: Callable[[], T], release: Callable[[], None]) -> T:
    """`work()`, and then `release()`, which must be safe to call twice and after a part of itself.

    One `finally` is not enough: an interrupt can land inside `release`, or just before it.
    """
    try:
        try:
            return work()
        finally:
            release()
    finally:
        release()


def is_an_alarm(error: BaseException) -> bool:
    """A program's alarm raises `TimeoutError`, which is an `OSError` but no file's failure."""
    return isinstance(error, TimeoutError) and error.errno is None


class ignoring_file_errors:
    """A class, since in Python 3.12 a generator would keep the error and its callers' frames."""

    def __enter__(self) -> None:
        return None

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        return isinstance(error, OSError) and not is_an_alarm(error)


def is_from_a_signal_handler(error: BaseException) -> bool:
    """Such as the caller's timeout, which says nothing about the code that it interrupts."""
    handlers = set()
    for number in signal.valid_signals():
        handler = signal.getsignal(number)
        while isinstance(handler, functools.partial):
            handler = handler.func
        if callable(handler):
            handlers.add(getattr(handler, "__code__", None) or _code_of_call(handler))
    return any(frame.f_code in handlers for frame, _ in traceback.walk_tb(error.__traceback__))


def _code_of_call(handler: object) -> object:
    return getattr(type(handler).__call__, "__code__", None)
