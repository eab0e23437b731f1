"""The `record` setting: writing down each miss, for `rudatune tune FILE` to tune later."""

from __future__ import annotations

import os
import threading
import weakref
from collections.abc import Callable
from pathlib import Path
from types import FunctionType
from typing import Any

from rudatune.devices import Device
from rudatune.log import WarnOnce
from rudatune.offline.recording.input_description import describe_inputs, name_of
from rudatune.results.request import Request
from rudatune.store.key_format import describe_key
from rudatune.store.misses import Miss, MissFile
from rudatune.tunable_set import AnySet, TunableSet
from rudatune.values.kinds import containers

_MOST_CANDIDATES = 50  # enough to tell one set from another

_builders: weakref.WeakKeyDictionary[AnySet, tuple[str, tuple[Any, ...]]] = (
    weakref.WeakKeyDictionary()
)
_files: dict[Path, MissFile] = {}
_warn = WarnOnce()
_lock = threading.Lock()


def note_build(built: object, build: Callable[..., Any], args: tuple[Any, ...]) -> None:
    """Remember what made a set, so that a recorded miss can say how to make it again."""
    if isinstance(build, FunctionType) and "<" not in build.__qualname__:
        for tunables in sets_in(built):
            _builders[tunables] = name_of(build), args


def sets_in(value: object) -> list[AnySet]:
    """The value itself if it is a set, or the sets that it holds directly."""
    kind = containers.kind_of_class(type(value))
    parts = [value, *(part for _, part in (kind.parts(value) if kind else ()))]
    return [part for part in parts if isinstance(part, TunableSet)]


def record_miss(request: Request) -> None:
    """Never fails the call: an error is one warning."""
    if (path := request.settings.record) is None:
        return
    try:
        miss = _miss_of(request)
        with _lock:
            if path not in _files:
                _files[path] = MissFile(path)
            _files[path].add(miss)
    except Exception as error:  # also from the odd objects that inputs may hold
        _warn((path, type(error)), f"cannot record {request} in {path}: {error}")


def _miss_of(request: Request) -> Miss:
    address, device = request.address, request.device
    builder, args = _builders.get(request.tunables, ("", ()))
    return Miss(
        tuner=address.tuner,
        version=address.version,
        set_name=address.set_name,
        device=device.kind if type(device) is Device else str(device),
        threads=request.settings.threads if device.kind == "cpu" else None,
        key=address.key,
        key_text=describe_key(request.key),
        candidates=tuple(request.spec.members)[:_MOST_CANDIDATES],
        builder=builder,
        builder_args=describe_inputs(args),
        inputs=describe_inputs(request.inputs, request.stream),
    )


def _forget_after_fork() -> None:
    global _lock
    _lock = threading.Lock()
    _files.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_after_fork)
