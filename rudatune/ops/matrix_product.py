"""The product of matrices, or of batches of them."""

from __future__ import annotations

import functools
from typing import Any, TypeVar

import numpy as np

from rudatune.devices.arrays import Adapter
from rudatune.kernels.tasks import Layout, MatmulTask
from rudatune.ops.dispatch import Call, Checked
from rudatune.ops.operands import (
    Traits,
    adapter_of,
    layout_of,
    result_layout,
    shared_dtype,
    traits_of,
)

Array = TypeVar("Array")


def matmul(
    a: Array, b: Array, *, out: Array | None = None, stream: object = None, tf32: bool = False
) -> Array:
    """`a @ b` for `[..., m, k]` and `[..., k, n]`. The leading axes broadcast as in NumPy."""
    adapter, checked = _check(a, b, out, tf32)
    result: Array = checked.run(adapter, (a, b), out, stream)
    return result


def matmul_call(
    a: Any, b: Any, *, out: Any = None, stream: object = None, tf32: bool = False
) -> Call:
    """What `matmul` would hand to the tuner, for tools that tune or inspect."""
    adapter, checked = _check(a, b, out, tf32)
    return checked.call(adapter, (a, b), out, stream)


def _check(a: Any, b: Any, out: Any, tf32: bool) -> tuple[Adapter, Checked]:
    adapter = adapter_of(a, "a")
    return adapter, _check_traits(
        traits_of(a, "a", adapter),
        traits_of(b, "b", adapter),
        None if out is None else traits_of(out, "out", adapter),
        bool(tf32),
    )


@functools.lru_cache(maxsize=256)
def _check_traits(a: Traits, b: Traits, out: Traits | None, tf32: bool) -> Checked:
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
    return Checked.of(task, "matmul", a[4], ("a", "b"))


def _broadcast(layout: Layout, batch: tuple[int, ...]) -> Layout:
    own = zip(layout.shape[:-2], layout.strides[:-2], strict=True)
    steps = [0 if length == 1 else stride for length, stride in own]
    strides = (*[0] * (len(batch) - len(steps)), *steps, *layout.strides[-2:])
    return Layout((*batch, *layout.shape[-2:]), strides, layout.pointer_align)
