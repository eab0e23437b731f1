"""Noticing changes to what trials cannot copy: objects, files, globals and closure variables."""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
import pickle
import stat
import sys
import time
import zlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from rudatune.devices.arrays import adapter_for
from rudatune.tunable_set import SetSpec
from rudatune.tuning.effects.reach import Reach, is_a_wrapper
from rudatune.tuning.effects.reference_walk import walk_reference
from rudatune.values.kind import MutableContainer
from rudatune.values.kinds.buffers import RandomGenerator
from rudatune.values.objects import is_ours
from rudatune.values.registry import IMMUTABLE
from rudatune.values.spans import Span, host_values, overlapping, span_of
from rudatune.values.trees import Node, Tree

LONGEST_PATH = 4096
MAX_FOLDER_ENTRIES = 1000
FILE_CLOCK_TICK_NS = 20_000_000

_PATHS, _EXACT, _INEXACT = str | os.PathLike, int | bytes | frozenset, float | complex | np.generic

Marks = dict[str, object]  # by path: a value that differs after any change


class Watch:
    """Some values as they were when last read. Raises `TooLarge`."""

    def __init__(
        self,
        nodes: Callable[[], tuple[Reach, Iterator[Node]]],
        tree: Tree,
        stream: int | None,
        *,
        is_of_shared: bool,
    ) -> None:
        self._is_of_shared = is_of_shared
        self._nodes, self._tree, self._stream = nodes, tree, stream
        self._newest_file_ns = 0
        self.is_needed = False  # a run could change some of it
        self.unwatchable: list[Node] = []
        self.generators: dict[int, Any] = {}  # which can be rewound, so that a draw is no change
        self._marks = self._read()

    @staticmethod
    def of_what_is_shared(spec: SetSpec, tree: Tree, stream: int | None) -> Watch:
        """What trials on copies of the inputs in `tree` have in common with the caller."""
        return Watch(functools.partial(_shared_nodes, spec, tree), tree, stream, is_of_shared=True)

    @staticmethod
    def of_what_is_copied(tree: Tree, stream: int | None) -> Watch:
        """The caller's own data."""
        private = [each for each in tree.inputs if id(each) in tree.private]

        def nodes() -> tuple[Reach, Iterator[Node]]:
            reach = Reach()
            return reach, reach.of(private, "inputs")

        return Watch(nodes, tree, stream, is_of_shared=False)

    def changed(self) -> str | None:
        """The path of a value that has changed since the last call of this."""
        before, self._marks = self._marks, self._read()
        paths = itertools.chain(self._marks, before)
        changed = [path for path in paths if before.get(path) != self._marks.get(path)]
        # An argument says more than a global, and a part of it more than the whole.
        return max(changed, key=lambda path: (path.startswith("inputs"), len(path)), default=None)

    @property
    def has_arguments(self) -> bool:
        return any(path.startswith("inputs") for path in self._marks)

    def wait_for_the_file_clock(self) -> None:
        """A file that is rewritten within one tick of that clock keeps its time."""
        remaining = self._newest_file_ns + FILE_CLOCK_TICK_NS - time.time_ns()
        if 0 < remaining <= FILE_CLOCK_TICK_NS:
            time.sleep(remaining * 1e-9)

    def _read(self) -> Marks:
        reach, marks, opaque = Reach(), dict[str, object](), []
        try:
            reach, nodes = self._nodes()
            for node in nodes:
                if id(node.value) in reach.opaque:
                    opaque.append(node)
                elif (mark := self._mark(node, reach)) is not None:
                    marks[node.path] = marks.get(node.path), mark
        except RuntimeError as error:
            if "changed size" not in str(error):  # which another thread does to a dict
                raise
            marks["a dict that another thread changes"], self.is_needed = object(), True
        self.is_needed |= reach.assigns
        self.unwatchable = [node for node in opaque if reach.is_named(node.path)]
        return marks

    def _mark(self, node: Node, reach: Reach) -> object:
        path, value, kind, parts = node
        if isinstance(value, _EXACT):
            return value
        if isinstance(value, _PATHS):
            text, mark = str(value), self._file_mark(value)
            # A caller may give a new file any name, but an author's is more than one word.
            self.is_needed |= bool(mark) or path.startswith("inputs") or not text.isidentifier()
            return text, mark
        if isinstance(value, _INEXACT):
            return repr(value)
        if kind is None and not isinstance(value, IMMUTABLE) and (span := span_of(value)):
            return None if self._is_an_argument(path, span) else self._array_mark(span)
        if isinstance(kind, RandomGenerator) and self._is_of_shared:
            self.generators[id(value)] = value
            return None
        if parts is None:  # it was met before, or holds no result
            return type(value)
        if isinstance(value, IMMUTABLE) or is_a_wrapper(value):
            return None  # it only leads to other values
        self.is_needed |= not isinstance(value, tuple)
        if kind is None or (parts and isinstance(kind, MutableContainer)):
            # A new array in place of an equal one is a change too.
            stored = [part for _, part in parts if id(part) not in reach.made]
            return len(parts), _Identities(stored)
        if (torch := sys.modules.get("torch")) and isinstance(value, torch.Tensor):
            return value.requires_grad, None if value.is_inference() else _write_count(value)
        if not parts:  # a long run of scalars, or a random generator
            with contextlib.suppress(Exception):
                saved = [*value.items()] if isinstance(value, dict) else value
                return zlib.crc32(pickle.dumps(saved))
        return len(parts)

    def _is_an_argument(self, path: str, span: Span) -> bool:
        """A callback may capture the call's own arrays, as a Triton grid does to read a size."""
        if not path.startswith("inputs") or not ("__closure__" in path or "__globals__" in path):
            return False
        spans = filter(None, (span_of(node.value) for node in self._tree.nodes.values()))
        return any(span in group and len(group) > 1 for group in overlapping([span, *spans]))

    def _array_mark(self, span: Span) -> object:
        array, torch = span.array, sys.modules.get("torch")
        if isinstance(array, np.ndarray) and _is_read_only(array):
            owner = array
            while isinstance(base := getattr(owner, "base", None), np.ndarray):
                owner = base
            if _is_read_only(owner):  # as a mapped file that is larger than memory may be
                return None
            # pandas gives out such views of memory that it still writes. A broadcast may be huge.
            span = span_of(min(array, owner, key=lambda each: each.nbytes)) or span
        self.is_needed = True
        if torch and isinstance(array, torch.Tensor) and not array.is_cpu:
            return span.shape, int(array.flatten().contiguous().view(torch.uint8).sum())
        values = np.ascontiguousarray(host_values(span, self._stream))
        return span.shape, zlib.crc32(values.reshape(-1).view(np.uint8).data)

    def _file_mark(self, path: Any) -> object:
        """Any string may name a file, also one that the call is about to create."""
        if isinstance(path, str) and (len(path) > LONGEST_PATH or path in (".", "/")):
            return None
        try:
            found = [os.stat(path)]  # noqa: PTH116 - most strings are no paths
            if stat.S_ISDIR(found[0].st_mode):
                with os.scandir(path) as entries:
                    found += [e.stat() for e in itertools.islice(entries, MAX_FOLDER_ENTRIES)]
        except (OSError, ValueError):
            return None
        self._newest_file_ns = max(self._newest_file_ns, *(each.st_mtime_ns for each in found))
        return [(each.st_ino, each.st_size, each.st_mtime_ns) for each in found]


def _shared_nodes(spec: SetSpec, tree: Tree) -> tuple[Reach, Iterator[Node]]:
    reach, named = walk_reference(spec.reference.fn, {*map(id, tree.inputs)} - tree.private)
    return reach, itertools.chain(named, _argument_nodes(tree, reach))


def _argument_nodes(tree: Tree, reach: Reach) -> Iterator[Node]:
    within_ours: tuple[str, ...] = ()
    for path, value, kind, _ in tree.nodes.values():
        if id(value) not in tree.private or path.startswith(within_ours):
            continue
        if is_ours(type(value)) and kind is not None:
            within_ours = (f"{path}.", f"{path}[")
        elif kind is not None:
            yield from reach.of_methods(value, path)
        elif not isinstance(value, int | float | None) and adapter_for(value) is None:
            yield from reach.of(value, path)


def _is_read_only(array: Any) -> bool:
    return bool(array.__array_interface__["data"][1])


def _write_count(tensor: Any) -> int:
    """A write that changes no value still adds to the tensor's history."""
    from rudatune.torch_internals import write_count

    return write_count(tensor)


class _Identities(list[object]):
    """Equal for the same objects. It keeps them alive, so that no others take their ids."""

    __slots__ = ()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identities) and [*map(id, self)] == [*map(id, other)]
