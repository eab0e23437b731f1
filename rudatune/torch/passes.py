"""Running a convolution pass on real tensors, whose axes are in PyTorch's order.

The candidates get the tensors as they are, and make the result. So the candidate `torch` is the
layer as PyTorch would run it, and ours are timed with all of their copies.
"""

from __future__ import annotations

import functools
import os
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rudatune import NotTuned
from rudatune.kernels.tasks import ConvPass
from rudatune.ops import TUNER, ConvOptions
from rudatune.ops.convolution import check_traits
from rudatune.ops.dispatch import CheckedArguments
from rudatune.ops.epilogue import UNFUSED, Fusion
from rudatune.ops.operands import PlainTraits, operand
from rudatune.ops.sets import with_torch_as_reference
from rudatune.torch.direct_calls import note_pass

Sizes = Sequence[int]


class Geometry(NamedTuple):
    """What describes a convolution, beside its tensors."""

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


def in_format(tensor: Tensor, channels_last: bool) -> Tensor:
    """The copy that PyTorch would make too, if any."""
    if not channels_last:
        return tensor.contiguous()
    return tensor if tensor.stride(1) == 1 else tensor.movedim(1, -1).contiguous().movedim(-1, 1)


def allows_tf32(tensor: Tensor) -> bool:
    return bool(tensor.is_cuda and torch.backends.cudnn.conv.fp32_precision == "tf32")


def run_pass(
    conv_pass: ConvPass, a: Tensor, b: Tensor, bias: Tensor | None, shape: Sizes, geometry: Geometry
) -> Tensor:
    """`shape` is that of a backward pass's result. It is a tuple, as are those in `geometry`."""
    try:
        return _run_in_format(conv_pass, a, b, bias, shape, geometry)
    except NotTuned as missing:
        # Release 0.1 did not always choose PyTorch's format, and stored results under its own.
        if a.dim() == 4 and a.is_cpu:
            raise
        other = geometry._replace(channels_last=not geometry.channels_last)
        try:
            result = _run_in_format(conv_pass, a, b, bias, shape, other)
        except NotTuned:
            raise missing from None
        return in_format(result, geometry.channels_last).detach()


def _run_in_format(
    conv_pass: ConvPass, a: Tensor, b: Tensor, bias: Tensor | None, shape: Sizes, geometry: Geometry
) -> Tensor:
    a, a_traits = operand(in_format(a, geometry.channels_last), "the first tensor")
    b, b_traits = operand(in_format(b, geometry.channels_last), "the second tensor")
    bias, bias_traits = (None, None) if bias is None else operand(bias, "bias")
    traits = a_traits, b_traits, bias_traits, None
    checked = check_layer(conv_pass, traits, shape, geometry, allows_tf32(a))
    if checked.is_empty:
        return checked.run((a, b, bias, None), None, None, None).movedim(-1, 1).detach()
    return execute(checked, a, b, None if bias is None else (bias, None))


@functools.lru_cache(maxsize=256)
def check_layer(
    conv_pass: ConvPass,
    traits: tuple[PlainTraits | None, ...],
    shape: Sizes,
    geometry: Geometry,
    tf32: bool,
    fusion: Fusion = UNFUSED,
) -> CheckedArguments:
    """`traits` are those of a, b, the bias and the residual. Packed weights are channels last."""

    def moved(axes: Sizes) -> tuple[int, ...]:
        return (*axes[:1], *axes[2:], *axes[1:2])

    a, b, bias, residual = (each and (moved(each[0]), moved(each[1]), *each[2:]) for each in traits)
    last = (
        a,
        traits[1] if fusion.packed else b,
        bias,
        residual,
        residual if fusion.in_place else None,
    )
    padding = list(zip(geometry.padding[::2], geometry.padding[1::2], strict=True))
    options = ConvOptions(geometry.stride, padding, geometry.dilation, geometry.groups)
    layout: Any = "channels_last" if geometry.channels_last else "channels_first"
    checked = check_traits(conv_pass, last, moved(shape), options, tf32, fusion, layout)
    if fusion == UNFUSED and traits[0] and traits[1]:
        first, second, dtype = traits[0][0], traits[1][0], traits[0][4]
        shapes = shape if conv_pass == "dgrad" else first, shape if conv_pass == "wgrad" else second
        note_pass(conv_pass, (*shapes, dtype, geometry), checked)
    return checked


if hasattr(os, "register_at_fork"):  # a child may not be able to run the candidate `torch`
    os.register_at_fork(after_in_child=check_layer.cache_clear)


def execute(checked: CheckedArguments, a: Tensor, b: Any, epilogue: Any, out: Any = None) -> Tensor:
    """The arguments are as the candidates take them."""
    tunables, stream = (
        checked.tunables,
        0 if checked.is_plain else checked.adapter.current_stream(a),
    )
    if torch.are_deterministic_algorithms_enabled():
        tunables = with_torch_as_reference(tunables)
    inputs = a, b, epilogue, out, checked.task, stream
    result: Tensor = TUNER.execute(checked.device, tunables, inputs, stream=stream)
    return result if out is None else out
