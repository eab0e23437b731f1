"""A stopwatch of the driver's events, which also counts work on the context's other streams."""

import sys
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any

from cuda.bindings import driver

from rudatune.devices.cuda.delay import delay, load_delay
from rudatune.devices.cuda_driver import checked, describe_status, primary_context
from rudatune.devices.gpu_stopwatch import TICK_SECONDS, GpuStopwatch, may_wait_for_every_stream

_DEFAULT_STREAM = 1  # the legacy one, which takes turns with every blocking stream
_CONTEXT_EVENTS_SINCE = 12050  # the version of CUDA


class CudaStopwatch(GpuStopwatch):
    """Times calls on one stream. They run in the thread's own context, as the caller's do.

    Other streams are made to wait for the start event, and are joined after the end event.
    """

    def __init__(self, index: int, stream: int, flush_bytes: int, cleanup: ExitStack) -> None:
        super().__init__()
        self._index, self._stream, self._flush_bytes = index, stream, flush_bytes
        self._context = primary_context(index)
        self._has_context_events = checked(driver.cuDriverGetVersion()) >= _CONTEXT_EVENTS_SINCE
        self._join_seconds: float | None = None  # what joining takes when there is no other work

        # Our allocations and waits would otherwise break a capture on some other stream.
        relaxed = driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        earlier_mode = checked(driver.cuThreadExchangeStreamCaptureMode(relaxed))
        cleanup.callback(driver.cuThreadExchangeStreamCaptureMode, earlier_mode)
        with self._context:
            self._start, self._end, self._others, self._joined = (
                self._new_event(cleanup) for _ in range(4)
            )
            self._wait()  # a fault in the caller's earlier work must not be blamed on a candidate
            load_delay(index)
            if flush_bytes:
                self._flush = self._allocate(flush_bytes, cleanup)

    def why_lost(self) -> str | None:
        """The error of a lost context, if so. Only such an error is returned twice in a row."""
        try:
            with self._context:
                statuses = [driver.cuStreamSynchronize(self._stream)[0] for _ in range(2)]
        except RuntimeError as error:
            return str(error)
        is_lost = all(statuses) and "CAPTURE" not in statuses[1].name
        return describe_status(statuses[0]) if is_lost else None

    def _wait(self) -> None:
        with self._context:
            self._join_other_streams()
            checked(driver.cuStreamSynchronize(self._stream))

    def _delay(self, seconds: float) -> None:
        with self._context:
            delay(self._index, self._stream, seconds)

    def _flush_cache(self) -> None:
        with self._context:
            self._join_other_streams()  # their earlier work is not the candidate's
            if self._flush_bytes:
                checked(driver.cuMemsetD8Async(self._flush, 0, self._flush_bytes, self._stream))

    def _record_start(self) -> None:
        with self._context:
            checked(driver.cuEventRecord(self._start, self._stream))
            if (others := self._other_streams()) == "all":
                checked(driver.cuCtxWaitEvent(checked(driver.cuCtxGetCurrent()), self._start))
            elif others == "blocking":
                checked(driver.cuStreamWaitEvent(_DEFAULT_STREAM, self._start, 0))

    def _record_end(self) -> None:
        with self._context:
            checked(driver.cuEventRecord(self._end, self._stream))
            self._join_other_streams()
            checked(driver.cuEventRecord(self._joined, self._stream))

    def _elapsed(self) -> float:
        """Joining has a latency, so the time up to it counts only if it was clearly longer."""
        own, later = self._between(self._start, self._end), self._between(self._end, self._joined)
        if later and self._join_seconds is None:
            self._delay(self._delay_seconds)
            self._record_end()
            self._join_seconds = self._between(self._end, self._joined)
        return own + later * (later > 2 * (self._join_seconds or 0) + TICK_SECONDS)

    def _between(self, first: Any, second: Any) -> float:
        with self._context:
            checked(driver.cuEventSynchronize(second))
            return float(checked(driver.cuEventElapsedTime(first, second))) * 1e-3

    def _join_other_streams(self) -> None:
        if (others := self._other_streams()) == "all":
            checked(driver.cuCtxRecordEvent(checked(driver.cuCtxGetCurrent()), self._others))
        elif others == "blocking":
            checked(driver.cuEventRecord(self._others, _DEFAULT_STREAM))
        if others:
            checked(driver.cuStreamWaitEvent(self._stream, self._others, 0))

    def _other_streams(self) -> str | None:
        """Those that can be waited for without breaking a graph capture."""
        if driver.cuStreamIsCapturing(_DEFAULT_STREAM)[0]:  # fails during one on a blocking stream
            return None
        return "all" if self._has_context_events and may_wait_for_every_stream() else "blocking"

    def _allocate(self, size: int, cleanup: ExitStack) -> Any:
        """PyTorch keeps what it frees, so the driver may have nothing left to give."""
        if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
            from rudatune.devices.arrays.torch_arrays import TORCH_CUDA

            like = torch.empty(0, device=f"cuda:{self._index}")
            held = [TORCH_CUDA.allocate(like, size, self._stream)]
            cleanup.callback(held.clear)
            return held[0].data_ptr()
        address = checked(driver.cuMemAlloc(size))
        cleanup.callback(self._release, driver.cuMemFree, address)
        return address

    def _new_event(self, cleanup: ExitStack) -> Any:
        event = checked(driver.cuEventCreate(0))
        cleanup.callback(self._release, driver.cuEventDestroy, event)
        return event

    def _release(self, release: Callable[[Any], object], handle: Any) -> None:
        """Unchecked: on a lost device this fails too, and must not hide the cause."""
        with suppress(RuntimeError), self._context:
            release(handle)
