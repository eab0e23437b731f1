"""From the arguments of PyTorch's convolutions to a `Geometry`, with the format that it would give.

Dynamo traces these functions, and their sizes may then be symbolic.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

from rudatune.ops.options import LARGEST_OPTION
from rudatune.ops.torch_candidate import onednn_takes
from rudatune.torch.passes import Geometry, Sizes, output_sizes


class Outline(NamedTuple):
    """What matters of the input, the weight and the bias."""

    shape: Sizes
    strides: Sizes
    weight_shape: Sizes
    weight_strides: Sizes
    bias_shape: Sizes | None
    dtype: torch.dtype
    is_cpu: bool


def forward_geometry(
    outline: Outline,
    stride: Any,
    padding: Any,
    dilation: Any,
    groups: Any,
) -> Geometry | None:
    """`None` if the arguments do not fit together, or a tensor is empty."""
    shape, _, weight_shape, _, bias_shape = outline[:5]
    axes, kernel = len(weight_shape) - 2, weight_shape[2:]
    stride, dilation = _per_axis(stride, axes, 1), _per_axis(dilation, axes, 1)
    if not (stride and dilation and _per_axis([groups], 1, 1) and len(shape) == axes + 2):
        return None
    if isinstance(padding, str) and padding == "same" and all(step == 1 for step in stride):
        totals = [dilation[axis] * (kernel[axis] - 1) for axis in range(axes)]
        ends = [end for total in totals for end in (total // 2, total - total // 2)]
    else:
        is_valid = isinstance(padding, str) and padding == "valid"
        ends = [end for end in _per_axis(0 if is_valid else padding, axes, 0) for _ in range(2)]
    if not ends or shape[1] != weight_shape[1] * groups or weight_shape[0] % groups != 0:
        return None
    if bias_shape is not None and (len(bias_shape) != 1 or bias_shape[0] != weight_shape[0]):
        return None
    is_last = _gives_channels_last(outline, stride, dilation, groups)
    geometry = Geometry(stride, tuple(ends), dilation, groups, is_last)
    sizes = *shape, *weight_shape, *output_sizes(shape[2:], kernel, geometry)
    return geometry if all(size >= 1 for size in sizes) else None


def transposed_geometry(
    outline: Outline,
    stride: Any,
    padding: Any,
    output_padding: Any,
    groups: int,
    dilation: Any,
) -> tuple[tuple[int, ...], Geometry] | None:
    """The result's shape, and the convolution that would take it back to `shape`."""
    shape, _, weight_shape, _, bias_shape = outline[:5]
    axes, channels = len(weight_shape) - 2, weight_shape[1] * groups
    stride, dilation = _per_axis(stride, axes, 1), _per_axis(dilation, axes, 1)
    padding, extra = _per_axis(padding, axes, 0), _per_axis(output_padding, axes, 0)
    if not (stride and dilation and padding and extra and len(shape) == axes + 2):
        return None
    if shape[1] != weight_shape[0] or any(extra[i] >= stride[i] for i in range(axes)):
        return None
    if bias_shape is not None and (len(bias_shape) != 1 or bias_shape[0] != channels):
        return None
    spans = [dilation[i] * (weight_shape[i + 2] - 1) + 1 + extra[i] for i in range(axes)]
    sizes = [(shape[i + 2] - 1) * stride[i] - 2 * padding[i] + spans[i] for i in range(axes)]
    if not all(size >= 1 for size in (*shape, *weight_shape, *sizes)):
        return None
    is_last = _gives_channels_last(outline, stride, dilation, groups)
    ends = tuple([end for end in padding for _ in range(2)])
    return (shape[0], channels, *sizes), Geometry(stride, ends, dilation, groups, is_last)


def _per_axis(value: Any, axes: int, least: int) -> tuple[int, ...]:
    """Empty if it is not a whole number from `least` up, or one for each axis."""
    values = tuple(value) if isinstance(value, (tuple, list)) else (value,)
    for each in values:
        is_whole = isinstance(each, (int, torch.SymInt)) and not isinstance(each, bool)
        if not (is_whole and least <= each <= LARGEST_OPTION):
            return ()
    return values * axes if len(values) == 1 else values if len(values) == axes else ()


def _gives_channels_last(outline: Outline, stride: Sizes, dilation: Sizes, groups: int) -> bool:
    """As PyTorch chooses, for the result and the gradients, so that the same `view` works."""
    shape, strides, weight_shape, weight_strides = outline[:4]
    if not outline.is_cpu and outline.dtype == torch.float64:
        return False
    if (
        len(shape) == 3
    ):  # it makes the input contiguous, and views the weight as one row of an image
        out_step, in_step, step = weight_strides
        row = weight_shape[2] * step
        return _is_channels_last(
            (*weight_shape[:2], 1, weight_shape[2]), (out_step, in_step, row, step)
        )
    if not (_is_channels_last(shape, strides) or _is_channels_last(weight_shape, weight_strides)):
        return False
    return (
        len(shape) == 4 or not outline.is_cpu or _goes_to_onednn(outline, stride, dilation, groups)
    )


def _goes_to_onednn(outline: Outline, stride: Sizes, dilation: Sizes, groups: int) -> bool:
    """Of three axes, PyTorch's own loops give only contiguous tensors."""
    # Dynamo cannot ask about the machine, and assumes the usual one.
    is_traced, shape = torch.compiler.is_dynamo_compiling(), outline.shape
    if outline.dtype == torch.float64:
        return False
    if not (is_traced or onednn_takes(str(outline.dtype).removeprefix("torch."))):
        return False
    if outline.dtype != torch.float32:
        return True
    height, width = outline.weight_shape[-2:]
    is_pointwise = all(each == 1 for each in (*stride, *dilation, height, width))
    if is_pointwise and not is_traced and torch.get_num_threads() == 1 and shape[0] < 16:
        return False
    is_large = shape[0] > 1 or shape[1] * shape[2] * shape[3] > 20480
    return groups > 1 or (height > 3 and width > 3) or is_large


def _is_channels_last(shape: Sizes, strides: Sizes) -> bool:
    """As PyTorch judges a tensor of four or five axes."""
    if strides[1] == 0:
        return False
    least = 0
    for axis in (1, *range(len(shape) - 1, 1, -1), 0):
        if strides[axis] < least or (axis == 0 and least == strides[1]):
            return False
        least = strides[axis] * shape[axis]
    return True
