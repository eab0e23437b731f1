"""The three passes of a convolution.

Layouts are channels last, with one to three spatial axes: activations `[N, *spatial, C]`,
weights `[C_out, *kernel, C_in / groups]`.
"""

from __future__ import annotations

import functools
import operator
import os
from collections.abc import Sequence
from typing import Any, Literal, TypeVar, cast

from rudatune.kernels.tasks import (
    ITEMSIZE,
    Activation,
    ConvPass,
    ConvProblem,
    ConvTask,
    DType,
    Layout,
    dense,
)
from rudatune.ops.dispatch import CheckedArguments, Operands, TunerArguments
from rudatune.ops.epilogue import Fusion, check_epilogue, residual_layout
from rudatune.ops.operands import PlainTraits, named_traits, operand, result_layout
from rudatune.ops.options import ConvOptions, along_axes
from rudatune.ops.packing import PackedWeights, weights_operand

Array = TypeVar("Array")
Shape = tuple[int, ...]

_PLAIN = ConvOptions()
_NO_EPILOGUE = None, None, None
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
    residual: Array | None = None,
    activation: Activation | None = None,
    out: Array | None = None,
    stream: object = None,
    tf32: bool = False,
    algorithm: str | None = None,
) -> Array:
    """`activation(convolution + bias + residual)`. As in PyTorch, it is a cross-correlation.

    Args:
        x: The input, `[N, *spatial, C_in]`, with one to three spatial axes.
        weights: `[C_out, *kernel, C_in / groups]`, or `pack` of that.
        options: The stride, padding, dilation and groups.
        bias: `[C_out]`, added to every pixel.
        residual: An array of the result's shape, which is added too. It may be `out` itself.
        activation: `"relu"`, `"relu6"` or `"silu"`, applied last. The result is rounded once.
        out: An array to overwrite with the result. It may not overlap an input.
        stream: On CUDA, a stream's handle or object. By default the array library's current one.
        tf32: On CUDA, lets the tensor cores round float32 operands to tf32.
        algorithm: Runs this candidate, with no tuner: a family from `algorithms`, or a full name.

    Returns:
        `out`, or a new contiguous array of the same kind as the inputs,
        of shape `[N, *out_spatial, C_out]`.

    Raises:
        TypeError: An operand is no array, or the operands differ in library or dtype.
        ValueError: The shapes do not fit together, `out` cannot take the result, or there is no
            such activation.
        Unsupported: `algorithm` does not exist, or does not take these arguments.
        NotTuned: The mode is `strict`, and no result is stored for this kind of call.

    Example:
        >>> import numpy as np
        >>> x, weights = np.ones((1, 4, 1)), np.ones((1, 3, 1))
        >>> conv_forward(x, weights, ConvOptions(padding=1)).ravel()
        array([2., 3., 3., 2.])
    """
    epilogue = bias, residual, activation
    checked, operands = check_conv("forward", x, weights, (), options, epilogue, out, tf32)
    result: Array = checked.run(operands, out, stream, algorithm)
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
    algorithm: str | None = None,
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
        algorithm: Runs this candidate, with no tuner: a family from `algorithms`, or a full name.

    Returns:
        `out`, or a new contiguous array of the same kind as the inputs,
        of shape `input_shape`.

    Raises:
        TypeError: An operand is no array, or the operands differ in library or dtype.
        ValueError: The shapes do not fit together, or `out` cannot take the result.
        Unsupported: `algorithm` does not exist, or does not take these arguments.
        NotTuned: The mode is `strict`, and no result is stored for this kind of call.

    Example:
        >>> import numpy as np
        >>> out_grad, weights = np.ones((1, 2, 1)), np.ones((1, 3, 1))
        >>> conv_dgrad(out_grad, weights, (1, 5, 1), ConvOptions(stride=2)).ravel()
        array([1., 1., 2., 1., 1.])
    """
    if isinstance(weights, PackedWeights):  # only the forward pass has forms of its own
        packed, weights = weights, weights.plain()
        packed.settle("dgrad")
    checked, operands = check_conv(
        "dgrad", out_grad, weights, input_shape, options, _NO_EPILOGUE, out, tf32
    )
    result: Array = checked.run(operands, out, stream, algorithm)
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
    algorithm: str | None = None,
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
        algorithm: Runs this candidate, with no tuner: a family from `algorithms`, or a full name.

    Returns:
        `out`, or a new contiguous array of the same kind as the inputs,
        of shape `weight_shape`.

    Raises:
        TypeError: An operand is no array, or the operands differ in library or dtype.
        ValueError: The shapes do not fit together, or `out` cannot take the result.
        Unsupported: `algorithm` does not exist, or does not take these arguments.
        NotTuned: The mode is `strict`, and no result is stored for this kind of call.

    Example:
        >>> import numpy as np
        >>> x, out_grad = np.arange(4.0).reshape(1, 4, 1), np.ones((1, 2, 1))
        >>> conv_wgrad(x, out_grad, (1, 3, 1)).ravel()
        array([1., 3., 5.])
    """
    checked, operands = check_conv(
        "wgrad", x, out_grad, weight_shape, options, _NO_EPILOGUE, out, tf32
    )
    result: Array = checked.run(operands, out, stream, algorithm)
    return result


def conv_call(
    conv_pass: ConvPass,
    a: Any,
    b: Any,
    shape: Sequence[int] = (),
    options: ConvOptions = _PLAIN,
    *,
    bias: Any = None,
    residual: Any = None,
    activation: Activation | None = None,
    out: Any = None,
    stream: object = None,
    tf32: bool = False,
) -> TunerArguments:
    """What the pass would hand to the tuner for these arguments, for tools that tune or inspect."""
    epilogue = bias, residual, activation
    checked, operands = check_conv(conv_pass, a, b, shape, options, epilogue, out, tf32)
    return checked.call(operands, out, stream)


def check_conv(
    conv_pass: ConvPass,
    a: Any,
    b: Any,
    shape: Sequence[int],
    options: ConvOptions,
    epilogue: tuple[Any, Any, Activation | None],
    out: Any,
    tf32: bool,
) -> tuple[CheckedArguments, Operands]:
    """The checked call, and its operands. `epilogue` is the bias, residual and activation."""
    a_name, b_name, shape_name = _NAMES[conv_pass]
    a, a_traits = operand(a, a_name)
    b, b_traits = (weights_operand if conv_pass == "forward" else operand)(b, b_name)
    bias, residual, traits, fusion = check_epilogue(b, *epilogue, out)
    if not isinstance(options, ConvOptions):
        raise TypeError(f"options must be a ConvOptions, not {type(options).__name__}")
    try:
        sizes = tuple(map(operator.index, shape))
    except TypeError:
        raise TypeError(f"{shape_name} must be a tuple of whole numbers, not {shape!r}") from None
    checked = check_traits(
        conv_pass, (a_traits, b_traits, *traits), sizes, options, bool(tf32), fusion
    )
    return checked, (a, b, bias, residual)


@functools.lru_cache(maxsize=256)
def check_traits(
    conv_pass: ConvPass,
    traits: tuple[PlainTraits | None, ...],
    shape: Shape,
    options: ConvOptions,
    tf32: bool,
    fusion: Fusion,
    layer_format: Literal["channels_first", "channels_last"] | None = None,
) -> CheckedArguments:
    """`traits` are those of a, b, the bias, the residual and `out`, all with channels last.

    With a `layer_format`, which is the result's order in memory, the call is a layer's. Its
    tensors, and so its result, then have PyTorch's order of axes.
    """
    a_name, b_name, shape_name = _NAMES[conv_pass]
    found = named_traits((a_name, b_name, "bias", "residual", "out"), *traits)
    first, dtype = found[a_name], cast("DType", found[a_name].dtype_name)
    a, b = first.layout, found[b_name].layout
    bias = found["bias"].layout if "bias" in found else None
    input_shape, weight_shape, grad_shape = {
        "forward": (a.shape, b.shape, None),
        "dgrad": (shape, b.shape, a.shape),
        "wgrad": (a.shape, shape, b.shape),
    }[conv_pass]
    try:
        problem = _problem(input_shape, weight_shape, options)
        if grad_shape not in (None, problem.output_shape):
            raise ValueError(f"out_grad must have the output's shape, {problem.output_shape}")
        if bias is not None and bias.shape != (problem.out_channels,):
            raise ValueError(f"bias has shape {bias.shape}, not ({problem.out_channels},)")
    except ValueError as error:
        third = f", {shape_name} {shape}" if shape_name else ""
        shapes = f"{a_name} {a.shape}, {b_name} {b.shape}{third}"
        raise ValueError(f"{shapes} do not fit together: {error}") from None
    out = result_layout(
        problem.output_shape if conv_pass == "forward" else shape, dtype, found.get("out")
    )
    if layer_format == "channels_first":
        batch, *spatial, channels = out.shape
        steps = dense((batch, channels, *spatial), ITEMSIZE[dtype]).strides
        out = Layout(out.shape, (steps[0], *steps[2:], steps[1]), out.pointer_align)
    tf32 = tf32 and dtype == "float32" and first.place != "cpu"
    task = ConvTask(
        conv_pass=conv_pass,
        problem=problem,
        dtype=dtype,
        tf32=tf32,
        a=a,
        b=b,
        out=out,
        bias=bias,
        residual=residual_layout(out.shape, found.get("residual")),
        channels_first=layer_format is not None,
        **fusion._asdict(),
    )
    return CheckedArguments.of(task, conv_pass, first, (a_name, b_name))


if hasattr(os, "register_at_fork"):  # a child may not be able to run the candidate `torch`
    os.register_at_fork(after_in_child=check_traits.cache_clear)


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
