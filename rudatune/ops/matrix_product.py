"""The product of matrices, or of batches of them."""

from __future__ import annotations

import functools
from typing import Any, TypeVar, cast

import numpy as np

from rudatune.kernels.tasks import Activation, DType, Layout, MatmulTask
from rudatune.ops.dispatch import TUNER, CheckedArguments, Operands, TunerArguments
from rudatune.ops.epilogue import UNFUSED, Fusion, check_epilogue, residual_layout
from rudatune.ops.operands import PlainTraits, named_traits, operand, result_layout
from rudatune.ops.packing import PackedWeights, weights_operand

Array = TypeVar("Array")


def matmul(
    a: Array,
    b: Array,
    *,
    bias: Array | None = None,
    residual: Array | None = None,
    activation: Activation | None = None,
    out: Array | None = None,
    stream: object = None,
    tf32: bool = False,
    algorithm: str | None = None,
) -> Array:
    """`activation(a @ b + bias + residual)`.

    Args:
        a: `[..., m, k]`.
        b: `[..., k, n]`, or `pack` of that. The leading axes of the two broadcast as in NumPy.
        bias: `[n]`, added to every row.
        residual: An array of the result's shape, which is added too. It may be `out` itself.
        activation: `"relu"`, `"relu6"` or `"silu"`, applied last. The result is rounded once.
        out: An array to overwrite with the result. It may not overlap an input.
        stream: On CUDA, a stream's handle or object. By default the array library's current one.
        tf32: On CUDA, lets the tensor cores round float32 operands to tf32.
        algorithm: Runs this candidate, with no tuner: a family from `algorithms`, or a full name.

    Returns:
        `out`, or a new contiguous array of the same kind as the inputs,
        of shape `[..., m, n]`.

    Raises:
        TypeError: An operand is no array, or the operands differ in library or dtype.
        ValueError: The shapes do not fit together, `out` cannot take the result, or there is no
            such activation.
        Unsupported: `algorithm` does not exist, or does not take these arguments.
        NotTuned: The mode is `strict`, and no result is stored for this kind of call.

    Example:
        >>> import numpy as np
        >>> matmul(np.ones((2, 3)), np.ones((3, 1))).ravel()
        array([3., 3.])
    """
    result: Array
    is_bare = bias is residual is activation is out is stream is algorithm is None
    if is_bare and type(b) is not PackedWeights:
        # The usual call in few steps, since a small product takes only microseconds.
        (a, a_traits), (b, b_traits) = operand(a, "a"), operand(b, "b")
        checked = _check_traits((a_traits, b_traits, None, None, None), bool(tf32), UNFUSED)
        if checked.is_plain:
            result = checked.allocate(a, 0)
            TUNER.execute(checked.device, checked.tunables, (a, b, None, result, checked.task, 0))
            return result
        operands = a, b, None, None
    else:
        checked, operands = _check_matmul(a, b, (bias, residual, activation), out, tf32)
    result = checked.run(operands, out, stream, algorithm)
    return result


def matmul_call(
    a: Any,
    b: Any,
    *,
    bias: Any = None,
    residual: Any = None,
    activation: Activation | None = None,
    out: Any = None,
    stream: object = None,
    tf32: bool = False,
) -> TunerArguments:
    """What `matmul` would hand to the tuner, for tools that tune or inspect."""
    checked, operands = _check_matmul(a, b, (bias, residual, activation), out, tf32)
    return checked.call(operands, out, stream)


def _check_matmul(
    a: Any, b: Any, epilogue: tuple[Any, Any, Activation | None], out: Any, tf32: bool
) -> tuple[CheckedArguments, Operands]:
    (a, a_traits), (b, b_traits) = operand(a, "a"), weights_operand(b, "b")
    bias, residual, traits, fusion = check_epilogue(b, *epilogue, out)
    return _check_traits((a_traits, b_traits, *traits), bool(tf32), fusion), (a, b, bias, residual)


@functools.lru_cache(maxsize=256)
def _check_traits(
    traits: tuple[PlainTraits | None, ...], tf32: bool, fusion: Fusion
) -> CheckedArguments:
    found = named_traits(("a", "b", "bias", "residual", "out"), *traits)
    first, a, b = found["a"], found["a"].layout, found["b"].layout
    dtype = cast("DType", first.dtype_name)
    misfit = f"a {a.shape} and b {b.shape} do not fit together"
    if min(len(a.shape), len(b.shape)) < 2:
        raise ValueError(f"{misfit}: each needs at least two axes")
    (m, k), (b_rows, n) = a.shape[-2:], b.shape[-2:]
    if k != b_rows:
        raise ValueError(f"{misfit}: a has {k} columns, and b has {b_rows} rows")
    try:
        batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    except ValueError:
        raise ValueError(f"{misfit}: their leading axes do not broadcast") from None
    shape, bias = (*batch, m, n), found["bias"].layout if "bias" in found else None
    if bias is not None and bias.shape != (n,):
        raise ValueError(f"bias has shape {bias.shape}, not ({n},)")
    task = MatmulTask(
        batch=batch,
        m=m,
        n=n,
        k=k,
        dtype=dtype,
        tf32=tf32 and dtype == "float32" and first.place != "cpu",
        a=_broadcast(a, batch),
        b=_broadcast(b, batch),
        out=result_layout(shape, dtype, found.get("out")),
        bias=bias and Layout(shape, (*[0] * (len(shape) - 1), *bias.strides), bias.pointer_align),
        residual=residual_layout(shape, found.get("residual")),
        **fusion._asdict(),
    )
    return CheckedArguments.of(task, "matmul", first, ("a", "b"))


def _broadcast(layout: Layout, batch: tuple[int, ...]) -> Layout:
    own = zip(layout.shape[:-2], layout.strides[:-2], strict=True)
    steps = [0 if length == 1 else stride for length, stride in own]
    strides = (*[0] * (len(batch) - len(steps)), *steps, *layout.strides[-2:])
    return Layout((*batch, *layout.shape[-2:]), strides, layout.pointer_align)
