"""Calls that `torch.compile` traces. This module is imported only once Dynamo has been.

Dynamo can trace a hit, but not the miss path. So a miss runs outside the graph where a graph break
is allowed. Elsewhere the candidate is chosen while tracing, with no tuning, and is a constant of
the graph.
"""

from __future__ import annotations

import ctypes
import dataclasses
import operator
from typing import Any

import attrs
import torch
from torch.fx.experimental.symbolic_shapes import has_static_value

from rudatune.devices import Device
from rudatune.errors import Unsupported
from rudatune.torch_internals import dynamo_may_break_the_graph, tree_leaves
from rudatune.tunable import Configured


def miss(tuner: Any, device: Any, tunables: Any, key: Any, inputs: Any, stream: Any) -> Any:
    """A call of `LocalTuner.execute` that has no route which can be traced."""
    if not torch.compiler.is_dynamo_compiling():
        return _miss_outside_the_graph(tuner, device, tunables, key, inputs, stream)
    if _may_break_the_graph():
        return _execute_outside_the_graph(tuner, device, tunables, inputs, stream)
    places = _choose_candidates(_as_ids(tuner, device, tunables), _as_constants(key), False)
    return _run_in_turn(tunables, places, inputs)


def call(tuner: Any, device: Any, tunables: Any, inputs: tuple[Any, ...]) -> Any:
    """A tuned function's call. Unlike `execute`, it leaves symbolic sizes symbolic."""
    leaves = tree_leaves(inputs)
    tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
    device = device or (tensors[0].device if tensors else "cpu")
    sizes = [size for tensor in tensors for size in tensor.shape]
    sizes += [leaf for leaf in leaves if isinstance(leaf, int)]
    key = None
    # Working out a key would fix the symbolic sizes.
    if all(has_static_value(size) for size in sizes):
        key = _as_constants(tunables._spec.key_fn(*inputs))
    # After a graph break in the author's key or candidate, the rest of this may run eagerly.
    may_leave = not torch.compiler.is_dynamo_compiling() or _may_break_the_graph()
    if not (places := _choose_candidates(_as_ids(tuner, device, tunables), key, may_leave)):
        return _execute_outside_the_graph(tuner, device, tunables, inputs, None)
    return _run_in_turn(tunables, places, inputs)


def _run_in_turn(tunables: Any, places: Any, inputs: tuple[Any, ...]) -> Any:
    for place in places[:-1]:
        try:
            return _function_at(tunables, *place)(*inputs)
        except Unsupported:
            continue
    return _function_at(tunables, *places[-1])(*inputs)


def _function_at(tunables: Any, name: str, position: int | None) -> Any:
    """Dynamo can call only a function that it has seen being looked up."""
    member = tunables._spec.members[name]
    return member.fn if position is None else member.make(**member.space._config_at(position))


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _miss_outside_the_graph(tuner: Any, *call: Any) -> Any:
    return tuner._miss(*call)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _execute_outside_the_graph(tuner: Any, *call: Any) -> Any:
    return tuner.execute(*call[:-1], stream=call[-1])


# These run while Dynamo traces. Their arguments and their results must be constants.


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _may_break_the_graph() -> bool:
    return dynamo_may_break_the_graph()


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _choose_candidates(ids: Any, key: Any, may_leave: bool) -> tuple[Any, ...]:
    """Where those to try are in the set, and none if the call should leave the graph."""
    tuner, device, tunables = _from_ids(ids)
    names = (tunables._spec.reference.name,)
    if key is not None:
        request = tuner._request(device, tunables, (), key=_from_constants(key), is_compiled=True)
        names = tuner._misses.names_while_tracing(request, only_a_result=may_leave)
    elif may_leave:
        return ()
    found = filter(None, map(tunables._spec.find, names))
    return tuple(
        (t.fn.family.name, t.fn.position) if isinstance(t.fn, Configured) else (t.name, None)
        for t in found
    )


def _as_ids(tuner: Any, device: Any, tunables: Any) -> tuple[Any, ...]:
    """Before PyTorch 2.12 an object is no constant, but its id is. Dynamo guards on that id."""
    if isinstance(device, torch.Tensor):
        device = device.device
    return id(tuner), id(device) if isinstance(device, Device) else device, id(tunables)


def _from_ids(ids: tuple[Any, ...]) -> list[Any]:
    """The objects are alive, since the frame that is being traced holds them."""
    return [ctypes.cast(x, ctypes.py_object).value if isinstance(x, int) else x for x in ids]


def _as_constants(key: Any) -> Any:
    """An object that traced code builds does not exist yet, so it is passed as class and fields.

    A symbolic size is fixed to its value, as it is by a look-up in a dictionary.
    """
    if isinstance(key, tuple):
        return ("tuple", type(key), tuple([_as_constants(part) for part in key]))
    if names := _field_names(type(key)):
        return ("object", type(key), tuple([_as_constants(getattr(key, name)) for name in names]))
    return ("leaf", None, operator.index(key) if type(key) in (int, torch.SymInt) else key)


def _from_constants(described: Any) -> Any:
    kind, cls, value = described
    if kind == "leaf":
        return value
    parts = map(_from_constants, value)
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
