"""Python's buffers, random generators, and NumPy's arrays that are more than their bytes."""

from __future__ import annotations

import array
import copy
import ctypes
import io
import mmap
import queue
import random
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np

from rudatune.values.kind import UNCOPYABLE, Kind, MutableContainer, Parts


class _Buffer(Kind):
    def build(self, like: Any, parts: list[Any]) -> Any:
        return copy.copy(like)

    def contents(self, value: Any) -> Parts:
        if isinstance(value, io.BytesIO | io.StringIO):
            return [(".getvalue()", value.getvalue()), (".tell()", value.tell())]
        is_text = getattr(value, "typecode", "") in ("u", "w")
        # A copy, since a buffer cannot be resized while an array views it.
        return [("[:]", value.tounicode() if is_text else np.array(value))]

    def outline(self, value: Any) -> Any:
        return (value.typecode, np.array(value)) if isinstance(value, array.array) else None

    def make_up(self, cls: type, outline: Any) -> Any:
        return array.array(outline[0], outline[1].tobytes())


class _Ctypes(Kind):
    def build(self, like: Any, parts: list[Any]) -> Any:
        return type(like).from_buffer_copy(like)

    def contents(self, value: Any) -> Parts:
        if isinstance(value, ctypes.Structure | ctypes.Union):
            return [(f".{name}", getattr(value, name)) for name, *_ in value._fields_]
        return [("[:]", value[:])] if isinstance(value, ctypes.Array) else [(".value", value.value)]


class _MemoryView(Kind):
    """Its memory is copied as an array's is, so what overlapped with it still does."""

    is_array = True

    def is_mutable(self, value: Any) -> bool:
        return False

    def parts(self, value: Any) -> Parts:
        return [("[:]", np.asarray(value))]

    def build(self, like: Any, parts: list[Any]) -> Any:
        return memoryview(parts[0])

    def outline(self, value: Any) -> Any:
        return np.asarray(value)

    def make_up(self, cls: type, outline: Any) -> Any:
        return memoryview(outline)


class RandomGenerator(Kind):
    """Copied, so that the caller's own draws the same numbers after a cold call and a warm one."""

    is_copied_if_read_only = True

    def contents(self, value: Any) -> Parts:
        return []


class _Masked(Kind):
    def contents(self, value: Any) -> Parts:
        return [(".mask", np.ma.getmaskarray(value)), (".data", value.filled(0))]

    def outline(self, value: Any) -> Any:
        return value.data, np.ma.getmaskarray(value)

    def make_up(self, cls: type, outline: Any) -> Any:
        return np.ma.MaskedArray(*outline)


class _ObjectArray(MutableContainer):
    def parts(self, value: Any) -> Parts:
        return [(".flat", list(value.flat))] if value.dtype == object else []

    def empty_copy(self, like: Any) -> Any:
        return like.copy("K") if like.dtype == object else copy.deepcopy(like)

    def fill(self, container: Any, parts: list[Any]) -> None:
        for items in parts:
            container[...] = np.fromiter(items, object, container.size).reshape(container.shape)

    def contents(self, value: Any) -> Parts:
        return [(".shape", value.shape), (".flat", value.ravel().tolist())]


OBJECT_ARRAY = _ObjectArray()
_SIMPLE_CTYPE = ctypes.c_int.__base__
_BY_BASE: list[tuple[Any, Kind | None]] = [
    ((bytearray, array.array, io.BytesIO, io.StringIO), _Buffer()),
    (memoryview, _MemoryView()),
    ((random.SystemRandom, ctypes.c_void_p), None),  # it has no state; it is a handle
    (random.Random, RandomGenerator()),
    ((ctypes.Array, ctypes.Structure, ctypes.Union, _SIMPLE_CTYPE), _Ctypes()),
    ((Iterator, mmap.mmap, queue.Queue, queue.SimpleQueue, ctypes._Pointer), UNCOPYABLE),  # noqa: TID251
]


def kind_of_class(cls: type) -> Kind | None:
    # These two are named only here, since NumPy imports their modules when they are first named.
    if "numpy.ma" in sys.modules and issubclass(cls, np.ma.MaskedArray):
        return _Masked()
    if issubclass(cls, np.random.Generator | np.random.RandomState | np.random.BitGenerator):
        return RandomGenerator()
    return next((kind for bases, kind in _BY_BASE if issubclass(cls, bases)), None)
