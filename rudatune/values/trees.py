"""Walking the values that inputs and results consist of, and rebuilding them around copies."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple

from rudatune.values.kind import Kind, MutableContainer, Parts
from rudatune.values.registry import kind_of

MAX_DEPTH = 100
MAX_VALUES = 5_000_000


class TooLarge(ValueError):
    """A value is beyond `MAX_DEPTH` or `MAX_VALUES`."""


class Node(NamedTuple):
    path: str
    value: Any
    kind: Kind | None
    parts: Parts | None  # `None` if the walk does not look inside


def all_parts(value: Any, kind: Kind | None) -> Parts | None:
    return None if kind is None else kind.parts(value)


def outer_parts(value: Any, kind: Kind | None) -> Parts | None:
    """For a walk that ends at the arrays, and runs none of their libraries' code."""
    return None if kind is None or kind.is_array else kind.parts(value)


def walk(
    root: Any, name: str, expand: Callable[[Any, Kind | None], Parts | None] = all_parts
) -> Iterator[Node]:
    """`root` and all that is in it, each container before its parts. Raises `TooLarge`."""
    pending: list[tuple[str, Any, tuple[Any, ...]]] = [(name, root, ())]
    count = 0
    while pending:
        path, value, ancestors = pending.pop()
        parts = expand(value, kind := kind_of(value))
        yield Node(path, value, kind, parts)
        if not parts or any(value is ancestor for ancestor in ancestors):
            continue
        count += len(parts)
        if len(ancestors) >= MAX_DEPTH:
            raise TooLarge(f"{name} is nested more than {MAX_DEPTH} deep")
        if count > MAX_VALUES:
            raise TooLarge(f"{name} holds more than {MAX_VALUES:,} values: pass an array")
        ancestors += (value,)
        pending += [(path + label, part, ancestors) for label, part in reversed(parts)]


class Tree:
    """A call's inputs, taken apart once so that they can be rebuilt many times.

    A value is *private* unless it is only within inputs at the `shared` positions.
    """

    def __init__(self, inputs: tuple[Any, ...], shared: Collection[int]) -> None:
        self.inputs = inputs
        self.nodes: dict[int, Node] = {}  # by the value's id, under its first path
        self.private: set[int] = set()
        self.latest: dict[int, Any] = {}  # by the original's id, what the last `rebuild` made of it
        for position, argument in enumerate(inputs):
            for node in walk(argument, f"inputs[{position}]", self._parts_once):
                self.nodes.setdefault(id(node.value), node)
                if position not in shared:
                    self.private.add(id(node.value))
        self.has_mutable_copies = any(
            id(node.value) in self.private and self._is_copied(node) for node in self.nodes.values()
        )

    def rebuild(self, leaves: dict[int, Any]) -> tuple[Any, ...]:
        """The inputs, with these `leaves` by the id of the originals. Sharing is kept."""
        self.latest = dict(leaves)
        return tuple(self._rebuild(argument, self.latest) for argument in self.inputs)

    def _parts_once(self, value: Any, kind: Kind | None) -> Parts | None:
        """Some parts are made when they are asked for, and ids must stay the same."""
        return self.nodes[id(value)].parts if id(value) in self.nodes else all_parts(value, kind)

    def _is_copied(self, node: Node) -> bool:
        if node.kind is None or not node.kind.is_mutable(node.value):
            return False
        return id(node.value) in self.private or node.kind.is_copied_if_read_only

    def _rebuild(self, value: Any, built: dict[int, Any]) -> Any:
        if id(value) in built:
            return built[id(value)]
        node = self.nodes[id(value)]
        kind, parts, is_copied = node.kind, node.parts or [], self._is_copied(node)
        if is_copied and isinstance(kind, MutableContainer):
            container = built[id(value)] = kind.empty_copy(value)
            kind.fill(container, [self._rebuild(part, built) for _, part in parts])
            return container
        if isinstance(kind, MutableContainer):
            built[id(value)] = value  # in case it holds itself
        new = [self._rebuild(part, built) for _, part in parts]
        is_changed = any(part is not old for part, (_, old) in zip(new, parts, strict=True))
        built[id(value)] = kind.build(value, new) if kind and (is_copied or is_changed) else value
        return built[id(value)]
