"""Cleaning up and catching errors in code that a signal handler may interrupt at any moment."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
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


@contextlib.contextmanager
def ignoring_file_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if is_an_alarm(error):
            raise
