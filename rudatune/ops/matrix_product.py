"""The product of matrices, or of batches of them."""

from __future__ import annotations

import functools
from typing import Any, TypeVar, cast

import numpy as np

from rudatune.kernels.tasks import DType, Layout, MatmulTask
from rudatune.ops.dispatch import TUNER, CheckedArguments, TunerArguments
from rudatune.ops.operands import PlainTraits, named_traits, operand, result_layout

Array = TypeVar("Array")


def matmul(
    a: Array,
    b: Array,
    *,
    out: Array | None = None,
    stream: object = None,
    tf32: bool = False,
    algorithm: str | None = None,
) -> Array:
    """The matrix product `a @ b`.

    Args:
        a: `[..., m, k]`.
        b: `[..., k, n]`. The leading axes of the two broadcast as in NumPy.
        out: An array to overwrite with the result. It may not overlap an input.
        stream: On CUDA, a stream's handle or object. By default the array library's current one.
        tf32: On CUDA, lets the tensor cores round float32 operands to tf32.
        algorithm: Runs this candidate, with no tuner: a family from `algorithms`, or a full name.

    Returns:
        `out`, or a new contiguous array of the same kind as the inputs,
        of shape `[..., m, n]`.

    Raises:
        TypeError: An operand is no array, or the operands differ in library or dtype.
        ValueError: The shapes do not fit together, or `out` cannot take the result.
        Unsupported: `algorithm` does not exist, or does not take these arguments.
        NotTuned: The mode is `strict`, and no result is stored for this kind of call.

    Example:
        >>> import numpy as np
        >>> matmul(np.ones((2, 3)), np.ones((3, 1))).ravel()
        array([3., 3.])
    """
    a, a_traits = operand(a, "a")
    b, b_traits = operand(b, "b")
    out_traits = None if out is None else operand(out, "out")[1]
    checked = _check_traits(a_traits, b_traits, out_traits, bool(tf32))
    result: Array
    if out is None and stream is None and algorithm is None and checked.is_plain:
        # The usual call in few steps, since a small product takes only microseconds.
        result = checked.allocate(a, 0)
        TUNER.execute(checked.device, checked.tunables, (a, b, result, checked.task, 0))
    else:
        result = checked.run((a, b), out, stream, algorithm)
    return result


def matmul_call(
    a: Any, b: Any, *, out: Any = None, stream: object = None, tf32: bool = False
) -> TunerArguments:
    """What `matmul` would hand to the tuner, for tools that tune or inspect."""
    (a, a_traits), (b, b_traits) = operand(a, "a"), operand(b, "b")
    out_traits = None if out is None else operand(out, "out")[1]
    return _check_traits(a_traits, b_traits, out_traits, bool(tf32)).call((a, b), out, stream)


@functools.lru_cache(maxsize=256)
def _check_traits(
    a_traits: PlainTraits, b_traits: PlainTraits, out_traits: PlainTraits | None, tf32: bool
) -> CheckedArguments:
    found = named_traits(("a", "b", "out"), a_traits, b_traits, out_traits)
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
    task = MatmulTask(
        batch=batch,
        m=m,
        n=n,
        k=k,
        dtype=dtype,
        tf32=tf32 and dtype == "float32" and first.place != "cpu",
        a=_broadcast(a, batch),
        b=_broadcast(b, batch),
        out=result_layout((*batch, m, n), dtype, found.get("out")),
    )
    return CheckedArguments.of(task, "matmul", first, ("a", "b"))


def _broadcast(layout: Layout, batch: tuple[int, ...]) -> Layout:
    own = zip(layout.shape[:-2], layout.strides[:-2], strict=True)
    steps = [0 if length == 1 else stride for length, stride in own]
    strides = (*[0] * (len(batch) - len(steps)), *steps, *layout.strides[-2:])
    return Layout((*batch, *layout.shape[-2:]), strides, layout.pointer_align)
