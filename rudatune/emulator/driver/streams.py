"""Calls about streams and events."""

from __future__ import annotations

import ctypes

import attrs

from rudatune.emulator.driver.calls import (
    DriverError,
    Int,
    Pointer,
    Status,
    Unsigned,
    call,
    put,
    put_int,
    require,
)
from rudatune.emulator.driver.state import Capture, Context, Driver, Stream

_NON_BLOCKING = 1
_DISABLE_TIMING = 2


@attrs.define
class Event:
    """A `CUevent`: the stream's time at which it was last recorded."""

    context: Context
    timed: bool
    time: int | None = None
    capture: Capture | None = None  # if it was last recorded during one


@call("cuStreamCreateWithPriority")
def create_with_priority(driver: Driver, result: Pointer, flags: Unsigned, priority: Int) -> None:
    context = driver.current().check()
    stream = Stream(context, blocking=not flags & _NON_BLOCKING, priority=priority)
    context.streams.append(stream)
    put(result, driver.add(stream))


@call("cuStreamCreate")
def create_stream(driver: Driver, result: Pointer, flags: Unsigned) -> None:
    create_with_priority(driver, result, flags, 0)


@call("cuStreamDestroy")
def destroy_stream(driver: Driver, handle: Pointer) -> None:
    stream = driver.remove(handle, Stream)
    stream.context.streams.remove(stream)
    stream.context.orphaned_until = max(stream.context.orphaned_until, stream.time)


@call("cuStreamGetFlags")
def stream_flags(driver: Driver, handle: Pointer, result: Pointer) -> None:
    put_int(result, 0 if driver.stream(handle).blocking or handle < 2 else _NON_BLOCKING)


@call("cuStreamGetPriority")
def stream_priority(driver: Driver, handle: Pointer, result: Pointer) -> None:
    put_int(result, driver.stream(handle).priority)


@call("cuStreamGetDevice")
def stream_device(driver: Driver, handle: Pointer, result: Pointer) -> None:
    put_int(result, driver.stream(handle).context.device)


@call("cuStreamGetCtx")
def stream_context(driver: Driver, handle: Pointer, result: Pointer) -> None:
    put(result, driver.stream(handle).context.handle)


@call("cuStreamGetCtx", since=12050)
def stream_contexts(driver: Driver, handle: Pointer, result: Pointer, green: Pointer) -> None:
    stream_context(driver, handle, result)
    put(green, 0)


@call("cuStreamSynchronize", "cuStreamQuery")
def synchronize_stream(driver: Driver, handle: Pointer) -> None:
    driver.wait_for(driver.usable_stream(handle))


@call("cuStreamWaitEvent")
def wait_for_event(driver: Driver, handle: Pointer, event_handle: Pointer) -> None:
    stream, event = driver.usable_stream(handle), driver.get(event_handle, Event)
    if event.capture and event.capture.origin.capture is event.capture:
        if stream.capture not in (None, event.capture):
            raise event.capture.refuse(Status.STREAM_CAPTURE_MERGE)
        stream.capture = event.capture  # the stream joins it
    elif stream.capture and event.time is not None:
        raise stream.capture.refuse(Status.STREAM_CAPTURE_ISOLATION)
    else:
        stream.time = max(stream.time, event.time or 0)


@call("cuLaunchHostFunc")
def launch_on_host(driver: Driver, handle: Pointer, function: Pointer, data: Pointer) -> None:
    def work() -> int:
        ctypes.CFUNCTYPE(None, ctypes.c_void_p)(function)(data)
        return 0

    driver.submit(driver.usable_stream(handle), work)


@call("cuStreamAddCallback")
def add_callback(driver: Driver, handle: Pointer, function: Pointer, data: Pointer) -> None:
    stream = driver.usable_stream(handle)
    if stream.capture:
        raise stream.capture.refuse()
    signature = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int, ctypes.c_void_p)
    signature(function)(handle, 0, data)


@call("cuEventCreate")
def create_event(driver: Driver, result: Pointer, flags: Unsigned) -> None:
    put(result, driver.add(Event(driver.current().check(), timed=not flags & _DISABLE_TIMING)))


@call("cuEventDestroy")
def destroy_event(driver: Driver, handle: Pointer) -> None:
    driver.remove(handle, Event)


@call("cuEventRecord", "cuEventRecordWithFlags")
def record(driver: Driver, handle: Pointer, stream_handle: Pointer) -> None:
    event, stream = driver.get(handle, Event), driver.usable_stream(stream_handle)
    reason = "the event and the stream belong to different devices"
    require(event.context is stream.context, reason, Status.INVALID_HANDLE)
    event.capture = stream.capture
    event.time = None if stream.capture else driver.start_time(stream)


@call("cuCtxRecordEvent")
def record_context(driver: Driver, handle: Pointer, event_handle: Pointer) -> None:
    event, streams = driver.get(event_handle, Event), _all_streams(driver, handle)
    orphaned_until = driver.get(handle, Context).orphaned_until
    event.capture, event.time = None, max(orphaned_until, *map(driver.start_time, streams))


@call("cuCtxWaitEvent")
def context_waits(driver: Driver, handle: Pointer, event_handle: Pointer) -> None:
    event, context = _recorded(driver, event_handle), driver.get(handle, Context)
    _all_streams(driver, handle)
    context.earliest_start = max(context.earliest_start, event.time or 0)


def _all_streams(driver: Driver, handle: int) -> list[Stream]:
    """For a call about a whole context, which any capture in it forbids."""
    streams = driver.get(handle, Context).check().streams
    for capture in (stream.capture for stream in streams if stream.capture):
        raise capture.refuse()
    return streams


@call("cuEventSynchronize", "cuEventQuery")
def synchronize_event(driver: Driver, handle: Pointer) -> None:
    event = _recorded(driver, handle)
    driver.refuse_during_capture()
    driver.host_time = max(driver.host_time, event.time or 0)


@call("cuEventElapsedTime")
def elapsed(driver: Driver, result: Pointer, start_handle: Pointer, end_handle: Pointer) -> None:
    start, end = _recorded(driver, start_handle), _recorded(driver, end_handle)
    if start.time is None or end.time is None or not (start.timed and end.timed):
        raise DriverError(Status.INVALID_HANDLE)
    put(result, (end.time - start.time) / 1e6, ctypes.c_float)


def _recorded(driver: Driver, handle: int) -> Event:
    event = driver.get(handle, Event)
    event.context.check()
    if event.capture:
        raise event.capture.refuse(Status.CAPTURED_EVENT)
    return event
