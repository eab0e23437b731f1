"""The back end for `torch.compile`: fuses a graph's convolutions, and leaves the rest as it is."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from rudatune.kernels.tasks import BOUNDS, Activation
from rudatune.torch.freezing.constants import CONSTANTS
from rudatune.torch.freezing.formats import restore_formats
from rudatune.torch.freezing.fused_conv import FusedConv
from rudatune.torch.freezing.nodes import (
    CONVOLUTIONS,
    FUSED,
    is_private_until,
    makes_a_new_tensor,
    name_of,
    reshapes_in_place,
    returns_its_argument,
    same_tensor,
    value_of,
)
from rudatune.torch.functional import has_kernels_for

# The parameters of PyTorch's functions, with their defaults.
_CONV = {"input": None, "weight": None, "bias": None, "stride": 1, "padding": 0}
_FORWARD = _CONV | {"dilation": 1, "groups": 1}
_TRANSPOSED = _CONV | {"output_padding": 0, "groups": 1, "dilation": 1}
_NORM_TENSORS = ("running_mean", "running_var", "weight", "bias")
_NORM = dict.fromkeys(("input", *_NORM_TENSORS)) | {"training": False, "momentum": 0.1, "eps": 1e-5}
_HARDTANH = {"input": None, "min_val": -1.0, "max_val": 1.0, "inplace": False}


def rewrite(module: GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
    graph = module.graph
    if not any(map(reshapes_in_place, graph.nodes)):
        given = zip(graph.find_nodes(op="placeholder", sort=True), inputs, strict=True)
        constants = {
            node for node, value in given if id(value) in CONSTANTS and _is_only_read(node)
        }
        _follow_writes(graph)
        for node in [node for node in graph.nodes if name_of(node) in CONVOLUTIONS]:
            _fuse(graph, node, constants)
        _reuse_residuals(graph)
        restore_formats(graph)
        module.recompile()
    return module.forward  # type: ignore[no-any-return]


def _is_only_read(node: Node) -> bool:
    """A norm that is training would write its statistics."""
    return all(name_of(user) in CONVOLUTIONS or _norm_of(user) for user in node.users)


def _follow_writes(graph: Graph) -> None:
    """After `y.relu_()`, later nodes take its result in place of `y`, as after `y = y.relu()`."""
    order = {node: position for position, node in enumerate(graph.nodes)}
    for node in filter(returns_its_argument, graph.nodes):
        for user in list(node.args[0].users):
            if order[user] > order[node]:
                user.replace_input_with(node.args[0], node)


def _arguments(node: Node, defaults: dict[str, Any]) -> dict[str, Any]:
    return defaults | dict(zip(defaults, node.args, strict=False)) | dict(node.kwargs)


def _fuse(graph: Graph, conv: Node, constants: set[Node]) -> None:
    """Replaces a convolution, and as many of the steps after it as can go with it."""
    is_transposed = "transpose" in name_of(conv)
    x, weight, bias, *options = _arguments(
        conv, _TRANSPOSED if is_transposed else _FORWARD
    ).values()
    if {weight, bias} - {None} - constants or set(conv.all_input_nodes) - {x, weight, bias}:
        return
    values = [value_of(each) for each in (conv, x, weight)]
    if not all(each is not None and has_kernels_for(each) for each in values):
        return
    if len({(each.dtype, each.dim()) for each in values}) > 1:  # autocast, or no batch axis
        return
    fused = FusedConv(convolution=conv.target, options=tuple(options), is_transposed=is_transposed)
    group, norm_tensors, residual = [conv], [], None
    if (step := _next_step(group)) and (norm := _norm_of(step)):
        tensors = [norm[name] for name in _NORM_TENSORS]
        if {*tensors} - {None} <= constants:
            group.append(step)
            norm_tensors, fused.eps = tensors, norm["eps"]
    if (step := _next_step(group)) and (residual := _residual_of(step, group[-1])):
        group.append(step)
    if (step := _next_step(group)) and (activation := _activation_of(step)):
        group.append(step)
        fused.activation = activation
    with graph.inserting_before(group[-1]):
        node = graph.call_function(fused.fused_conv, (x, residual, weight, bias, *norm_tensors))
    node.meta = group[-1].meta
    group[-1].replace_all_uses_with(node)
    for each in reversed(group):
        graph.erase_node(each)


def _next_step(group: list[Node]) -> Node | None:
    """The only user of the group's result, unless a node before it may write to an input."""
    if len(group[-1].users) != 1:
        return None
    (user,), between = group[-1].users, group[-1].next
    while between is not user:
        if not (between.op == "placeholder" or makes_a_new_tensor(between)):
            return None
        between = between.next
    before, after = value_of(group[-1]), value_of(user)
    return user if after is not None and after.dtype == before.dtype else None


def _norm_of(node: Node) -> dict[str, Any] | None:
    """The arguments of a batch norm that uses its stored statistics."""
    if node.target is not torch.nn.functional.batch_norm:
        return None
    norm = _arguments(node, _NORM)
    return norm if norm["training"] is False and isinstance(norm["eps"], int | float) else None


def _residual_of(node: Node, result: Node) -> Node | None:
    """What an addition adds to `result`, if the two are alike."""
    if name_of(node) != "add" or len(node.args) != 2 or node.kwargs:
        return None
    residual = node.args[node.args[0] is result]
    mine, theirs = value_of(result), value_of(residual)
    if residual is result or theirs is None:
        return None
    if (mine.dtype, mine.device, mine.shape) != (theirs.dtype, theirs.device, theirs.shape):
        return None
    # After `residual += result`, nothing may notice that the residual was not written to.
    is_written = residual is node.args[0] and returns_its_argument(node)
    return None if is_written and not is_private_until(residual, node) else residual


def _activation_of(node: Node) -> Activation | None:
    name: Any = name_of(node)
    if name == "hardtanh":
        arguments = _arguments(node, _HARDTANH)
        return "relu6" if (arguments["min_val"], arguments["max_val"]) == BOUNDS["relu6"] else None
    return name if name in ("relu", "relu6", "silu") and "out" not in node.kwargs else None


def _reuse_residuals(graph: Graph) -> None:
    """A result overwrites a residual that nothing needs later, which saves memory traffic."""
    for node in graph.nodes:
        if name_of(node) == FUSED and (residual := node.args[1]) is not None:
            is_input = node.args[0] in same_tensor(residual)
            node.target.__self__.overwrites_residual = not is_input and is_private_until(
                residual, node
            )
