"""Walking and rebuilding the containers that inputs and results come in."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import attrs

MAX_DEPTH = 100
MAX_VALUES = 5_000_000


def children(node: Any) -> list[tuple[Any, Any]] | None:
    """A container's `(index, key or field name, value)` pairs; `None` for anything else."""
    if isinstance(node, tuple | list):
        return list(enumerate(node))
    if isinstance(node, dict):
        return list(node.items())
    if isinstance(node, type):
        return None
    if dataclasses.is_dataclass(node):
        names = [field.name for field in dataclasses.fields(node)]
    elif attrs.has(type(node)):
        names = [field.name for field in attrs.fields(type(node))]
    else:
        return None
    return [(name, getattr(node, name)) for name in names if hasattr(node, name)]


def walk(
    root: Any, name: str, expand: Callable[[Any], list[tuple[Any, Any]] | None] = children
) -> Iterator[tuple[str, Any, bool]]:
    """`(path, value, whether it is a container)` for `root` and all that is in it."""
    pending: list[tuple[str, Any, tuple[int, ...]]] = [(name, root, ())]
    count = 0
    while pending:
        path, node, ancestors = pending.pop()
        parts = expand(node)
        yield path, node, parts is not None
        if parts is None or id(node) in ancestors:
            continue
        count += len(parts)
        if len(ancestors) >= MAX_DEPTH:
            raise ValueError(f"{name} is nested more than {MAX_DEPTH} deep")
        if count > MAX_VALUES:
            raise ValueError(f"{name} holds more than {MAX_VALUES:,} values: pass an array")
        form = "{}[{!r}]" if isinstance(node, tuple | list | dict) else "{}.{}"
        ancestors += (id(node),)
        pending += [(form.format(path, label), part, ancestors) for label, part in parts[::-1]]


def is_mutable(container: Any) -> bool:
    if isinstance(container, tuple):
        return False
    if dataclasses.is_dataclass(container):
        return not container.__dataclass_params__.frozen  # type: ignore[union-attr]
    return "frozen" not in getattr(type(container).__setattr__, "__name__", "")  # attrs' mark


def rebuild(node: Any, replace: Callable[[Any], Any], done: dict[int, Any]) -> Any:
    """`node` with each leaf replaced. What can change is copied, and sharing is kept."""
    if id(node) in done:
        return done[id(node)]
    parts = children(node)
    if parts is None:
        built = replace(node)
    elif is_mutable(node):
        built = done[id(node)] = copy.copy(node)  # noted first, in case it holds itself
        for label, part in parts:
            _assign(built, label, rebuild(part, replace, done))
    else:
        built = _rebuild_frozen(node, parts, [rebuild(part, replace, done) for _, part in parts])
    return done.setdefault(id(node), built)


def _rebuild_frozen(node: Any, parts: list[tuple[Any, Any]], values: list[Any]) -> Any:
    if all(new is old for new, (_, old) in zip(values, parts, strict=True)):
        return node
    if isinstance(node, tuple):
        is_structseq = hasattr(node, "n_sequence_fields")
        return type(node)(values) if is_structseq else tuple.__new__(type(node), values)
    built = copy.copy(node)
    for (label, _), value in zip(parts, values, strict=True):
        _assign(built, label, value)
    return built


def _assign(container: Any, label: Any, value: Any) -> None:
    if isinstance(container, list | dict):
        container[label] = value
    else:
        object.__setattr__(container, label, value)
