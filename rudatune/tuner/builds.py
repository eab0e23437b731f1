"""What `init_for_device` has built: once per device, function and arguments."""

from __future__ import annotations

import contextlib
import dis
import functools
import os
import threading
from collections.abc import Callable, Hashable
from types import CodeType, FunctionType, MethodType
from typing import Any

from rudatune.devices import Device
from rudatune.offline.recording.recorder import note_build

MAX_BUILDS = 4096
_MAX_DEPTH = 8


class Builds:
    """A cache of one tuner's builds. Threads that ask for the same one wait for a single build."""

    def __init__(self) -> None:
        self._built: dict[Hashable, Any] = {}
        self._locks: dict[Hashable, threading.RLock] = {}

    def get(self, device: Device, build: Callable[..., Any], args: tuple[Any, ...]) -> Any:
        name = (device, _identify(build, 0), _identify(args, 0))
        try:
            return self._built[name]
        except KeyError:
            pass
        # A list or a dict is the same argument if it is the same object, or else an equal one.
        by_value = (device, _identify(build, 0, True), _identify(args, 0, True))
        with contextlib.suppress(KeyError):
            return self._built[by_value]
        lock_name = (os.getpid(), by_value)  # a forked child must not wait for its parent's thread
        try:
            with self._locks.setdefault(lock_name, threading.RLock()):
                if by_value in self._built:
                    return self._built[by_value]
                built = self._built[name] = self._built[by_value] = build(device, *args)
                note_build(built, build, args)
        finally:
            self._locks.pop(lock_name, None)
        while len(self._built) > MAX_BUILDS:  # arguments that never repeat must not fill memory
            self._built.pop(next(iter(self._built)), None)
        return built


class _ByIdentity:
    """Stands for an unhashable object, and keeps it alive so that its id stays its own."""

    def __init__(self, value: object) -> None:
        self._value = value

    def __hash__(self) -> int:
        return id(self._value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _ByIdentity) and other._value is self._value


def _identify(value: Any, depth: int, by_value: bool = False) -> object:
    """Equal for two lambdas or partials made by the same line from the same values."""
    parts: list[Any] | None = None
    if isinstance(value, tuple):
        parts = list(value)
    elif by_value and type(value) in (list, dict) and value:  # an empty one is there to be filled
        parts = list(value.items() if isinstance(value, dict) else value)
    elif isinstance(value, functools.partial):
        parts = [value.func, value.args, tuple(sorted(value.keywords.items()))]
    elif isinstance(value, MethodType):
        parts = [value.__func__, value.__self__]
    elif isinstance(value, FunctionType) and "<" in value.__code__.co_qualname:
        keywords = tuple(sorted((value.__kwdefaults__ or {}).items()))
        parts = [value.__code__, value.__globals__, value.__defaults__, keywords, *_captured(value)]
        by_value = False  # a captured list may be state that the built set goes on using
    if parts is not None and depth < _MAX_DEPTH:
        return type(value), *[_identify(part, depth + 1, by_value) for part in parts]
    try:
        hash(value)
    except TypeError:
        return _ByIdentity(value)
    return type(value), value


def _captured(function: FunctionType) -> list[Any]:
    values = []
    assigned = _assigned_names(function.__code__)
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        try:
            # What the function itself assigns is its state, not its argument.
            values.append(_ByIdentity(cell) if name in assigned else cell.cell_contents)
        except ValueError:  # not assigned yet
            values.append(None)
    return values


@functools.lru_cache(maxsize=256)
def _assigned_names(code: CodeType) -> frozenset[str]:
    stores = (step for step in dis.get_instructions(code) if step.opname == "STORE_DEREF")
    return frozenset(step.argval for step in stores)
