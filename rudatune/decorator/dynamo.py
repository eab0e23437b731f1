"""A tuned function's call as `torch.compile` traces it. It is imported only while that happens.

A stored winner is traced into the graph. Otherwise the call leaves the graph to be tuned, and where
it may not, the untuned choice is traced.
"""

from __future__ import annotations

from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import has_static_value

from rudatune.errors import Unsupported
from rudatune.torch_internals import tree_leaves
from rudatune.tunable import Configured
from rudatune.tuner.dynamo import as_constants, from_constants, may_break_the_graph


def call(function: Any, inputs: tuple[Any, ...]) -> Any:
    leaves, tunables = tree_leaves(inputs), function.tunables
    tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
    device = function._device or (tensors[0].device if tensors else "cpu")
    sizes = [size for tensor in tensors for size in tensor.shape]
    sizes += [leaf for leaf in leaves if isinstance(leaf, int)]
    key = None
    # Working out a key would fix the symbolic sizes.
    if all(has_static_value(size) for size in sizes):
        key = as_constants(tunables._spec.key_fn(*inputs))
    # After a graph break in the author's key or candidate, the rest of this may run eagerly.
    may_leave = not torch.compiler.is_dynamo_compiling() or may_break_the_graph()
    if not (places := _candidates(function, device, key, may_leave)):
        return _outside_the_graph(function, device, inputs)
    for place in places[:-1]:
        try:
            return _function_at(tunables, *place)(*inputs)
        except Unsupported:
            continue
    return _function_at(tunables, *places[-1])(*inputs)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _candidates(function: Any, device: Any, key: Any, may_leave: bool) -> tuple[Any, ...]:
    """Where those to try are in the set, and none if the call should leave the graph."""
    tuner, tunables, names = function.tuner, function.tunables, (function._reference,)
    if key is not None:
        request = tuner._request(device, tunables, (), key=from_constants(key))
        if may_leave and tuner._misses.find(request, as_a_call=True) is None:
            return ()
        _, names = tuner._route_while_tracing(device, tunables, request.key)
    elif may_leave:
        return ()
    found = filter(None, map(tunables._spec.find, names))
    return tuple(
        (t.fn.family.name, t.fn.position) if isinstance(t.fn, Configured) else (t.name, None)
        for t in found
    )


def _function_at(tunables: Any, name: str, position: int | None) -> Any:
    """Dynamo can call only a function that it has seen being looked up."""
    member = tunables._spec.members[name]
    return member.fn if position is None else member.make(**member.space._config_at(position))


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _outside_the_graph(function: Any, device: Any, inputs: tuple[Any, ...]) -> Any:
    return function.tuner.execute(device, function.tunables, inputs)
