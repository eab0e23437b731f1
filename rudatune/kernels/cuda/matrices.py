"""A matmul's operands as the kernels see them."""

from __future__ import annotations

from rudatune.kernels.cuda.plans import Buffer, View, merge_leading_axes
from rudatune.kernels.tasks import MatmulTask

Matrices = tuple[View, View, View, View | None]


def matrices(task: MatmulTask) -> Matrices:
    """`a[*batch, m, k]`, `b[*batch, n, k]`, `out[*batch, m, n]` and the residual, if any."""
    return (
        View.of(Buffer.A, task.a, task.dtype),
        View.of(Buffer.B, task.b, task.dtype).moved(-1, -2),
        View.of(Buffer.OUT, task.out, task.dtype),
        task.residual and View.of(Buffer.RESIDUAL, task.residual, task.dtype),
    )


def bias_row(task: MatmulTask) -> View | None:
    """`bias[n]`"""
    bias = task.bias and View.of(Buffer.BIAS, task.bias, task.dtype)
    return bias and bias.reshaped(bias.shape[-1:], bias.strides[-1:])


def runs_along_k(operand: View) -> bool:
    """Whether to read an operand of `matrices` along k: yes, unless its other axis is denser."""
    across, along = (abs(stride) for stride in operand.strides[-2:])
    return not 0 < across < along


def fold_batch_into_rows(a: View, b: View, out: View, residual: View | None) -> Matrices:
    """One tall matmul in place of a batch that shares its `b`, where the strides allow it."""
    if any(b.strides[:-2]) or not runs_along_k(a):
        return a, b, out, residual
    tall_a, tall_out, tall_residual = merge_leading_axes(
        [a, out, residual or out], len(a.shape) - 1
    )
    if len(tall_a.shape) != 2 or not runs_along_k(tall_a):
        return a, b, out, residual
    return tall_a, b.reshaped(b.shape[-2:], b.strides[-2:]), tall_out, residual and tall_residual
