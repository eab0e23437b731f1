"""What a kernel is asked to compute: everything about a call but its addresses.

Tasks are hashable, so a kernel can plan once per task. Trial copies keep their original's
strides and alignment, so one task describes the caller's arrays and their copies alike.
"""

from __future__ import annotations

import math
from typing import Literal, NamedTuple

import attrs

ConvPass = Literal["forward", "dgrad", "wgrad"]
DType = Literal["float16", "bfloat16", "float32", "float64"]

ITEMSIZE: dict[str, int] = {"float16": 2, "bfloat16": 2, "float32": 4, "float64": 8}


class Layout(NamedTuple):
    """Where an operand's elements lie, relative to the address of the first."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in bytes; any may be zero or negative
    pointer_align: int  # the address is a multiple of 2**pointer_align, which is at most 16

    def is_contiguous(self, itemsize: int) -> bool:
        """Whether the elements are dense and in row-major order."""
        expected = itemsize
        for length, stride in zip(reversed(self.shape), reversed(self.strides), strict=True):
            if length != 1 and stride != expected:
                return False
            expected *= length
        return True

    def transposed(self) -> Layout:
        """With the last two axes exchanged."""
        shape, strides = ((*axes[:-2], axes[-1], axes[-2]) for axes in self[:2])
        return Layout(shape, strides, self.pointer_align)


def dense(shape: tuple[int, ...], itemsize: int) -> Layout:
    """The layout of a new row-major array."""
    steps = (itemsize * math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
    return Layout(shape, tuple(steps), 4)


@attrs.frozen(cache_hash=True, kw_only=True)
class ConvProblem:
    """A convolution's sizes. Every tuple has one entry per spatial axis (one to three)."""

    batch: int
    in_channels: int  # totals over the groups
    out_channels: int
    in_spatial: tuple[int, ...]
    kernel: tuple[int, ...]
    stride: tuple[int, ...]
    padding: tuple[tuple[int, int], ...]  # (before, after)
    dilation: tuple[int, ...]
    groups: int = 1

    @property
    def out_spatial(self) -> tuple[int, ...]:
        axes = zip(
            self.in_spatial, self.kernel, self.stride, self.padding, self.dilation, strict=True
        )
        return tuple(
            (size + before + after - dilation * (kernel - 1) - 1) // stride + 1
            for size, kernel, stride, (before, after), dilation in axes
        )

    @property
    def input_shape(self) -> tuple[int, ...]:
        return (self.batch, *self.in_spatial, self.in_channels)

    @property
    def weight_shape(self) -> tuple[int, ...]:
        return (self.out_channels, *self.kernel, self.in_channels // self.groups)

    @property
    def output_shape(self) -> tuple[int, ...]:
        return (self.batch, *self.out_spatial, self.out_channels)

    @property
    def multiply_adds(self) -> int:
        """The work of any one pass, padding included, as GFLOP/s figures count it."""
        return self.batch * math.prod(self.out_spatial) * math.prod(self.weight_shape)


@attrs.frozen(cache_hash=True, kw_only=True)
class ConvTask:
    """One pass of a convolution over operands of given layouts.

    | pass    | a        | b        | out          |
    | forward | x        | weights  | output       |
    | dgrad   | out_grad | weights  | input's grad |
    | wgrad   | x        | out_grad | weights' grad |
    """

    conv_pass: ConvPass
    problem: ConvProblem
    dtype: DType
    tf32: bool
    a: Layout
    b: Layout
    bias: Layout | None  # [C_out]; forward only
    out: Layout


@attrs.frozen(cache_hash=True, kw_only=True)
class MatmulTask:
    """`out[*batch, m, n] = a[*batch, m, k] @ b[*batch, k, n]`.

    The layouts all have the full batch shape: a broadcast axis has stride zero.
    """

    batch: tuple[int, ...]
    m: int
    n: int
    k: int
    dtype: DType
    tf32: bool
    a: Layout
    b: Layout
    out: Layout
