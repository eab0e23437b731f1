"""A matmul's operands as the kernels see them."""

from __future__ import annotations

from rudatune.kernels.cuda.plans import Buffer, View, merge_leading_axes
from rudatune.kernels.tasks import MatmulTask


def matrices(task: MatmulTask) -> tuple[View, View, View]:
    """`a[*batch, m, k]`, `b[*batch, n, k]` and `out[*batch, m, n]`: k comes last in both."""
    return (
        View.of(Buffer.A, task.a, task.dtype),
        View.of(Buffer.B, task.b, task.dtype).moved(-1, -2),
        View.of(Buffer.OUT, task.out, task.dtype),
    )


def runs_along_k(operand: View) -> bool:
    """Whether to read an operand of `matrices` along k: yes, unless its other axis is denser."""
    across, along = (abs(stride) for stride in operand.strides[-2:])
    return not 0 < across < along


def fold_batch_into_rows(a: View, b: View, out: View) -> tuple[View, View, View]:
    """One tall matmul in place of a batch that shares its `b`, where the strides allow it."""
    if any(b.strides[:-2]) or not runs_along_k(a):
        return a, b, out
    tall_a, tall_out = merge_leading_axes([a, out], len(a.shape) - 1)
    if len(tall_a.shape) != 2 or not runs_along_k(tall_a):
        return a, b, out
    return tall_a, b.reshaped(b.shape[-2:], b.strides[-2:]), tall_out
