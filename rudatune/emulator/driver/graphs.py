"""Stream capture. A graph is the captured work in order; its nodes cannot be seen or edited."""

from __future__ import annotations

import ctypes
import threading

import attrs

from rudatune.emulator.driver.calls import (
    DriverError,
    Int,
    Pointer,
    Status,
    call,
    get_array,
    put,
    put_int,
    require,
)
from rudatune.emulator.driver.state import RELAXED_MODE, Capture, Driver, Work


@attrs.define
class Graph:
    """A `CUgraph`: the work that was captured."""

    work: list[Work]


@attrs.define
class Executable:
    """A `CUgraphExec`: a graph's work as it was when instantiated."""

    work: tuple[Work, ...]


class UserObject:
    """A `CUuserObject`. Only its handle is modelled."""


@call("cuStreamBeginCapture")
def begin_capture(driver: Driver, handle: Pointer, mode: Int) -> None:
    stream = driver.usable_stream(handle)
    require(stream is not stream.context.legacy_stream, status=Status.STREAM_CAPTURE_UNSUPPORTED)
    require(not stream.capture, status=Status.ILLEGAL_STATE)
    graph = Graph([])
    stream.capture = Capture(stream, mode, threading.get_ident(), driver.add(graph), graph.work)


@call("cuStreamEndCapture")
def end_capture(driver: Driver, handle: Pointer, result: Pointer) -> None:
    stream = driver.stream(handle)
    capture = stream.capture
    if capture is None:
        raise DriverError(Status.ILLEGAL_STATE)
    require(capture.origin is stream, status=Status.STREAM_CAPTURE_UNMATCHED)
    same_thread = capture.mode == RELAXED_MODE or capture.thread == threading.get_ident()
    require(same_thread, status=Status.STREAM_CAPTURE_WRONG_THREAD)
    for member in stream.context.streams:
        if member.capture is capture:
            member.capture = None
    put(result, 0 if capture.invalidated else capture.graph)
    require(not capture.invalidated, status=Status.STREAM_CAPTURE_INVALIDATED)


@call("cuStreamIsCapturing")
def is_capturing(driver: Driver, handle: Pointer, result: Pointer) -> None:
    stream = driver.stream(handle)
    context = stream.context.check()
    implicit = stream is context.legacy_stream and context.blocking_captures()
    require(not implicit, status=Status.STREAM_CAPTURE_IMPLICIT)
    put_int(result, 0 if stream.capture is None else 2 if stream.capture.invalidated else 1)


@call("cuStreamGetCaptureInfo", since=12030)
def capture_info(
    driver: Driver,
    handle: Pointer,
    status: Pointer,
    number: Pointer,
    graph: Pointer,
    dependencies: Pointer,
    edges: Pointer,
    count: Pointer,
) -> None:
    is_capturing(driver, handle, status)
    capture = driver.stream(handle).capture
    for result in (number, graph):
        put(result, capture.graph if capture else 0)
    for result in (dependencies, edges, count):
        put(result, 0)


@call("cuThreadExchangeStreamCaptureMode")
def exchange_mode(driver: Driver, mode: Pointer) -> None:
    previous = driver.thread.capture_mode
    (driver.thread.capture_mode,) = get_array(mode, 1, ctypes.c_int)
    put_int(mode, previous)


@call("cuGraphInstantiate", "cuGraphInstantiateWithFlags")
def instantiate(driver: Driver, result: Pointer, handle: Pointer) -> None:
    put(result, driver.add(Executable(tuple(driver.get(handle, Graph).work))))


@call("cuGraphInstantiateWithParams")
def instantiate_with(driver: Driver, result: Pointer, handle: Pointer, params: Pointer) -> None:
    instantiate(driver, result, handle)
    put_int(params + 24, 0)  # result_out


@call("cuUserObjectCreate")
def create_user_object(driver: Driver, result: Pointer) -> None:
    """These keep a graph's resources alive. Here they are never released, which is always safe."""
    put(result, driver.add(UserObject()))


@call("cuUserObjectRetain", "cuUserObjectRelease")
def count_user_object(driver: Driver, handle: Pointer) -> None:
    driver.get(handle, UserObject)


@call("cuGraphRetainUserObject", "cuGraphReleaseUserObject")
def attach_user_object(driver: Driver, graph: Pointer, handle: Pointer) -> None:
    driver.get(graph, Graph)
    driver.get(handle, UserObject)


@call("cuGraphUpload")
def upload(driver: Driver, handle: Pointer) -> None:
    driver.get(handle, Executable)


@call("cuGraphLaunch")
def launch(driver: Driver, handle: Pointer, stream: Pointer) -> None:
    executable, queue = driver.get(handle, Executable), driver.usable_stream(stream)
    for work in executable.work:
        driver.submit(queue, work)


@call("cuGraphDestroy")
def destroy_graph(driver: Driver, handle: Pointer) -> None:
    driver.remove(handle, Graph)


@call("cuGraphExecDestroy")
def destroy_executable(driver: Driver, handle: Pointer) -> None:
    driver.remove(handle, Executable)
