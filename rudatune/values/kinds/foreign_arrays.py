"""Arrays of libraries that have no adapter, known only by the protocols that they follow."""

from __future__ import annotations

import contextlib
from typing import Any

import numpy as np

from rudatune.devices.arrays import foreign_gpu_view
from rudatune.values.kind import UNCOPYABLE, Access, Incomparable, Kind, Parts
from rudatune.values.kinds.containers import Attributes
from rudatune.values.spans import span_of

_CUDA, _HOST = "__cuda_array_interface__", "__array_interface__"


def view_of(value: Any, *, wait: bool = True) -> Any:
    """The same memory, as an array of Numba or NumPy."""
    return np.asarray(value) if (view := foreign_gpu_view(value, wait=wait)) is None else view


class _Foreign(Kind):
    """Trials run on the caller's own array, whose bytes are put back after each."""

    access = Access.RESTORED

    def is_mutable(self, value: Any) -> bool:
        return False

    def contents(self, value: Any) -> Parts:
        return [("[:]", view_of(value))]


class _Wrapper(Attributes):
    """One of its attributes is an array that we can copy, and that holds all of its memory."""

    def contents(self, value: Any) -> Parts:
        return [("[:]", view_of(value))]


class _Exported(Kind):
    """Its interface gives a copy of its data, as that of a PIL image does."""

    def contents(self, value: Any) -> Parts:
        return [("[:]", np.array(value))]


class _Convertible(Kind):
    """`np.asarray` reads it, and there is no telling how to copy it."""

    access = Access.UNCOPYABLE

    def is_mutable(self, value: Any) -> bool:
        return False

    def contents(self, value: Any) -> Parts:
        try:
            return [("[:]", np.asarray(value))]
        except Exception:
            raise Incomparable(f"a {type(value).__name__}") from None


_FOREIGN, _WRAPPER, _EXPORTED, _CONVERTIBLE = _Foreign(), _Wrapper(), _Exported(), _Convertible()


def kind_of(value: Any) -> Kind | None:
    """`None` if it is no array. Nothing is asked of a `__getattr__`, which may do anything."""
    cls, stored = type(value), vars(value) if type(value).__dictoffset__ else {}
    for protocol in (_CUDA, _HOST):
        if protocol in stored or hasattr(cls, protocol):
            # A library refuses the protocol that does not fit where its array is, in its own way.
            with contextlib.suppress(Exception):
                return _kind_by_interface(value, getattr(value, protocol), stored)
    if hasattr(cls, "__array__"):
        return _CONVERTIBLE
    is_an_array = any(name in stored or hasattr(cls, name) for name in (_CUDA, _HOST, "__dlpack__"))
    return UNCOPYABLE if is_an_array else None


def _kind_by_interface(value: Any, interface: dict[str, Any], stored: dict[str, Any]) -> Kind:
    if not isinstance(interface.get("data"), tuple):
        return _EXPORTED if hasattr(value, "__setstate__") else _CONVERTIBLE
    if (own := span_of(view_of(value, wait=False))) is None:
        return _CONVERTIBLE
    # A copy of an object that also keeps the bare address would still point to the caller's data.
    keeps_address = any(
        isinstance(part, dict) or (type(part) is int and part == own.address)
        for part in stored.values()
    )
    spans = filter(None, map(span_of, stored.values()))
    wraps_an_array = any(span.low <= own.low and own.high <= span.high for span in spans)
    is_rebuildable = wraps_an_array and not keeps_address and not hasattr(type(value), "__del__")
    return _WRAPPER if is_rebuildable else _FOREIGN
