"""The three passes of a convolution.

Layouts are channels last, with one to three spatial axes: activations `[N, *spatial, C]`,
weights `[C_out, *kernel, C_in / groups]`.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from typing import Any, TypeVar

from rudatune.devices.arrays import Adapter
from rudatune.kernels.tasks import ConvPass, ConvProblem, ConvTask
from rudatune.ops.dispatch import CheckedArguments, TunerArguments
from rudatune.ops.operands import (
    Traits,
    adapter_of,
    layout_of,
    result_layout,
    shared_dtype,
    traits_of,
)
from rudatune.ops.options import ConvOptions, along_axes

Array = TypeVar("Array")
Shape = tuple[int, ...]

_PLAIN = ConvOptions()
_NAMES = {
    "forward": ("x", "weights", ""),
    "dgrad": ("out_grad", "weights", "input_shape"),
    "wgrad": ("x", "out_grad", "weight_shape"),
}


def conv_forward(
    x: Array,
    weights: Array,
    options: ConvOptions = _PLAIN,
    *,
    bias: Array | None = None,
    out: Array | None = None,
    stream: object = None,
    tf32: bool = False,
) -> Array:
    """The convolution (a cross-correlation, as in PyTorch) of `x` with `weights`, plus `bias`.

    Args:
        x: The input, `[N, *spatial, C_in]`, with one to three spatial axes.
        weights: `[C_out, *kernel, C_in / groups]`.
        options: The stride, padding, dilation and groups.
        bias: `[C_out]`, added to every pixel.
        out: An array to overwrite with the result. It may not overlap an input.
        stream: On CUDA, a stream's handle or object. By default the array library's current one.
        tf32: On CUDA, lets the tensor cores round float32 operands to tf32.

    Returns:
        `out`, or a new contiguous array of the same kind as the inputs,
        of shape `[N, *out_spatial, C_out]`.

    Raises:
        TypeError: An operand is no array, or the operands differ in library or dtype.
        ValueError: The shapes do not fit together, or `out` cannot take the result.
        NotTuned: The mode is `strict`, and no result is stored for this kind of call.

    Example:
        >>> import numpy as np
        >>> x, weights = np.ones((1, 4, 1)), np.ones((1, 3, 1))
        >>> conv_forward(x, weights, ConvOptions(padding=1)).ravel()
        array([2., 3., 3., 2.])
    """
    adapter, checked = _check("forward", x, weights, (), options, bias, out, tf32)
    result: Array = checked.run(adapter, (x, weights, bias), out, stream)
    return result


def conv_dgrad(
    out_grad: Array,
    weights: Array,
    input_shape: Sequence[int],
    options: ConvOptions = _PLAIN,
    *,
    out: Array | None = None,
    stream: object = None,
    tf32: bool = False,
) -> Array:
    """The gradient of `conv_forward` with respect to its input: a transposed convolution.

    Args:
        out_grad: The gradient with respect to the output, `[N, *out_spatial, C_out]`.
        weights: `[C_out, *kernel, C_in / groups]`.
        input_shape: `[N, *spatial, C_in]`. With a stride, several sizes give the same output.
        options: The stride, padding, dilation and groups.
        out: An array to overwrite with the result. It may not overlap an input.
        stream: On CUDA, a stream's handle or object. By default the array library's current one.
        tf32: On CUDA, lets the tensor cores round float32 operands to tf32.

    Returns:
        `out`, or a new contiguous array of the same kind as the inputs,
        of shape `input_shape`.

    Raises:
        TypeError: An operand is no array, or the operands differ in library or dtype.
        ValueError: The shapes do not fit together, or `out` cannot take the result.
        NotTuned: The mode is `strict`, and no result is stored for this kind of call.

    Example:
        >>> import numpy as np
        >>> out_grad, weights = np.ones((1, 2, 1)), np.ones((1, 3, 1))
        >>> conv_dgrad(out_grad, weights, (1, 5, 1), ConvOptions(stride=2)).ravel()
        array([1., 1., 2., 1., 1.])
    """
    adapter, checked = _check("dgrad", out_grad, weights, input_shape, options, None, out, tf32)
    result: Array = checked.run(adapter, (out_grad, weights, None), out, stream)
    return result


def conv_wgrad(
    x: Array,
    out_grad: Array,
    weight_shape: Sequence[int],
    options: ConvOptions = _PLAIN,
    *,
    out: Array | None = None,
    stream: object = None,
    tf32: bool = False,
) -> Array:
    """The gradient of `conv_forward` with respect to its weights, summed over the batch.

    Args:
        x: The input, `[N, *spatial, C_in]`, with one to three spatial axes.
        out_grad: The gradient with respect to the output, `[N, *out_spatial, C_out]`.
        weight_shape: `[C_out, *kernel, C_in / groups]`.
        options: The stride, padding, dilation and groups.
        out: An array to overwrite with the result. It may not overlap an input.
        stream: On CUDA, a stream's handle or object. By default the array library's current one.
        tf32: On CUDA, lets the tensor cores round float32 operands to tf32.

    Returns:
        `out`, or a new contiguous array of the same kind as the inputs,
        of shape `weight_shape`.

    Raises:
        TypeError: An operand is no array, or the operands differ in library or dtype.
        ValueError: The shapes do not fit together, or `out` cannot take the result.
        NotTuned: The mode is `strict`, and no result is stored for this kind of call.

    Example:
        >>> import numpy as np
        >>> x, out_grad = np.arange(4.0).reshape(1, 4, 1), np.ones((1, 2, 1))
        >>> conv_wgrad(x, out_grad, (1, 3, 1)).ravel()
        array([1., 3., 5.])
    """
    adapter, checked = _check("wgrad", x, out_grad, weight_shape, options, None, out, tf32)
    result: Array = checked.run(adapter, (x, out_grad, None), out, stream)
    return result


def conv_call(
    conv_pass: ConvPass,
    a: Any,
    b: Any,
    shape: Sequence[int] = (),
    options: ConvOptions = _PLAIN,
    *,
    bias: Any = None,
    out: Any = None,
    stream: object = None,
    tf32: bool = False,
) -> TunerArguments:
    """What the pass would hand to the tuner for these arguments, for tools that tune or inspect."""
    adapter, checked = _check(conv_pass, a, b, shape, options, bias, out, tf32)
    return checked.call(adapter, (a, b, bias), out, stream)


def _check(
    conv_pass: ConvPass,
    a: Any,
    b: Any,
    shape: Sequence[int],
    options: ConvOptions,
    bias: Any,
    out: Any,
    tf32: bool,
) -> tuple[Adapter, CheckedArguments]:
    a_name, b_name, shape_name = _NAMES[conv_pass]
    adapter = adapter_of(a, a_name)
    if not isinstance(options, ConvOptions):
        raise TypeError(f"options must be a ConvOptions, not {type(options).__name__}")
    try:
        sizes = tuple(map(operator.index, shape))
    except TypeError:
        raise TypeError(f"{shape_name} must be a tuple of whole numbers, not {shape!r}") from None
    return adapter, _check_traits(
        conv_pass,
        traits_of(a, a_name, adapter),
        traits_of(b, b_name, adapter),
        sizes,
        options,
        None if bias is None else traits_of(bias, "bias", adapter),
        None if out is None else traits_of(out, "out", adapter),
        bool(tf32),
    )


@functools.lru_cache(maxsize=256)
def _check_traits(
    conv_pass: ConvPass,
    a: Traits,
    b: Traits,
    shape: Shape,
    options: ConvOptions,
    bias: Traits | None,
    out: Traits | None,
    tf32: bool,
) -> CheckedArguments:
    a_name, b_name, shape_name = _NAMES[conv_pass]
    dtype = shared_dtype({a_name: a, b_name: b, "bias": bias, "out": out})
    input_shape, weight_shape, grad_shape = {
        "forward": (a[0], b[0], None),
        "dgrad": (shape, b[0], a[0]),
        "wgrad": (a[0], shape, b[0]),
    }[conv_pass]
    try:
        problem = _problem(input_shape, weight_shape, options)
        if grad_shape not in (None, problem.output_shape):
            raise ValueError(f"out_grad must have the output's shape, {problem.output_shape}")
        if bias is not None and bias[0] != (problem.out_channels,):
            raise ValueError(f"bias has shape {bias[0]}, not ({problem.out_channels},)")
    except ValueError as error:
        third = f", {shape_name} {shape}" if shape_name else ""
        shapes = f"{a_name} {a[0]}, {b_name} {b[0]}{third}"
        raise ValueError(f"{shapes} do not fit together: {error}") from None
    task = ConvTask(
        conv_pass=conv_pass,
        problem=problem,
        dtype=dtype,
        tf32=tf32 and dtype == "float32" and a[4] != "cpu",
        a=layout_of(a),
        b=layout_of(b),
        bias=None if bias is None else layout_of(bias),
        out=result_layout(problem.output_shape if conv_pass == "forward" else shape, dtype, out),
    )
    names = (a_name, b_name) if bias is None else (a_name, b_name, "bias")
    return CheckedArguments.of(task, conv_pass, a[4], names)


def _problem(input_shape: Shape, weight_shape: Shape, options: ConvOptions) -> ConvProblem:
    axes = len(input_shape) - 2
    if not 1 <= axes <= 3 or len(weight_shape) != len(input_shape):
        raise ValueError(
            "the input is [N, *spatial, C] and the weights are [C_out, *kernel, C / groups], "
            "with the same one to three spatial axes"
        )
    if input_shape[0] < 0 or min(*input_shape[1:], *weight_shape) < 1:
        raise ValueError("every size must be 1 or more, but for the batch, which may be 0")
    groups = options.groups
    if input_shape[-1] != weight_shape[-1] * groups:
        raise ValueError(
            f"the input has {input_shape[-1]} channels, but the weights take {weight_shape[-1]} "
            f"in each of {groups} group{'s' * (groups > 1)}; channels are the last axis"
        )
    if weight_shape[0] % groups:
        raise ValueError(f"{weight_shape[0]} output channels do not split into {groups} groups")
    padding = along_axes(options, "padding", axes)
    problem = ConvProblem(
        batch=input_shape[0],
        in_channels=input_shape[-1],
        out_channels=weight_shape[0],
        in_spatial=input_shape[1:-1],
        kernel=weight_shape[1:-1],
        stride=along_axes(options, "stride", axes),
        padding=tuple((each, each) if isinstance(each, int) else each for each in padding),
        dilation=along_axes(options, "dilation", axes),
        groups=groups,
    )
    if min(problem.out_spatial) < 1:
        raise ValueError(f"the kernel is larger than the padded input under {options}")
    return problem
