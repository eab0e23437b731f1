"""Timing the caller's own calls on a GPU, without ever waiting for it."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from cuda.bindings import driver

from rudatune.devices.cuda_driver import checked, primary_context


class CudaCallTimer:
    """Puts a pair of events around a call, and reads them at a later call, once they are done.

    The calls in between are not timed, and are taken to last as long as the latest that was.
    `stream_for(stream, inputs)` gives a call's stream, or `None` if it is captured into a graph.
    """

    def __init__(
        self, index: int, stream_for: Callable[[object, Sequence[Any]], int | None]
    ) -> None:
        self._index, self._stream_for = index, stream_for
        self._events: list[Any] = []
        self._is_pending = False
        self._seconds: float | None = None
        weakref.finalize(self, _destroy, index, self._events).atexit = False

    def run(
        self, fn: Callable[..., Any], inputs: Sequence[Any], stream: object
    ) -> tuple[Any, float | None]:
        if (handle := self._stream_for(stream, inputs)) is None:
            return fn(*inputs), None
        context = primary_context(self._index)
        with context:
            if is_timed := self._read():
                self._events += [
                    checked(driver.cuEventCreate(0)) for _ in range(2 - len(self._events))
                ]
                checked(driver.cuEventRecord(self._events[0], handle))
        result = fn(*inputs)
        if is_timed:
            with context:
                checked(driver.cuEventRecord(self._events[1], handle))
            self._is_pending = True
        return result, self._seconds

    def _read(self) -> bool:
        """Returns whether the events are free."""
        if self._is_pending:
            status, milliseconds = driver.cuEventElapsedTime(*self._events[:2])
            if status == driver.CUresult.CUDA_ERROR_NOT_READY:
                return False
            self._is_pending = False
            if not status and milliseconds > 0:  # threads may have recorded them out of order
                self._seconds = float(milliseconds) * 1e-3
        return True


def _destroy(index: int, events: list[Any]) -> None:
    with contextlib.suppress(RuntimeError), primary_context(index):  # the context may be lost
        for event in events:
            driver.cuEventDestroy(event)
