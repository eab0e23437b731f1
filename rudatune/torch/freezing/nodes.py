"""What the pass knows about the nodes of Dynamo's graphs. It assumes nothing about any other."""

from __future__ import annotations

from typing import Any

import torch
from torch.fx import Node

CONVOLUTIONS = {f"conv{kind}{axes}d" for kind in ("", "_transpose") for axes in (1, 2, 3)}
FUSED = "fused_conv"

# Their values do not depend on their inputs' strides. Each returns a new tensor, or else its
# first argument, which it may have changed.
_ANY_STRIDES = {
    *("add", "sub", "mul", "truediv", "div", "neg", "clamp", "cat", "concat", "mean", "sum"),
    *("relu", "relu6", "hardtanh", "silu", "gelu", "elu", "leaky_relu", "prelu", "mish", "sigmoid"),
    *("tanh", "hardswish", "hardsigmoid", "batch_norm", "group_norm", "interpolate", "pad"),
    *("dropout", "dropout1d", "dropout2d", "dropout3d", "pixel_shuffle"),
    *(
        f"{adaptive}{kind}_pool{axes}d"
        for adaptive in ("", "adaptive_")
        for kind in ("max", "avg")
        for axes in (1, 2, 3)
    ),
}
_IN_PLACE_OPERATORS = {"iadd": "add", "isub": "sub", "imul": "mul", "itruediv": "truediv"}
_RESHAPE_IN_PLACE = {
    *("squeeze", "unsqueeze", "transpose", "t", "swapaxes", "swapdims", "resize", "resize_as"),
    *("as_strided", "set"),
}


def name_of(node: Node) -> str:
    """Of PyTorch's function, method or operator, alike for the form that works in place."""
    if node.op == "call_method":
        return str(node.target).removesuffix("_")
    name = getattr(node.target, "__name__", "") if node.op == "call_function" else ""
    package = str(getattr(node.target, "__module__", "")).partition(".")[0]
    if name != FUSED and package not in ("torch", "_operator"):
        return ""
    return _IN_PLACE_OPERATORS.get(name, name.removesuffix("_"))


def value_of(node: Any) -> Any:
    """The fake tensor that stands for a node's result, or `None` if that is no tensor."""
    value = node.meta.get("example_value") if isinstance(node, Node) else None
    return value if isinstance(value, torch.Tensor) and value.layout is torch.strided else None


def takes_any_strides(node: Node) -> bool:
    name = name_of(node)
    if name in _ANY_STRIDES:
        return value_of(node) is not None and bool(node.args) and "out" not in node.kwargs
    return name in (FUSED, "size")


def returns_its_argument(node: Node) -> bool:
    """As an operation in place does, or dropout that is off."""
    if name_of(node) not in _ANY_STRIDES or not takes_any_strides(node):
        return False
    given = value_of(node.args[0])
    return given is not None and given.untyped_storage() is value_of(node).untyped_storage()


def makes_a_new_tensor(node: Node) -> bool:
    """And neither changes nor keeps an input."""
    if name_of(node) in CONVOLUTIONS:
        return True
    return takes_any_strides(node) and not returns_its_argument(node)


def reshapes_in_place(node: Node) -> bool:
    """Then the fake tensors of earlier nodes no longer have the shapes that those gave."""
    called = str(getattr(node.target, "__name__", node.target))
    return called.endswith("_") and name_of(node) in _RESHAPE_IN_PLACE


def same_tensor(node: Node) -> list[Node]:
    """All nodes whose result is this one's very tensor. The one that made it comes first."""
    while returns_its_argument(node):
        node = node.args[0]
    found = [node]
    for each in found:
        found += [
            user for user in each.users if returns_its_argument(user) and user.args[0] is each
        ]
    return found


def is_private_until(node: Node, last: Node) -> bool:
    """Whether the graph made this tensor, nothing keeps a view of it, and `last` ends its use."""
    while True:
        if not all(
            user is last or (user < last and makes_a_new_tensor(user)) for user in node.users
        ):
            return False
        if not returns_its_argument(node):
            return makes_a_new_tensor(node)
        node, last = node.args[0], node
