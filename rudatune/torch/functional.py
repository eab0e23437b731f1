"""Convolutions with the arguments of `torch.nn.functional`.

Whatever the operators cannot run goes to PyTorch's own function, which also reports bad arguments.
"""

from __future__ import annotations

import functools
import importlib.util
import os
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from rudatune import NotTuned, torch_internals
from rudatune.kernels.tasks import ConvPass
from rudatune.ops.dispatch import CheckedArguments
from rudatune.ops.operands import Traits
from rudatune.ops.tensors import PLAIN_TYPES, describe_plain
from rudatune.torch.direct_calls import TO_PYTORCH, kind_of_call, note_winners
from rudatune.torch.geometry import Outline, forward_geometry, transposed_geometry
from rudatune.torch.operators import apply_pass, is_eager, needs_grad
from rudatune.torch.passes import Geometry, check_layer, execute
from rudatune.torch_internals import (
    has_dispatch_mode,
    has_interceptor,
    is_in_forward_ad,
    is_in_functorch_transform,
)

PerAxis = int | Sequence[int]
_UsualCall = tuple[CheckedArguments, Geometry]

_TYPES = (Tensor, torch.nn.Parameter, *torch_internals.tracer_tensor_types())
_DTYPES = (torch.float32, torch.float64, torch.bfloat16, torch.float16)
_HAS_CUDA_KERNELS = bool(torch.version.cuda and importlib.util.find_spec("numba_cuda"))
THEIRS = functional.conv1d, functional.conv2d, functional.conv3d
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
        `[N, C_out, L_out]`, with the strides that PyTorch gives.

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
        `[N, C_out, D_out, H_out, W_out]`, with the strides that PyTorch gives.

    Raises:
        RuntimeError: PyTorch's own, for arguments that do not fit together.
    """
    return convolve(3, input, weight, bias, stride, padding, dilation, groups)


def convolve(axes: int, x: Tensor, weight: Tensor, bias: Tensor | None, *options: Any) -> Tensor:
    """`options` are the stride, padding, dilation and groups."""
    kind = _kind_of_call(x, weight, options)
    if kind is TO_PYTORCH:
        return THEIRS[axes - 1](x, weight, bias, *options)
    return convolve_tuned(kind, axes, x, weight, bias, options)


def convolve_tuned(
    kind: object, axes: int, x: Tensor, weight: Tensor, bias: Tensor | None, options: Any
) -> Tensor:
    """`kind` is what `kind_of_call` gave."""
    if usual := _usual_call("forward", axes, x, weight, bias, options):
        try:
            y = execute(usual[0], x, weight, None if bias is None else (bias, None))
            if kind is not None:
                note_winners(kind, x, weight, usual[1])
            return y
        except NotTuned:  # `run_pass` looks further
            pass
    if tensors := _operands(axes, x, weight, bias):
        a, b, addend = tensors
        if geometry := _described(forward_geometry, *tensors, options):
            y = apply_pass("forward", a, b, addend, geometry)
            if kind is not None:
                note_winners(kind, a, b, geometry)
            return y if x.dim() == a.dim() else y.squeeze(0)
    return THEIRS[axes - 1](x, weight, bias, *options)


def convolve_transposed(
    axes: int, x: Tensor, weight: Tensor, bias: Tensor | None, *options: Any
) -> Tensor:
    """`options` are the stride, padding, output padding, groups and dilation."""
    kind = _kind_of_call(x, weight, options)
    if kind is TO_PYTORCH:
        return _THEIRS_TRANSPOSED[axes - 1](x, weight, bias, *options)
    if usual := _usual_call("dgrad", axes, x, weight, bias, options):
        try:
            y = execute(usual[0], x, weight, None)
            if kind is not None:
                note_winners(kind, x, weight, usual[1], transposed_shape=y.shape)
            return _add_bias(y, bias, axes)
        except NotTuned:  # `run_pass` looks further
            pass
    if tensors := _operands(axes, x, weight, bias):
        a, b, addend = tensors
        if found := _described(transposed_geometry, *tensors, options):
            y = _add_bias(apply_pass("dgrad", a, b, *found), addend, axes)
            if kind is not None:
                note_winners(kind, a, b, found[1], transposed_shape=y.shape)
            return y if x.dim() == a.dim() else y.squeeze(0)
    return _THEIRS_TRANSPOSED[axes - 1](x, weight, bias, *options)


def _add_bias(y: Tensor, bias: Tensor | None, axes: int) -> Tensor:
    """The pass dgrad has no epilogue."""
    return y if bias is None else y.add_(bias.view(-1, *[1] * axes))


def _kind_of_call(x: Any, weight: Any, options: Any) -> object:
    """A transposed convolution has one more option, so the two never share a kind."""
    if torch.compiler.is_dynamo_compiling() or type(weight) not in PLAIN_TYPES or weight.is_nested:
        return None
    return kind_of_call(x, weight, (weight.shape, options))


def _usual_call(
    conv_pass: ConvPass, axes: int, x: Any, weight: Any, bias: Any, options: Any
) -> _UsualCall | None:
    """For inference on the CPU with nothing to cast or copy, in as few steps as can be.

    `conv_pass` is `"dgrad"` for a transposed layer.
    """
    if (
        torch.compiler.is_compiling()
        or type(x) not in PLAIN_TYPES
        or type(weight) not in PLAIN_TYPES
        or not (bias is None or type(bias) in PLAIN_TYPES)
        or (torch.is_grad_enabled() and needs_grad(x, weight, bias))
        or torch.is_autocast_enabled("cpu")
        or has_interceptor()
    ):
        return None
    traits = describe_plain(x), describe_plain(weight), bias is not None and describe_plain(bias)
    try:
        return _check_usual_call(conv_pass, axes, traits, options)
    except TypeError:  # an option is a list
        return None


@functools.lru_cache(maxsize=256)
def _check_usual_call(
    conv_pass: ConvPass, axes: int, traits: tuple[Any, ...], options: Any
) -> _UsualCall | None:
    """The bias's traits are `False` if there is none."""
    if None in traits:
        return None
    x, weight, bias = (Traits(*each) if each else None for each in traits)
    assert x and weight
    dtypes = {each.dtype for each in (x, weight, bias) if each}
    if len(dtypes) > 1 or x.dtype not in _DTYPES or len(weight.shape) != axes + 2:
        return None
    outline = Outline(*x[:2], *weight[:2], bias and bias.shape, x.dtype, is_cpu=True)
    if conv_pass == "forward":
        shape: tuple[int, ...] = ()
        geometry, fused_bias = forward_geometry(outline, *options), traits[2] or None
    else:
        shape, geometry = transposed_geometry(outline, *options) or ((), None)
        fused_bias = None
    if not geometry:
        return None
    for each in x, weight:
        is_last = each.strides[1] == 1
        if not (is_last if geometry.channels_last else each.layout.is_contiguous(x.dtype.itemsize)):
            return None
    operands = *traits[:2], fused_bias, None
    return check_layer(conv_pass, operands, shape, geometry, False), geometry


if hasattr(os, "register_at_fork"):  # a child may not be able to run the candidate `torch`
    os.register_at_fork(after_in_child=_check_usual_call.cache_clear)


def _is_intercepted() -> bool:
    """Whether something that knows only PyTorch's operators would see ours.

    TorchScript cannot record their symbolic sizes, they have no rule for `torch.func` or
    forward-mode derivatives, and a dispatch mode such as the FLOP counter would overlook them.
    """
    return bool(
        torch.jit.is_tracing()
        or is_in_functorch_transform()
        or is_in_forward_ad()
        or (not torch.compiler.is_compiling() and has_dispatch_mode())
    )


def has_kernels_for(tensor: Tensor) -> bool:
    return tensor.dtype in _DTYPES and (tensor.is_cpu or (tensor.is_cuda and _HAS_CUDA_KERNELS))


def _operands(axes: int, x: Any, weight: Any, bias: Any) -> tuple[Any, Any, Any] | None:
    """With a batch axis, and cast as autocast would. `None` if they are for PyTorch to run."""
    tensors = [x, weight] if bias is None else [x, weight, bias]
    for each in tensors:
        if type(each) not in _TYPES or each.layout != torch.strided or each.is_nested:
            return None
        if not has_kernels_for(each) or each.device != x.device:
            return None
    if weight.dim() != axes + 2:
        return None
    if _is_intercepted():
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


def _described(describe: Any, x: Tensor, weight: Tensor, bias: Tensor | None, options: Any) -> Any:
    bias_shape = None if bias is None else bias.shape
    outline = x.shape, x.stride(), weight.shape, weight.stride(), bias_shape, x.dtype, x.is_cpu
    if is_eager(x, weight):
        try:
            return _remembered(describe, outline, options, torch.get_num_threads())
        except TypeError:  # an option is a list
            pass
    return describe(Outline(*outline), *options)


@functools.lru_cache(maxsize=256)
def _remembered(describe: Any, outline: tuple[Any, ...], options: Any, threads: int) -> Any:
    """PyTorch's memory format can depend on the thread count."""
    return describe(Outline(*outline), *options)
