"""The driver's state.

Work runs when it is submitted. Only its time is asynchronous: each stream has a clock in
nanoseconds, which the work moves on and which events read.
"""

from __future__ import annotations

import itertools
import threading
from collections.abc import Callable
from typing import TypeVar

import attrs

from rudatune.emulator.architectures import Architecture
from rudatune.emulator.driver.calls import DriverError, Status, require
from rudatune.emulator.machine.launch import STEP_LIMIT
from rudatune.emulator.machine.memory import GlobalMemory
from rudatune.emulator.reports import Counters, Fault

Object = TypeVar("Object")
Work = Callable[[], int]  # does it, and returns the nanoseconds that it took

GLOBAL_MODE, THREAD_MODE, RELAXED_MODE = range(3)  # of stream capture


@attrs.define(eq=False)
class Capture:
    """A stream capture in progress."""

    origin: Stream
    mode: int
    thread: int
    graph: int  # its handle
    work: list[Work]
    invalidated: bool = False

    def refuse(self, status: Status = Status.STREAM_CAPTURE_UNSUPPORTED) -> DriverError:
        self.invalidated = True
        return DriverError(status)


@attrs.define(eq=False)
class Stream:
    """A `CUstream`. `time` is when its last work ends, in nanoseconds."""

    context: Context
    blocking: bool = False  # synchronises with the legacy default stream
    priority: int = 0
    time: int = 0
    capture: Capture | None = None


class Context:
    """The primary context of one device. There are no others."""

    def __init__(self, device: int) -> None:
        self.device = device
        self.handle = 0
        self.is_active = False  # from its first retain on; a release changes nothing
        self.lost: Status | None = None  # after a fault, every call fails with this
        self.peers: set[int] = set()
        self.earliest_start = 0  # of any stream's work, after a wait of the whole context
        self.orphaned_until = 0  # when the work of destroyed streams ends
        self.legacy_stream = Stream(self)
        self.per_thread_stream = Stream(self, blocking=True)
        self.streams = [self.legacy_stream, self.per_thread_stream]

    def check(self) -> Context:
        if self.lost:
            raise DriverError(self.lost)
        return self

    def blocking_captures(self) -> list[Capture]:
        return [x.capture for x in self.streams if x.blocking and x.capture]


class _ThreadState(threading.local):
    def __init__(self) -> None:
        self.contexts: list[Context] = []
        self.capture_mode = GLOBAL_MODE


class Driver:
    """The state of the emulated driver: its devices, their memory, and every open handle."""

    def __init__(self, arch: Architecture, devices: int, check_races: bool, version: int) -> None:
        self.arch = arch
        self.version = version  # as cuDriverGetVersion gives it: 13010 is CUDA 13.1
        self.check_races = check_races
        self.step_limit = STEP_LIMIT
        self.initialised_in: int | None = None  # the id of the process that called cuInit
        self.memory = GlobalMemory()
        self.thread = _ThreadState()
        self.host_time = 0
        self.faults: list[Fault] = []
        self.counters: list[Counters] = []  # one for each `counting` block that is open
        self._objects: dict[int, object] = {}
        self._handles = itertools.count(0x10000, 0x10)
        self.contexts = [Context(device) for device in range(devices)]
        for context in self.contexts:
            context.handle = self.add(context)
        self.default_pools: dict[int, int] = {}

    # Handles

    def add(self, target: object) -> int:
        handle = next(self._handles)
        self._objects[handle] = target
        return handle

    def get(self, handle: int, kind: type[Object]) -> Object:
        target = self._objects.get(handle)
        if not isinstance(target, kind):
            raise DriverError(Status.INVALID_CONTEXT if kind is Context else Status.INVALID_HANDLE)
        return target

    def remove(self, handle: int, kind: type[Object]) -> Object:
        target = self.get(handle, kind)
        del self._objects[handle]
        return target

    # Contexts

    def device(self, ordinal: int) -> Context:
        require(0 <= ordinal < len(self.contexts), status=Status.INVALID_DEVICE)
        return self.contexts[ordinal]

    def current(self) -> Context:
        require(self.thread.contexts, status=Status.INVALID_CONTEXT)
        return self.thread.contexts[-1]

    # Streams

    def stream(self, handle: int) -> Stream:
        if handle in (0, 1):
            return self.current().legacy_stream
        return self.current().per_thread_stream if handle == 2 else self.get(handle, Stream)

    def usable_stream(self, handle: int) -> Stream:
        stream = self.stream(handle)
        context = stream.context.check()
        if stream is context.legacy_stream:
            for capture in context.blocking_captures():
                raise capture.refuse(Status.STREAM_CAPTURE_IMPLICIT)
        if stream.capture and stream.capture.invalidated:
            raise DriverError(Status.STREAM_CAPTURE_INVALIDATED)
        return stream

    def submit(self, stream: Stream, work: Work) -> None:
        if stream.capture:
            stream.capture.work.append(work)
        else:
            stream.time = self.start_time(stream) + work()

    def start_time(self, stream: Stream) -> int:
        """When work that is submitted now would begin."""
        context = stream.context
        if stream is context.legacy_stream:
            others = [x for x in context.streams if x.blocking]
        else:
            others = [context.legacy_stream] if stream.blocking else []
        return max(self.host_time, context.earliest_start, stream.time, *(x.time for x in others))

    def wait_for(self, stream: Stream) -> None:
        if stream.capture:
            raise stream.capture.refuse()
        self.host_time = self.start_time(stream)
        stream.context.check()

    def refuse_during_capture(self) -> None:
        """For calls that a graph could not replay, such as a plain allocation."""
        mode, thread = self.thread.capture_mode, threading.get_ident()
        for context in self.contexts:
            for capture in (x.capture for x in context.streams if x.capture):
                own = capture.thread == thread and RELAXED_MODE not in (mode, capture.mode)
                if own or mode == capture.mode == GLOBAL_MODE:
                    raise capture.refuse()
