"""A timed wait that another thread can end early."""

from __future__ import annotations

import contextlib
import threading


class Wakeup:
    """For one waiting thread. A `set` ends its current wait, or else its next one.

    It is a bare lock, because the usual choices can hang. An interrupt can land inside the Python
    code of an `Event` or a `Condition` and leave it held. Before Python 3.13, `SimpleQueue.get`
    waits for ever if its thread is descheduled for longer than the timeout just as it begins.
    """

    def __init__(self) -> None:
        self._unset = threading.Lock()
        self._unset.acquire()

    def set(self) -> None:
        with contextlib.suppress(RuntimeError):  # it is set already
            self._unset.release()

    def wait(self, seconds: float) -> bool:
        """Whether it was set in time."""
        return self._unset.acquire(timeout=seconds)
