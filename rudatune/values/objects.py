"""Objects that have no kind: which of them hold no result, and how to look inside the others."""

from __future__ import annotations

import copyreg
import functools
import logging
import struct
import sys
import threading
from collections.abc import Callable
from pathlib import PurePath
from types import BuiltinFunctionType, ModuleType
from typing import Any

from rudatune.devices import Device
from rudatune.values.kind import Parts
from rudatune.values.kinds.containers import Numbers, Scalars

_IMMUTABLE_TYPE_FLAG = 1 << 8  # of a class that is written in C
# Locks and pools; then the compilers, whose objects are compiled functions, streams and devices.
_MODULES_WITHOUT_RESULTS = (
    *("threading", "_thread", "multiprocessing.synchronize", "multiprocessing.pool", "filelock"),
    *("concurrent.futures.thread", "concurrent.futures.process", "asyncio.locks", "_contextvars"),
    *("numba", "triton", "jax", "jaxlib", "cuda", "cupy.cuda", "ctypes", "typing"),
)
_TORCH_TYPES_WITHOUT_RESULTS = ("device", "dtype", "layout", "memory_format", "Stream", "Event")
_MODULE_TABLES = ("_parameters", "_buffers", "_modules")


def _by_class(test: Callable[[type], bool]) -> Callable[[type], bool]:
    return functools.lru_cache(maxsize=1024)(test)


@_by_class
def is_ours(cls: type) -> bool:
    """This package's own objects, such as a tuner, hold none of the caller's results."""
    return cls.__module__.startswith("rudatune.") and not issubclass(cls, Numbers | Scalars)


@_by_class
def holds_no_result(cls: type) -> bool:
    """Whether it is a logger, a lock, a pool, a stream, a device, a path or a compiled function."""
    if hasattr(cls, "__cuda_stream__") or is_ours(cls):
        return True
    if issubclass(cls, threading.local):
        return False
    if issubclass(
        cls, Device | logging.Logger | logging.LoggerAdapter | struct.Struct | PurePath | ModuleType
    ):
        return True
    if (torch := sys.modules.get("torch")) is not None and any(
        issubclass(cls, getattr(torch, name)) for name in _TORCH_TYPES_WITHOUT_RESULTS
    ):
        return True
    return any(f"{cls.__module__}.".startswith(f"{name}.") for name in _MODULES_WITHOUT_RESULTS)


def attributes_of(value: Any) -> dict[str, Any]:
    """Those that it stores, slots included. No property or `__getattr__` runs."""
    if isinstance(value, threading.local):
        return dict(vars(value))
    try:
        state: Any = object.__getstate__(value)
    except TypeError:
        return {}
    found = {**(state[0] or {}), **state[1]} if isinstance(state, tuple) else dict(state or {})
    if _MODULE_TABLES[0] in found:  # a PyTorch module, which keeps these attributes in tables
        for table in _MODULE_TABLES:
            found.update(found.pop(table, ()))
    return found


@_by_class
def has_hidden_state(cls: type) -> bool:
    """Whether a class is written in C, so that its attributes may not be all of its state."""
    return not issubclass(cls, threading.local) and any(
        base.__flags__ & _IMMUTABLE_TYPE_FLAG
        or isinstance(vars(base).get("__new__"), BuiltinFunctionType)
        for base in cls.__mro__[:-1]
        if base.__module__ != "typing"
    )


def pickled_parts(value: Any) -> Parts | None:
    """What `pickle` would save of it. `None` if pickling cannot see its state."""
    try:
        reduce = copyreg.dispatch_table.get(type(value))
        reduced: Any = reduce(value) if reduce else value.__reduce_ex__(4)
    except Exception:
        return None
    if isinstance(reduced, str):  # a global, such as a ufunc
        return [(".__name__", reduced)]
    _, arguments, state, items, pairs = [*reduced, None, None, None][:5]
    if isinstance(state, tuple) and len(state) == 2 and isinstance(state[1], dict):  # with slots
        state = {**state[0], **state[1]} if isinstance(state[0], dict) else state[1]
    named = state if isinstance(state, dict) else {"__getstate__()": state}
    rest = [arguments, list(items or ()), dict(pairs or ())]
    return [*((f".{label}", part) for label, part in named.items()), (".__reduce__()", rest)]
