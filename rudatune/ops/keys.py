"""The keys of the operations: which calls are alike enough to share a winner."""

from __future__ import annotations

import collections
import functools
import math
from typing import Any, Literal, NamedTuple, cast

from rudatune import anchor, pow2_factor, stride_align
from rudatune.kernels.tasks import ITEMSIZE, ConvTask, DType, Layout, MatmulTask

# Just under the square root of two, so that every second power rounds up to a power of two.
HALF_OCTAVE = 1.41421356


class Alignment(NamedTuple):
    """Exponents of two, which say how wide an operand's accesses may be."""

    stride: int  # in bytes; 0 unless the innermost axis is contiguous
    shape: int  # of the innermost axis's length, and at most `stride`
    pointer: int


class ConvKey(NamedTuple):
    """The key of a convolution pass. `a`, `b` and `out` are as in `ConvTask`."""

    kernel: tuple[int, ...]
    stride: tuple[int, ...]
    padding: tuple[tuple[int, int], ...]
    dilation: tuple[int, ...]
    groups: int
    bias: bool
    dtype: DType
    tf32: bool
    batch: int  # this and the next three are anchored
    in_channels: int
    out_channels: int
    in_spatial: tuple[int, ...]
    a: Alignment
    b: Alignment
    out: Alignment


Order = Literal["row", "column", "strided"]  # which of a matrix's axes is contiguous


class MatmulKey(NamedTuple):
    """The key of a matrix product. `batch` is the product of the leading axes."""

    batch: int  # this and the next three are anchored
    m: int
    n: int
    k: int
    dtype: DType
    tf32: bool
    a_order: Order
    b_order: Order
    out_order: Order
    a: Alignment
    b: Alignment
    out: Alignment


# A call with none of these additions has the plain key, which earlier results are stored under.
FusedConvKey = collections.namedtuple(  # type: ignore[misc]
    "FusedConvKey", [*ConvKey._fields, "residual", "activation", "packed"]
)
FusedMatmulKey = collections.namedtuple(  # type: ignore[misc]
    "FusedMatmulKey", [*MatmulKey._fields, "bias", "residual", "activation", "packed"]
)


def conv_key(a: Any, b: Any, epilogue: Any, out: Any, task: ConvTask, stream: int) -> ConvKey:
    return key_of_conv(task)


def matmul_key(a: Any, b: Any, epilogue: Any, out: Any, task: MatmulTask, stream: int) -> MatmulKey:
    return key_of_matmul(task)


def key_of(task: ConvTask | MatmulTask) -> ConvKey | MatmulKey:
    return key_of_conv(task) if isinstance(task, ConvTask) else key_of_matmul(task)


def is_packed(key: ConvKey | MatmulKey) -> bool:
    return getattr(key, "packed", False)


@functools.lru_cache(maxsize=256)
def key_of_conv(task: ConvTask) -> ConvKey:
    problem, itemsize = task.problem, ITEMSIZE[task.dtype]
    key = ConvKey(
        kernel=problem.kernel,
        stride=problem.stride,
        padding=problem.padding,
        dilation=problem.dilation,
        groups=problem.groups,
        bias=task.bias is not None,
        dtype=task.dtype,
        tf32=task.tf32,
        batch=anchor(problem.batch),
        in_channels=anchor(problem.in_channels),
        out_channels=anchor(problem.out_channels),
        in_spatial=tuple(map(anchor, problem.in_spatial)),
        a=_alignment(task.a, itemsize),
        b=_alignment(task.b, itemsize),
        out=_alignment(task.out, itemsize),
    )
    additions = bool(task.residual), task.activation, task.packed
    return cast("ConvKey", FusedConvKey._make(key + additions)) if any(additions) else key


@functools.lru_cache(maxsize=256)
def key_of_matmul(task: MatmulTask) -> MatmulKey:
    itemsize = ITEMSIZE[task.dtype]
    layouts = task.a, task.b, task.out
    orders = [_order(layout, itemsize) for layout in layouts]
    a, b, out = (
        _alignment(layout.transposed() if order == "column" else layout, itemsize)
        for layout, order in zip(layouts, orders, strict=True)
    )
    key = MatmulKey(
        batch=anchor(math.prod(task.batch)),
        m=anchor(task.m, base=HALF_OCTAVE),
        n=anchor(task.n, base=HALF_OCTAVE),
        k=anchor(task.k),
        dtype=task.dtype,
        tf32=task.tf32,
        a_order=orders[0],
        b_order=orders[1],
        out_order=orders[2],
        a=a,
        b=b,
        out=out,
    )
    additions = bool(task.bias), bool(task.residual), task.activation, task.packed
    return cast("MatmulKey", FusedMatmulKey._make(key + additions)) if any(additions) else key


def _alignment(layout: Layout, itemsize: int) -> Alignment:
    is_dense = layout.shape[-1] == 1 or layout.strides[-1] == itemsize
    stride = stride_align(layout.steps) if is_dense else 0
    return Alignment(stride, min(pow2_factor(layout.shape[-1]), stride), layout.pointer_align)


def _order(layout: Layout, itemsize: int) -> Order:
    (rows, columns), (row_step, column_step) = layout.shape[-2:], layout.strides[-2:]
    if columns == 1 or column_step == itemsize:
        return "row"
    return "column" if rows == 1 or row_step == itemsize else "strided"
