"""A miss under `torch.compile`. This module is imported only once Dynamo has been.

Dynamo can trace a hit, but not the miss path. So a miss runs outside the graph where a graph break
is allowed. Elsewhere the route is chosen while tracing, with no tuning, and is a constant of the
graph.
"""

from __future__ import annotations

import dataclasses
import operator
from typing import Any

import attrs
import torch

from rudatune.torch_internals import dynamo_may_break_the_graph
from rudatune.tuner.routes import Route


def find_route(tuner: Any, device: Any, tunables: Any, key: Any, *call: Any) -> Route:
    route: Route
    if torch.compiler.is_dynamo_compiling() and not may_break_the_graph():
        route = getattr(tuner._routes.traced, _choose(tuner, device, tunables, as_constants(key)))
    else:
        route = _outside_the_graph(tuner, device, tunables, key, *call)
    return route


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _outside_the_graph(tuner: Any, *call: Any) -> Any:
    return tuner._route_of_miss(*call)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def may_break_the_graph() -> bool:
    return dynamo_may_break_the_graph()


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _choose(tuner: Any, device: Any, tunables: Any, key: Any) -> str:
    """Returns the route's name: Dynamo traces only a function that it can find again."""
    route = tuner._route_while_tracing(device, tunables, from_constants(key))
    setattr(tuner._routes.traced, name := f"route_{id(route)}", route)
    return name


def as_constants(key: Any) -> Any:
    """An object that traced code builds does not exist yet, so it is passed as class and fields.

    A symbolic size is fixed to its value, as it is by a look-up in a dictionary.
    """
    if isinstance(key, tuple):
        return ("tuple", type(key), tuple([as_constants(part) for part in key]))
    if names := _field_names(type(key)):
        return ("object", type(key), tuple([as_constants(getattr(key, name)) for name in names]))
    return ("leaf", None, operator.index(key) if type(key) in (int, torch.SymInt) else key)


def from_constants(described: Any) -> Any:
    kind, cls, value = described
    if kind == "leaf":
        return value
    parts = map(from_constants, value)
    if kind == "tuple":
        return tuple.__new__(cls, parts) if hasattr(cls, "_fields") else tuple(parts)
    key = object.__new__(cls)
    for name, part in zip(_field_names(cls), parts, strict=True):
        object.__setattr__(key, name, part)
    return key


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _field_names(cls: Any) -> tuple[str, ...]:
    if dataclasses.is_dataclass(cls):
        return tuple(field.name for field in dataclasses.fields(cls))
    return tuple(field.name for field in attrs.fields(cls)) if attrs.has(cls) else ()
