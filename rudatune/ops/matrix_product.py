"""The product of matrices, or of batches of them."""

from __future__ import annotations

import functools
from typing import Any, TypeVar

import numpy as np

from rudatune.devices.arrays import Adapter
from rudatune.devices.arrays.numpy_arrays import NUMPY
from rudatune.kernels.tasks import Layout, MatmulTask
from rudatune.ops.dispatch import TUNER, CheckedArguments, TunerArguments
from rudatune.ops.operands import (
    ALIGNED_FROM_BYTES,
    Traits,
    adapter_of,
    layout_of,
    result_layout,
    shared_dtype,
    traits_of,
)

Array = TypeVar("Array")

_address = NUMPY.address


def matmul(
    a: Array, b: Array, *, out: Array | None = None, stream: object = None, tf32: bool = False
) -> Array:
    """The matrix product `a @ b`.

    Args:
        a: `[..., m, k]`.
        b: `[..., k, n]`. The leading axes of the two broadcast as in NumPy.
        out: An array to overwrite with the result. It may not overlap an input.
        stream: On CUDA, a stream's handle or object. By default the array library's current one.
        tf32: On CUDA, lets the tensor cores round float32 operands to tf32.

    Returns:
        `out`, or a new contiguous array of the same kind as the inputs,
        of shape `[..., m, n]`.

    Raises:
        TypeError: An operand is no array, or the operands differ in library or dtype.
        ValueError: The shapes do not fit together, or `out` cannot take the result.
        NotTuned: The mode is `strict`, and no result is stored for this kind of call.

    Example:
        >>> import numpy as np
        >>> matmul(np.ones((2, 3)), np.ones((3, 1))).ravel()
        array([3., 3.])
    """
    if out is None and stream is None and type(a) is np.ndarray and type(b) is np.ndarray:
        small: Array | None = _small_numpy_product(a, b)
        if small is not None:
            return small
    adapter, checked = _check(a, b, out, tf32)
    result: Array = checked.run(adapter, (a, b), out, stream)
    return result


def matmul_call(
    a: Any, b: Any, *, out: Any = None, stream: object = None, tf32: bool = False
) -> TunerArguments:
    """What `matmul` would hand to the tuner, for tools that tune or inspect."""
    adapter, checked = _check(a, b, out, tf32)
    return checked.call(adapter, (a, b), out, stream)


def _small_numpy_product(a: Any, b: Any) -> Any:
    """A short cut for the usual call, on which `np.matmul` takes only microseconds. Or `None`."""
    a_traits = a.shape, a.strides, _address(a) & 15, a.dtype, "cpu"
    b_traits = b.shape, b.strides, _address(b) & 15, b.dtype, "cpu"
    checked = _check_traits(a_traits, b_traits, None, False)
    if checked.tunables is None or checked.out_bytes >= ALIGNED_FROM_BYTES:
        return None
    out = np.empty(checked.task.out.shape, a.dtype)
    TUNER.execute(checked.device, checked.tunables, (a, b, out, checked.task, 0))
    return out


def _check(a: Any, b: Any, out: Any, tf32: bool) -> tuple[Adapter, CheckedArguments]:
    adapter = adapter_of(a, "a")
    return adapter, _check_traits(
        traits_of(a, "a", adapter),
        traits_of(b, "b", adapter),
        None if out is None else traits_of(out, "out", adapter),
        bool(tf32),
    )


@functools.lru_cache(maxsize=256)
def _check_traits(a: Traits, b: Traits, out: Traits | None, tf32: bool) -> CheckedArguments:
    dtype = shared_dtype({"a": a, "b": b, "out": out})
    misfit = f"a {a[0]} and b {b[0]} do not fit together"
    if min(len(a[0]), len(b[0])) < 2:
        raise ValueError(f"{misfit}: each needs at least two axes")
    (m, k), (b_rows, n) = a[0][-2:], b[0][-2:]
    if k != b_rows:
        raise ValueError(f"{misfit}: a has {k} columns, and b has {b_rows} rows")
    try:
        batch = np.broadcast_shapes(a[0][:-2], b[0][:-2])
    except ValueError:
        raise ValueError(f"{misfit}: their leading axes do not broadcast") from None
    task = MatmulTask(
        batch=batch,
        m=m,
        n=n,
        k=k,
        dtype=dtype,
        tf32=tf32 and dtype == "float32" and a[4] != "cpu",
        a=_broadcast(layout_of(a), batch),
        b=_broadcast(layout_of(b), batch),
        out=result_layout((*batch, m, n), dtype, out),
    )
    return CheckedArguments.of(task, "matmul", a[4], ("a", "b"))


def _broadcast(layout: Layout, batch: tuple[int, ...]) -> Layout:
    own = zip(layout.shape[:-2], layout.strides[:-2], strict=True)
    steps = [0 if length == 1 else stride for length, stride in own]
    strides = (*[0] * (len(batch) - len(steps)), *steps, *layout.strides[-2:])
    return Layout((*batch, *layout.shape[-2:]), strides, layout.pointer_align)
