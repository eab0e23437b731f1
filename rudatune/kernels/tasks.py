"""What a kernel is asked to compute: everything about a call but its addresses.

Tasks are hashable, so a kernel can plan once per task. Trial copies keep their original's
strides and alignment, so one task describes the caller's arrays and their copies alike.
"""

from __future__ import annotations

import math
from typing import Literal, NamedTuple, TypeVar

import attrs

ConvPass = Literal["forward", "dgrad", "wgrad"]
DType = Literal["float16", "bfloat16", "float32", "float64"]
Activation = Literal["relu", "relu6", "silu"]

BOUNDS: dict[str, tuple[float, float]] = {"relu": (0, math.inf), "relu6": (0, 6)}  # they clamp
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

    @property
    def steps(self) -> tuple[int, ...]:
        """The strides, with 0 for an axis of length 1: libraries disagree on its unused stride."""
        return tuple(0 if size == 1 else step for size, step in zip(*self[:2], strict=True))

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
class Task:
    """`out = activation(product of a and b + bias + residual)`. The last three are the epilogue."""

    dtype: DType
    tf32: bool
    a: Layout
    b: Layout
    out: Layout
    bias: Layout | None = None
    residual: Layout | None = None  # of the shape of `out`
    activation: Activation | None = None
    in_place: bool = False  # the residual is what `out` holds before the call
    packed: bool = False  # `b` is dense and never changes, so a kernel may ask for another form

    @property
    def has_epilogue(self) -> bool:
        return bool(self.bias or self.residual or self.activation)


AnyTask = TypeVar("AnyTask", bound=Task)


def without_epilogue(task: AnyTask) -> AnyTask:
    return attrs.evolve(task, bias=None, residual=None, activation=None, in_place=False)


@attrs.frozen(cache_hash=True, kw_only=True)
class ConvTask(Task):
    """One pass of a convolution over operands of given layouts.

    | pass    | a        | b        | out          |
    | forward | x        | weights  | output       |
    | dgrad   | out_grad | weights  | input's grad |
    | wgrad   | x        | out_grad | weights' grad |

    Only the forward pass has an epilogue. Its bias is `[C_out]`.
    """

    conv_pass: ConvPass
    problem: ConvProblem
    # The arrays have PyTorch's order of axes. The layouts above are channels last all the same.
    channels_first: bool = False


@attrs.frozen(cache_hash=True, kw_only=True)
class MatmulTask(Task):
    """`out[*batch, m, n] = a[*batch, m, k] @ b[*batch, k, n]`.

    The layouts all have the full batch shape: a broadcast axis has stride zero. The bias is
    broadcast to the shape of `out`.
    """

    batch: tuple[int, ...]
    m: int
    n: int
    k: int
