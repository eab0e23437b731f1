"""The three convolution passes as PyTorch operators, `torch.ops.rudatune.conv_*`.

Axes are in PyTorch's order. Each pass is linear in both operands, and its gradients are the other
two passes, so derivatives of any order follow. Tuning happens when an operator runs, never while
it is traced. They are defined without `torch.library.custom_op`, whose first call imports
the whole compiler.
"""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor

from rudatune.kernels.tasks import ConvPass
from rudatune.ops.tensors import PLAIN_TYPES
from rudatune.torch.passes import Geometry, Sizes, in_format, output_sizes, run_pass
from rudatune.torch_internals import has_dispatch_mode


def is_eager(a: Tensor, b: Tensor) -> bool:
    """Whether nothing traces or intercepts a call on these tensors."""
    if torch.compiler.is_compiling() or type(a) not in PLAIN_TYPES:
        return False
    return type(b) in PLAIN_TYPES and not has_dispatch_mode()


def apply_pass(conv_pass: ConvPass, a: Tensor, b: Tensor, third: Any, geometry: Geometry) -> Tensor:
    """`third` is the bias, or the shape of a backward pass's result.

    An eager call goes round the dispatcher, which would take longer than many a small layer.
    """
    if not is_eager(a, b):
        return OPERATORS[conv_pass](a, b, third, *geometry)
    bias, shape = (third, ()) if conv_pass == "forward" else (None, third)
    if torch.is_grad_enabled() and needs_grad(a, b, bias):
        return _EagerPass.apply(a, b, third, conv_pass, geometry)
    return run_pass(conv_pass, a, b, bias, shape, geometry)


def needs_grad(a: Tensor, b: Tensor, bias: Tensor | None) -> bool:
    return a.requires_grad or b.requires_grad or (bias is not None and bias.requires_grad)


class _EagerPass(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(
        ctx: Any, a: Tensor, b: Tensor, third: Any, conv_pass: ConvPass, geometry: Geometry
    ) -> Tensor:
        ctx.save_for_backward(a, b)
        ctx.conv_pass, ctx.geometry = conv_pass, geometry
        bias, shape = (third, ()) if conv_pass == "forward" else (None, third)
        return run_pass(conv_pass, a, b, bias, shape, geometry)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return *_gradients(ctx.conv_pass, ctx, grad), None, None


def _geometry(stride: Sizes, padding: Sizes, dilation: Sizes, *rest: Any) -> Geometry:
    return Geometry(tuple(stride), tuple(padding), tuple(dilation), *rest)


def _run(conv_pass: ConvPass, a: Tensor, b: Tensor, third: Any, *geometry: Any) -> Tensor:
    bias, shape = (third, ()) if conv_pass == "forward" else (None, tuple(third))
    return run_pass(conv_pass, a, b, bias, shape, _geometry(*geometry))


def _fake(conv_pass: ConvPass, a: Tensor, b: Tensor, third: Any, *rest: Any) -> Tensor:
    geometry, shape = _geometry(*rest), third
    if conv_pass == "forward":
        shape = [a.shape[0], b.shape[0], *output_sizes(a.shape[2:], b.shape[2:], geometry)]
    if geometry.channels_last:
        return a.new_empty([shape[0], *shape[2:], shape[1]]).movedim(-1, 1).detach()
    return a.new_empty(shape)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:2])
    ctx.geometry = _geometry(*inputs[3:])


def _backward(conv_pass: ConvPass, ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    return *_gradients(conv_pass, ctx, grad), *[None] * len(ctx.geometry)


def _gradients(conv_pass: ConvPass, ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    (a, b), geometry, needed = ctx.saved_tensors, ctx.geometry, ctx.needs_input_grad
    grad = in_format(grad, geometry.channels_last)  # once, for both passes
    # The three tensors of a convolution. This pass made one, and `grad` stands in for it.
    roles = {"forward": ("x", "weight", "y"), "dgrad": ("y", "weight", "x")}.get(
        conv_pass, ("x", "y", "weight")
    )
    x, weight, y = ((a, b, grad)[roles.index(role)] for role in ("x", "weight", "y"))

    def gradient(role: str) -> Tensor:
        if role == "x":
            return apply_pass("dgrad", y, weight, x.shape, geometry)
        if role == "weight":
            return apply_pass("wgrad", x, y, weight.shape, geometry)
        return apply_pass("forward", x, weight, None, geometry)

    a_grad, b_grad = (gradient(roles[at]) if needed[at] else None for at in (0, 1))
    has_bias = conv_pass == "forward" and needed[2]
    bias_grad = grad.sum([0, *range(2, grad.dim())]) if has_bias else None
    return a_grad, b_grad, bias_grad


def _define(conv_pass: ConvPass, operands: str) -> Any:
    name = f"conv_{conv_pass}"
    geometry = "SymInt[] stride, SymInt[] padding, SymInt[] dilation, SymInt groups"
    schema = f"{name}({operands}, {geometry}, bool channels_last) -> Tensor"
    _library.define(schema, tags=[torch.Tag.pt2_compliant_tag])
    for device in ("CPU", "CUDA"):
        _library.impl(name, functools.partial(_run, conv_pass), device)
    operator = getattr(torch.ops.rudatune, name).default
    torch.library.register_fake(operator, functools.partial(_fake, conv_pass), lib=_library)
    backward = functools.partial(_backward, conv_pass)
    torch.library.register_autograd(operator, backward, setup_context=_save, lib=_library)
    return operator


_library = torch.library.Library("rudatune", "FRAGMENT")
OPERATORS = {
    "forward": _define("forward", "Tensor x, Tensor weight, Tensor? bias"),
    "dgrad": _define("dgrad", "Tensor out_grad, Tensor weight, SymInt[] input_shape"),
    "wgrad": _define("wgrad", "Tensor x, Tensor out_grad, SymInt[] weight_shape"),
}
