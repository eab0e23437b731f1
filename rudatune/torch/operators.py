"""The three convolution passes as PyTorch operators, `torch.ops.rudatune.conv_*`.

Axes are in PyTorch's order. Each pass is linear in both operands, and its gradients are the other
two passes, so derivatives of any order follow. Tuning happens when an operator runs, never while
it is traced. They are defined without `torch.library.custom_op`, whose first call imports
the whole compiler.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rudatune.kernels.tasks import ConvPass
from rudatune.ops import ConvOptions
from rudatune.ops.convolution import check_conv

Sizes = Sequence[int]

# By the number of axes: to channels last, and back. `permute` costs less than `movedim`.
_PERMUTATIONS = {n: ((0, *range(2, n), 1), (0, n - 1, *range(1, n - 1))) for n in (3, 4, 5)}


class Geometry(NamedTuple):
    """The arguments that all three operators end with."""

    stride: Sizes
    padding: Sizes  # before and after, for each axis in turn
    dilation: Sizes
    groups: int
    channels_last: bool  # the result's memory format


def output_sizes(sizes: Sizes, kernel: Sizes, geometry: Geometry) -> list[int]:
    stride, padding, dilation = geometry[:3]
    return [
        (size + padding[2 * i] + padding[2 * i + 1] - dilation[i] * (kernel[i] - 1) - 1)
        // stride[i]
        + 1
        for i, size in enumerate(sizes)
    ]


def run_pass(
    conv_pass: ConvPass, a: Tensor, b: Tensor, bias: Tensor | None, shape: Sizes, geometry: Geometry
) -> Tensor:
    """What the operators do with real tensors. `geometry` holds tuples."""
    to_last, to_first = _PERMUTATIONS[a.dim()]
    if geometry.channels_last:
        a, b = a.permute(to_last), b.permute(to_last)
        a, b = (
            a if a.stride(-1) == 1 else a.contiguous(),
            b if b.stride(-1) == 1 else b.contiguous(),
        )
    else:
        a, b = a.contiguous().permute(to_last), b.contiguous().permute(to_last)
    shape = (shape[0], *shape[2:], shape[1]) if shape else ()
    tf32 = a.is_cuda and torch.backends.cudnn.conv.fp32_precision == "tf32"
    checked, operands = check_conv(
        conv_pass, a, b, shape, _options(geometry), bias, None, tf32, not geometry.channels_last
    )
    # Detached, since autograd restricts what may be done in place to a view.
    return checked.run(operands, None, None, None).permute(to_first).detach()


@functools.lru_cache(maxsize=256)
def _options(geometry: Geometry) -> ConvOptions:
    padding = list(zip(geometry.padding[::2], geometry.padding[1::2], strict=True))
    return ConvOptions(geometry.stride, padding, geometry.dilation, geometry.groups)


def _geometry(stride: Sizes, padding: Sizes, dilation: Sizes, *rest: Any) -> Geometry:
    return Geometry(tuple(stride), tuple(padding), tuple(dilation), *rest)


def _run(conv_pass: ConvPass, a: Tensor, b: Tensor, third: Any, *geometry: Any) -> Tensor:
    bias, shape = (third, ()) if conv_pass == "forward" else (None, third)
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
    ctx.geometry = inputs[3:]


def _backward(conv_pass: ConvPass, ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    (a, b), geometry, needed = ctx.saved_tensors, ctx.geometry, ctx.needs_input_grad
    # The three tensors of a convolution. This pass made one, and `grad` stands in for it.
    roles = {"forward": ("x", "weight", "y"), "dgrad": ("y", "weight", "x")}.get(
        conv_pass, ("x", "y", "weight")
    )
    x, weight, y = ((a, b, grad)[roles.index(role)] for role in ("x", "weight", "y"))

    def gradient(role: str) -> Tensor:
        if role == "x":
            return conv_dgrad(y, weight, x.shape, *geometry)
        if role == "weight":
            return conv_wgrad(x, y, weight.shape, *geometry)
        return conv_forward(x, weight, None, *geometry)

    a_grad, b_grad = (gradient(roles[at]) if needed[at] else None for at in (0, 1))
    has_bias = conv_pass == "forward" and needed[2]
    bias_grad = grad.sum([0, *range(2, grad.dim())]) if has_bias else None
    return a_grad, b_grad, bias_grad, *[None] * len(geometry)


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
conv_forward = _define("forward", "Tensor x, Tensor weight, Tensor? bias")
conv_dgrad = _define("dgrad", "Tensor out_grad, Tensor weight, SymInt[] input_shape")
conv_wgrad = _define("wgrad", "Tensor x, Tensor out_grad, SymInt[] weight_shape")
