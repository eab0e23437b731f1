"""Noticing that trials change an input of unknown type, which is not copied."""

from __future__ import annotations

import contextlib
import itertools
import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from rudatune.devices import Device
from rudatune.values.kind import Kind, Parts
from rudatune.values.registry import IMMUTABLE
from rudatune.values.spans import span_of
from rudatune.values.trees import TooLarge, Tree, outer_parts, walk

MAX_WATCHED_VALUES = 10_000  # of one object
MAX_WATCHED_ELEMENTS = 1 << 16  # of one array, spread over it


class SharedObjects:
    """The objects that pass through to the trials, with a fingerprint of their attributes."""

    def __init__(self, tree: Tree) -> None:
        self._watched = [
            (node.path, node.value, list(_fingerprint(node.value)))
            for node in tree.nodes.values()
            if id(node.value) in tree.private and node.kind is None and _is_object(node.value)
        ]

    def changed(self) -> str | None:
        """The first attribute that is not as it was, as in `inputs[0].count`."""
        for path, value, before in self._watched:
            for old, new in itertools.zip_longest(before, _fingerprint(value)):
                if old != new:
                    return path + (new or old)[0]
        return None


def _is_object(value: Any) -> bool:
    return not isinstance(value, (*IMMUTABLE, np.ndarray, Device)) and span_of(value) is None


def _fingerprint(root: Any) -> Iterator[tuple[str, object]]:
    opened = set()

    def attributes(value: Any, kind: Kind | None) -> Parts | None:
        if kind is not None or not _is_object(value) or id(value) in opened:
            return outer_parts(value, kind)
        opened.add(id(value))
        state: Any = object.__getstate__(value)
        stored = [part or {} for part in (state if isinstance(state, tuple) else [state])]
        return [(f".{name}", part) for each in stored for name, part in each.items()]

    with contextlib.suppress(TooLarge, TypeError):
        for node in itertools.islice(walk(root, "", attributes), MAX_WATCHED_VALUES):
            yield node.path, _mark(node.value, node.parts)


def _mark(value: Any, parts: Parts | None) -> object:
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        return zlib.crc32(value.flat[:: value.size // MAX_WATCHED_ELEMENTS + 1].tobytes())
    if isinstance(value, int | str | bytes):
        return value
    if isinstance(value, float | complex | np.generic):
        return repr(value)
    if isinstance(value, list | dict | set | bytearray):
        return len(value), None if parts else repr(value)
    if hasattr(value, "is_inference") and not value.is_inference():
        from rudatune.torch_internals import write_count

        return id(value), write_count(value)
    return id(value) if parts is None else None
