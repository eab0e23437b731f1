"""Inputs and results as a flat table of what is compared: arrays, scalars and structure."""

from __future__ import annotations

import contextlib
import copy
import functools
from collections.abc import Collection, Iterator
from typing import Any

import attrs
import numpy as np
from numpy.typing import NDArray

from rudatune.store.key_format import compares_by_identity
from rudatune.values.floats import Format, decode, format_of, native_name
from rudatune.values.kind import Incomparable, Kind, Parts
from rudatune.values.kinds.containers import Numbers, Scalars
from rudatune.values.objects import pickled_parts
from rudatune.values.registry import IMMUTABLE
from rudatune.values.spans import Span, host_values, span_of
from rudatune.values.trees import walk

PYTHON = "Python"  # the library of a long sequence of numbers
_CHUNK = 1 << 15


@attrs.frozen(eq=False)
class ArrayValue:
    """An array of any library, with its elements on the host."""

    library: str
    dtype_name: str
    values: NDArray[Any]
    span: Span | None  # keeps viewed memory alive; None in a snapshot

    @property
    def format(self) -> Format | None:
        return format_of(self.dtype_name)

    def chunks(self) -> Iterator[NDArray[Any]]:
        """Pieces small enough for the cache, in a type that NumPy computes in quickly."""
        return (piece for (piece,) in paired_chunks(self))

    @functools.cached_property
    def largest(self) -> float:
        """The largest finite magnitude of a float array."""
        largest = 0.0
        for piece in self.chunks():
            sizes = np.abs(piece)
            if not np.isfinite(top := sizes.max()):
                top = sizes.max(initial=0, where=np.isfinite(sizes))
            largest = max(largest, float(top))
        return largest


def paired_chunks(*arrays: ArrayValue) -> Iterator[list[NDArray[Any]]]:
    """The same pieces of arrays of one shape, in C order."""
    if 0 < arrays[0].values.size <= _CHUNK:
        yield [decode(each.values.reshape(-1), each.dtype_name) for each in arrays]
        return
    flags: Any = ["external_loop", "buffered", "zerosize_ok", "refs_ok"]
    for pieces in np.nditer([each.values for each in arrays], flags, order="C", buffersize=_CHUNK):
        listed: Any = [pieces] if len(arrays) == 1 else pieces
        yield [decode(piece, each.dtype_name) for piece, each in zip(listed, arrays, strict=True)]


@attrs.frozen
class Container:
    """What is compared of a container itself. Its parts have paths of their own."""

    name: str
    length: int
    # An object that has its own `==`. If that holds, its parts are not looked at.
    equatable: Any = attrs.field(default=None, eq=False)


Contents = dict[str, Any]  # by path: an ArrayValue, a Container, an Incomparable, or a leaf


def contents_of(root: Any, name: str, stream: int | None, known: Collection[int] = ()) -> Contents:
    """An object of unknown type is taken apart as `pickle` would. Raises `TooLarge`.

    Those whose ids are `known` are not: they are inputs, which all runs share.
    """
    found: Contents = {}
    opened: dict[int, Any] = {}
    incomparable: dict[int, Incomparable] = {}

    def expand(value: Any, kind: Kind | None) -> Parts | None:
        if isinstance(value, Scalars):
            return None
        if kind is not None:
            try:
                return kind.contents(value)
            except Incomparable as error:
                incomparable[id(value)] = Incomparable(str(error))
                return None
        if isinstance(value, np.ndarray):
            return [(f"[{field!r}]", value[field]) for field in value.dtype.names or ()] or None
        if isinstance(value, IMMUTABLE) or id(value) in known or span_of(value):
            return None
        if id(value) in opened:
            return []
        opened[id(value)] = value
        return pickled_parts(value)

    for path, value, kind, parts in walk(root, name, expand):
        if parts and parts[0][0] == "":
            continue
        if parts is not None:
            is_equatable = kind is None and id(value) in opened and not compares_by_identity(value)
            label = "tuple" if isinstance(value, tuple) else type(value).__name__
            length = len(value) if isinstance(value, tuple | list | dict) else len(parts)
            found[path] = Container(label, length, value if is_equatable else None)
        elif kind is None and (span := span_of(value)):
            where = f"{span.adapter.library} on {span.adapter.place(value)}"
            where = PYTHON if isinstance(value, Numbers) else where
            values = host_values(span, stream)
            found[path] = ArrayValue(where, native_name(span.dtype_name), values, span)
        else:
            is_unknown = id(value) in incomparable and id(value) not in known
            found[path] = incomparable.pop(id(value)) if is_unknown else value
    return found


def snapshot(contents: Contents) -> Contents:
    """`contents` with memory of its own, which no later run can change."""
    kept = dict(contents)
    for path, value in contents.items():
        if isinstance(value, ArrayValue):
            kept[path] = attrs.evolve(value, values=value.values.copy(), span=None)
        elif isinstance(value, Container) and value.equatable is not None:
            kept[path] = Container(value.name, value.length)
            with contextlib.suppress(Exception):
                kept[path] = attrs.evolve(value, equatable=copy.deepcopy(value.equatable))
    return kept
