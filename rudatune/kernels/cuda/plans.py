"""The kernel launches that compute one task. Planning needs neither a driver nor addresses."""

from __future__ import annotations

import enum
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import attrs
import numpy as np

from rudatune.errors import Unsupported
from rudatune.kernels.cuda.activation import CODES
from rudatune.kernels.cuda.compiler import Variant
from rudatune.kernels.cuda.instructions import CHUNK
from rudatune.kernels.cuda.parameters import flatten, round_up
from rudatune.kernels.tasks import ITEMSIZE, Activation, DType, Layout

MAX_WORKSPACE_BYTES = 2**31
# Sizes stay this far under 2**31 so that a tile, or a pipeline, can overshoot them.
MAX_INDEX = 2**31 - 2**24


@attrs.frozen
class Gpu:
    """What planning needs to know of a device."""

    arch: int  # 90 for sm_90
    multiprocessors: int
    shared_bytes: int  # the most that one block may ask for


class Buffer(enum.IntEnum):
    """The addresses that a plan is run with."""

    A = 0
    B = 1
    BIAS = 2
    RESIDUAL = 3
    OUT = 4
    WORKSPACE = 5


class View(NamedTuple):
    """Strided elements in one of the buffers."""

    buffer: Buffer
    offset: int  # in bytes, as are the strides
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # zero where the length is 1
    dtype: DType
    aligned: bool  # whether the buffer's address is a multiple of a chunk

    @staticmethod
    def of(buffer: Buffer, layout: Layout, dtype: DType) -> View:
        view = View(buffer, 0, (), (), dtype, 2**layout.pointer_align >= CHUNK)
        return view.reshaped(layout.shape, layout.strides)

    @property
    def itemsize(self) -> int:
        return ITEMSIZE[self.dtype]

    @property
    def span(self) -> int:
        """Bytes from the lowest element to the end of the highest."""
        reach = zip(self.shape, self.strides, strict=True)
        return sum((length - 1) * abs(stride) for length, stride in reach) + self.itemsize

    @property
    def chunk_strides(self) -> tuple[int, ...]:
        """The strides of all axes but the last, for a view that `is_chunked`."""
        return tuple(stride // CHUNK for stride in self.strides[:-1])

    @property
    def is_chunked(self) -> bool:
        """Whether every line along the last axis is a whole number of aligned chunks."""
        return (
            self.aligned
            and self.strides[-1] == self.itemsize
            and not any(
                size % CHUNK
                for size in (self.offset, self.shape[-1] * self.itemsize, *self.strides[:-1])
            )
        )

    @property
    def is_dense(self) -> bool:
        return Layout(self.shape, self.strides, 0).is_contiguous(self.itemsize)

    def reshaped(self, shape: Sequence[int], strides: Sequence[int]) -> View:
        strides = [0 if n == 1 else stride for n, stride in zip(shape, strides, strict=True)]
        return self._replace(shape=tuple(shape), strides=tuple(strides))

    def first(self) -> View:
        """The first entry along the first axis."""
        return self._replace(shape=self.shape[1:], strides=self.strides[1:])

    def split(self, axis: int, outer: int) -> View:
        """The same elements, with `axis` cut into `outer` runs."""
        axis %= len(self.shape)
        inner, stride = self.shape[axis] // outer, self.strides[axis]
        return self.reshaped(
            (*self.shape[:axis], outer, inner, *self.shape[axis + 1 :]),
            (*self.strides[:axis], inner * stride, stride, *self.strides[axis + 1 :]),
        )

    def moved(self, axis: int, to: int) -> View:
        order = list(range(len(self.shape)))
        order.insert(to % len(order), order.pop(axis))
        return self.reshaped([self.shape[i] for i in order], [self.strides[i] for i in order])

    def with_axes(self, at: int, count: int) -> View:
        """The same elements, with `count` more axes of length 1."""
        return self.reshaped(
            (*self.shape[:at], *[1] * count, *self.shape[at:]),
            (*self.strides[:at], *[0] * count, *self.strides[at:]),
        )


class TensorMap(NamedTuple):
    """How TMA reads a view. Boxes and corners list the innermost axis first."""

    view: View
    box: tuple[int, ...]  # in im2col mode: channels, pixels
    lower_corner: tuple[int, ...] = ()  # these three only in im2col mode
    upper_corner: tuple[int, ...] = ()
    steps: tuple[int, ...] = ()


class PlannedEpilogue(NamedTuple):
    """What becomes a kernel's `Epilogue`. A view is `None` only if the task has no such operand."""

    bias: View | None = None
    residual: View | None = None
    activation: Activation | None = None


class Launch(NamedTuple):
    """One kernel launch, with buffers and offsets in place of addresses."""

    variant: Variant
    blocks: int
    tensor_maps: tuple[TensorMap, ...]  # the kernel's parameters, in this order
    pointers: tuple[tuple[Buffer, int], ...]
    scalars: tuple[Any, ...]


@attrs.define
class LaunchPlan:
    """The launches that compute a task, in order, and the workspace that they share."""

    gpu: Gpu
    launches: list[Launch] = attrs.Factory(list)
    workspace_bytes: int = 0

    def scratch(self, shape: Sequence[int], dtype: DType) -> View:
        """A dense array in the workspace."""
        strides = [ITEMSIZE[dtype] * math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
        view = View(Buffer.WORKSPACE, self.workspace_bytes, (), (), dtype, aligned=True)
        self.workspace_bytes += round_up(math.prod(shape) * ITEMSIZE[dtype], 256)
        if self.workspace_bytes > MAX_WORKSPACE_BYTES:
            raise Unsupported(
                f"it needs {self.workspace_bytes} bytes of workspace, over the limit of "
                f"{MAX_WORKSPACE_BYTES}"
            )
        return view.reshaped(shape, strides)

    def launch(
        self,
        variant: Variant,
        blocks: int,
        operands: Sequence[TensorMap | View],
        *parameters: tuple[Any, ...],
        epilogue: PlannedEpilogue | None = None,
    ) -> None:
        """Appends a launch. The kernel takes an `Epilogue`, if any, before its `parameters`."""
        if blocks >= 2**31:
            raise Unsupported(f"it needs {blocks} blocks, and a grid holds under 2**31")
        maps = tuple(operand for operand in operands if isinstance(operand, TensorMap))
        pointers = [(each.buffer, each.offset) for each in operands if isinstance(each, View)]
        scalars = [scalar for group in parameters for scalar in flatten(group)]
        if epilogue is not None:
            for view, null in (epilogue.bias, Buffer.BIAS), (epilogue.residual, Buffer.RESIDUAL):
                pointers.append((view.buffer, view.offset) if view else (null, 0))
            scalars.insert(0, np.int32(CODES[epilogue.activation]))
        self.launches.append(Launch(variant, blocks, maps, tuple(pointers), tuple(scalars)))


def require_32_bit_indices(*views: View | None) -> None:
    for view in filter(None, views):
        elements = max(math.prod(view.shape), view.span // view.itemsize)
        if elements > MAX_INDEX:
            raise Unsupported(f"it indexes in 32 bits, and an operand spans {elements} elements")


def merge_leading_axes(views: Sequence[View], leading: int) -> list[View]:
    """Views of the same elements, with as few of the first `leading` axes as all allow.

    The views have the same lengths on those axes.
    """
    lengths: list[int] = []
    strides: list[list[int]] = []  # per axis, one for each view
    for axis, length in enumerate(views[0].shape[:leading]):
        own = [view.strides[axis] for view in views]
        if strides and strides[-1] == [stride * length for stride in own]:
            lengths[-1] *= length
            strides[-1] = own
        elif length > 1:
            lengths.append(length)
            strides.append(own)
    return [
        view.reshaped(
            (*lengths, *view.shape[leading:]),
            (*(axis[index] for axis in strides), *view.strides[leading:]),
        )
        for index, view in enumerate(views)
    ]


def fit_leading_axes(views: Sequence[View], trailing: int, count: int) -> Iterator[list[View]]:
    """Cuts the views into pieces that have exactly `count` axes before the last `trailing`.

    There is one piece, unless the leading axes are too many even after merging.
    """
    views = merge_leading_axes(views, len(views[0].shape) - trailing)
    excess = len(views[0].shape) - trailing - count
    if excess <= 0:
        yield [view.with_axes(0, -excess) for view in views]
        return
    for index in itertools.product(*map(range, views[0].shape[:excess])):
        yield [
            view._replace(
                offset=view.offset + sum(i * view.strides[axis] for axis, i in enumerate(index)),
                shape=view.shape[excess:],
                strides=view.strides[excess:],
            )
            for view in views
        ]
