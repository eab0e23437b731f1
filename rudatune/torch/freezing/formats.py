"""Keeping activations channels last for as long as nothing can tell."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.fx import Graph, Node

from rudatune.torch.freezing.nodes import (
    FUSED,
    name_of,
    returns_its_argument,
    same_tensor,
    takes_any_strides,
    value_of,
)


def restore_formats(graph: Graph) -> None:
    """Gives a tensor the strides that it had in the model, if a node such as `view` may see them.

    The copy is made before any use, so that all views and writes still share one tensor.
    """
    changed: set[Node] = set()  # those whose strides may differ from the model's
    for node in list(graph.nodes):
        if value_of(node) is None or returns_its_argument(node):
            continue
        if name_of(node) != FUSED and changed.isdisjoint(node.all_input_nodes):
            continue
        aliases = same_tensor(node)
        if all(takes_any_strides(user) for each in aliases for user in each.users):
            changed.update(aliases)
            continue
        value, users = value_of(node), list(node.users)
        order = sorted(
            range(value.dim()), key=lambda axis: (-value.stride(axis), -value.size(axis))
        )
        with graph.inserting_after(node):
            restored = graph.call_function(in_memory_order, (node, tuple(order)))
        restored.meta = node.meta
        for user in users:
            user.replace_input_with(node, restored)


def in_memory_order(tensor: Tensor, order: tuple[int, ...]) -> Tensor:
    """Dense, with its axes in this order from the outermost."""
    dense = torch.empty_permuted(tensor.shape, order, dtype=tensor.dtype, device=tensor.device)
    return tensor if dense.stride() == tensor.stride() else dense.copy_(tensor)
