"""Convolutions with the arguments of `torch.nn.functional`.

Whatever the operators cannot run goes to PyTorch's own function, which also reports bad arguments.
"""

from __future__ import annotations

import functools
import importlib.util
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from rudatune import torch_internals
from rudatune.ops.options import LARGEST_OPTION
from rudatune.torch.operators import (
    Geometry,
    Sizes,
    conv_dgrad,
    conv_forward,
    output_sizes,
    run_pass,
)

PerAxis = int | Sequence[int]

_PLAIN_TYPES = (Tensor, torch.nn.Parameter)
_TYPES = (*_PLAIN_TYPES, *torch_internals.tracer_tensor_types())
_DTYPES = (torch.float32, torch.float64, torch.bfloat16, torch.float16)
_HAS_CUDA_KERNELS = bool(torch.version.cuda and importlib.util.find_spec("numba_cuda"))
_THEIRS = functional.conv1d, functional.conv2d, functional.conv3d
_THEIRS_TRANSPOSED = (
    functional.conv_transpose1d,
    functional.conv_transpose2d,
    functional.conv_transpose3d,
)


def conv1d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: PerAxis = 1,
    padding: PerAxis | str = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
) -> Tensor:
    """`torch.nn.functional.conv1d`, tuned.

    Args:
        input: `[N, C_in, L]`, or `[C_in, L]`.
        weight: `[C_out, C_in / groups, K]`.
        bias: `[C_out]`.
        stride: A number, or one for each spatial axis.
        padding: Likewise, or `"same"` or `"valid"`.
        dilation: Likewise.
        groups: How many independent groups the channels form.

    Returns:
        `[N, C_out, L_out]`, contiguous.

    Raises:
        RuntimeError: PyTorch's own, for arguments that do not fit together.
    """
    return convolve(1, input, weight, bias, stride, padding, dilation, groups)


def conv2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: PerAxis = 1,
    padding: PerAxis | str = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
) -> Tensor:
    """`torch.nn.functional.conv2d`, tuned. It is fastest on `channels_last` tensors.

    Args:
        input: `[N, C_in, H, W]`, or `[C_in, H, W]`.
        weight: `[C_out, C_in / groups, KH, KW]`.
        bias: `[C_out]`.
        stride: A number, or one for each spatial axis.
        padding: Likewise, or `"same"` or `"valid"`.
        dilation: Likewise.
        groups: How many independent groups the channels form.

    Returns:
        `[N, C_out, H_out, W_out]`, in the format `channels_last` if `input` or `weight` is.

    Raises:
        RuntimeError: PyTorch's own, for arguments that do not fit together.

    Example:
        >>> conv2d(torch.ones(1, 1, 2, 3), torch.ones(1, 1, 3, 3), padding="same")[0, 0]
        tensor([[4., 6., 4.],
                [4., 6., 4.]])
    """
    return convolve(2, input, weight, bias, stride, padding, dilation, groups)


def conv3d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: PerAxis = 1,
    padding: PerAxis | str = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
) -> Tensor:
    """`torch.nn.functional.conv3d`, tuned. It is fastest on `channels_last_3d` tensors.

    Args:
        input: `[N, C_in, D, H, W]`, or `[C_in, D, H, W]`.
        weight: `[C_out, C_in / groups, KD, KH, KW]`.
        bias: `[C_out]`.
        stride: A number, or one for each spatial axis.
        padding: Likewise, or `"same"` or `"valid"`.
        dilation: Likewise.
        groups: How many independent groups the channels form.

    Returns:
        `[N, C_out, D_out, H_out, W_out]`, in `channels_last_3d` if `input` or `weight` is.

    Raises:
        RuntimeError: PyTorch's own, for arguments that do not fit together.
    """
    return convolve(3, input, weight, bias, stride, padding, dilation, groups)


def convolve(axes: int, x: Tensor, weight: Tensor, bias: Tensor | None, *options: Any) -> Tensor:
    """`options` are the stride, padding, dilation and groups."""
    if tensors := _operands(axes, x, weight, bias):
        a, b, addend = tensors
        is_eager = _is_eager(a, b)
        geometry = _described(is_eager, _forward_geometry, *tensors, options)
        if geometry is not None:
            if is_eager and not (torch.is_grad_enabled() and _needs_grad(a, b, addend)):
                y = run_pass("forward", a, b, addend, (), geometry)  # saves the dispatcher's time
            else:
                y = conv_forward(a, b, addend, *geometry)
            return y if x.dim() == a.dim() else y.squeeze(0)
    return _THEIRS[axes - 1](x, weight, bias, *options)


def convolve_transposed(
    axes: int, x: Tensor, weight: Tensor, bias: Tensor | None, *options: Any
) -> Tensor:
    """`options` are the stride, padding, output padding, groups and dilation."""
    if tensors := _operands(axes, x, weight, bias):
        a, b, addend = tensors
        if found := _described(_is_eager(a, b), _transposed_geometry, *tensors, options):
            y = conv_dgrad(a, b, found[0], *found[1])
            if addend is not None:
                y = y.add_(addend.view(-1, *[1] * axes))
            return y if x.dim() == a.dim() else y.squeeze(0)
    return _THEIRS_TRANSPOSED[axes - 1](x, weight, bias, *options)


def _operands(axes: int, x: Any, weight: Any, bias: Any) -> tuple[Any, Any, Any] | None:
    """With a batch axis, and cast as autocast would. `None` if they are for PyTorch to run."""
    tensors = [x, weight] if bias is None else [x, weight, bias]
    for each in tensors:
        if type(each) not in _TYPES or each.layout != torch.strided or each.is_nested:
            return None
        if each.dtype not in _DTYPES or each.device != x.device:
            return None
    if not (x.is_cpu or (x.is_cuda and _HAS_CUDA_KERNELS)) or weight.dim() != axes + 2:
        return None
    if torch.jit.is_tracing():  # TorchScript cannot record the operators' symbolic sizes
        return None
    # The operators have no rule for vmap, torch.func or forward-mode derivatives.
    if torch_internals.is_in_functorch_transform() or torch_internals.is_in_forward_ad():
        return None
    if torch.is_autocast_enabled(kind := "cpu" if x.is_cpu else "cuda"):
        dtype = torch.get_autocast_dtype(kind)
        tensors = [each if each.dtype == torch.float64 else each.to(dtype) for each in tensors]
    x, weight = tensors[:2]
    if x.dtype != weight.dtype or x.dtype != tensors[-1].dtype:
        return None
    return (
        x.unsqueeze(0) if x.dim() == axes + 1 else x,
        weight,
        None if bias is None else tensors[2],
    )


def _is_eager(x: Tensor, weight: Tensor) -> bool:
    """Whether nothing traces or intercepts this call."""
    if torch.compiler.is_compiling() or type(x) not in _PLAIN_TYPES:
        return False
    return type(weight) in _PLAIN_TYPES and not torch_internals.has_dispatch_mode()


def _needs_grad(x: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    return bool(
        x.requires_grad or weight.requires_grad or (bias is not None and bias.requires_grad)
    )


def _described(
    is_eager: bool, describe: Any, x: Tensor, weight: Tensor, bias: Tensor | None, options: Any
) -> Any:
    layouts = (
        x.shape,
        x.stride(),
        weight.shape,
        weight.stride(),
        None if bias is None else bias.shape,
    )
    if is_eager:
        try:
            return _remembered(describe, layouts, options)
        except TypeError:  # an option is a list
            pass
    return describe(*layouts, *options)


@functools.lru_cache(maxsize=256)
def _remembered(describe: Any, layouts: tuple[Any, ...], options: tuple[Any, ...]) -> Any:
    return describe(*layouts, *options)


def _forward_geometry(
    shape: Sizes,
    strides: Sizes,
    weight_shape: Sizes,
    weight_strides: Sizes,
    bias_shape: Sizes | None,
    stride: Any,
    padding: Any,
    dilation: Any,
    groups: Any,
) -> Geometry | None:
    """`None` if the arguments do not fit together, or a tensor is empty."""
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
    is_last = _is_channels_last(shape, strides) or _is_channels_last(weight_shape, weight_strides)
    geometry = Geometry(stride, tuple(ends), dilation, groups, is_last)
    sizes = *shape, *weight_shape, *output_sizes(shape[2:], kernel, geometry)
    return geometry if all(size >= 1 for size in sizes) else None


def _transposed_geometry(
    shape: Sizes,
    strides: Sizes,
    weight_shape: Sizes,
    weight_strides: Sizes,
    bias_shape: Sizes | None,
    stride: Any,
    padding: Any,
    output_padding: Any,
    groups: int,
    dilation: Any,
) -> tuple[tuple[int, ...], Geometry] | None:
    """The result's shape, and the convolution that would take it back to `shape`."""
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
    is_last = _is_channels_last(shape, strides) or _is_channels_last(weight_shape, weight_strides)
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


def _is_channels_last(shape: Sizes, strides: Sizes) -> bool:
    """As PyTorch judges it, so that a `view` that works on its result works on ours."""
    if len(shape) < 4 or strides[1] == 0:
        return False
    least = 0
    for axis in (1, *range(len(shape) - 1, 1, -1), 0):
        if strides[axis] < least or (axis == 0 and least == strides[1]):
            return False
        least = strides[axis] * shape[axis]
    return True
