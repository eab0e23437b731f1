"""Copying operands that a kernel cannot read in place, a part of the batch at a time.

The kernels take float32 and float64 with contiguous channels, and contiguous weights. A residual
must have the strides of the result.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence

import attrs
import numpy as np

from rudatune.errors import Unsupported
from rudatune.fork_guard import imported
from rudatune.kernels.cpu.host import NO_EPILOGUE, Epilogue, Host, Kernel, Planner, even_block
from rudatune.kernels.cpu.panels import panels_of
from rudatune.kernels.cpu.views import (
    Array,
    aligned_empty,
    float_type,
    store_rounded,
    view_of,
    widened,
)
from rudatune.kernels.tasks import ITEMSIZE, ConvTask, DType, Layout, dense

CHUNK_BYTES = 8 << 20
ALLOWANCE_BYTES = 16 << 20  # beyond the operands' own size; the kernel needs some too


def compute_type(dtype: DType) -> DType:
    return "float64" if dtype == "float64" else "float32"


def is_readable(layout: Layout, dtype: DType, axis: int = -1) -> bool:
    """Whether it holds aligned floats that a kernel computes in, contiguous along `axis`."""
    itemsize = ITEMSIZE[dtype]
    steps = [step for size, step in zip(layout.shape, layout.strides, strict=True) if size > 1]
    return (
        itemsize >= 4
        and not any(step % itemsize for step in (1 << layout.pointer_align, *steps))
        and (layout.shape[axis] == 1 or layout.strides[axis] == itemsize)
    )


def lies_like(residual: Layout | None, out: Layout, dtype: DType) -> bool:
    """Whether a kernel finds the residual, if any, at one offset from each element of `out`."""
    return residual is None or (residual.steps == out.steps and is_readable(residual, dtype))


def check_workspace(needed: int, layouts: Sequence[Layout], dtype: DType) -> None:
    # A broadcast axis takes no memory, so it does not raise the limit.
    elements = (math.prod(itertools.compress(each.shape, each.strides)) for each in layouts)
    own = sum(elements) * ITEMSIZE[dtype]
    if needed > own + ALLOWANCE_BYTES:
        raise Unsupported(f"converting its operands would take {needed >> 20} MB at once")


def plan_staged_conv(plan: Planner, task: ConvTask, host: Host) -> Kernel:
    """`plan`'s kernel for any layouts and dtype."""
    layouts, weights_at = (task.a, task.b, task.out), 2 if task.conv_pass == "wgrad" else 1
    copies = [not is_readable(layout, task.dtype) for layout in layouts]
    copies[weights_at] |= not layouts[weights_at].is_contiguous(ITEMSIZE[task.dtype])
    has_plain_bias = task.bias is None or is_readable(task.bias, task.dtype)
    if not any(copies) and has_plain_bias and lies_like(task.residual, task.out, task.dtype):
        return plan(task, host)
    return _StagedConv(plan, task, host, copies, weights_at)


def _plan_transpose(task: ConvTask, host: Host, position: int, count: int) -> Kernel | None:
    """Between `count` images of an operand and their dense copy. `None` leaves that to NumPy."""
    layout, itemsize = (task.a, task.b, task.out)[position], ITEMSIZE[task.dtype]
    # The transpose needs aligned float32 or float64, contiguous along some axis.
    if not any(is_readable(layout, task.dtype, axis) for axis in range(1, len(layout.shape))):
        return None
    own = layout._replace(shape=(count, *layout.shape[1:]))
    copy = dense(own.shape, itemsize)
    source, target = (copy, own) if position == 2 else (own, copy)
    # Imported here, so that Numba is loaded only when a compiled kernel first runs.
    plan = imported("rudatune.kernels.cpu.transposes:plan_transpose")
    kernel: Kernel | None = plan(source, target, itemsize, host)
    return kernel


class _StagedConv:
    """A kernel that converts the operands marked in `copies`, a few images at a time.

    A residual is first copied to where the sums will go, and then added in place.
    """

    def __init__(
        self, plan: Planner, task: ConvTask, host: Host, copies: list[bool], weights_at: int
    ) -> None:
        self._task, self._copies, self._weights_at = task, copies, weights_at
        self._layouts, batch = (task.a, task.b, task.out), task.problem.batch
        dtype = compute_type(task.dtype)
        self._float = float_type(itemsize := ITEMSIZE[dtype])
        sizes = [math.prod(each.shape) * itemsize for each in self._layouts]
        weight_bytes = sizes[weights_at]
        image_bytes = sum(sizes[at] // batch for at in range(3) if copies[at] and at != weights_at)
        self._images = min(even_block(batch, CHUNK_BYTES // max(image_bytes, 1), 1), batch)
        if weights_at == 2 and self._images < batch:
            copies[2], weight_bytes = True, 2 * weight_bytes  # a part's sum, and the total
        needed = self._images * image_bytes + copies[weights_at] * weight_bytes
        check_workspace(needed, self._layouts, task.dtype)

        def planned(images: int) -> Kernel:
            staged = []
            for at, layout in enumerate(self._layouts):
                shape = layout.shape if at == weights_at else (images, *layout.shape[1:])
                staged.append(
                    dense(shape, itemsize) if copies[at] else layout._replace(shape=shape)
                )
            part = attrs.evolve(
                task,
                problem=attrs.evolve(task.problem, batch=images),
                dtype=dtype,
                a=staged[0],
                b=staged[1],
                bias=task.bias and dense(task.bias.shape, itemsize),
                residual=task.residual and staged[2],
                in_place=bool(task.residual),
                out=staged[2],
            )
            return plan(part, host)

        self._kernels = {each: planned(each) for each in {self._images, batch % self._images} - {0}}
        self.panels = panels_of(self._kernels[self._images])
        self._transposes = {  # by the operand's position and the length of its first axis
            (at, count): _plan_transpose(task, host, at, count)
            for at, layout in enumerate(self._layouts)
            for count in (layout.shape[:1] if at == weights_at else self._kernels)
            if copies[at]
        }

    def __call__(self, a: int, b: int, epilogue: Epilogue, out: int) -> None:
        task = self._task
        first, second, result = map(
            functools.partial(view_of, dtype=task.dtype), (a, b, out), self._layouts
        )
        chunks = [slice(at, at + self._images) for at in range(0, len(first), self._images)]
        if self._weights_at == 2:
            self._sum_chunks(first, second, result, chunks)
            return
        weights = second if self.panels else self._staged(1, second)  # panels need only an address
        bias = task.bias and widened(view_of(epilogue[0], task.bias, task.dtype), self._float)
        residual = task.residual and view_of(epilogue[1], task.residual, task.dtype)
        # A kernel may refuse a later part's values, and the next candidate needs the residual.
        original = result.copy() if task.in_place and len(chunks) > 1 else None
        try:
            for chunk in chunks:
                target = self._target(result[chunk], None if residual is None else residual[chunk])
                addresses = (
                    0 if bias is None else bias.ctypes.data,
                    0 if residual is None else target.ctypes.data,
                )
                self._run(self._staged(0, first[chunk]), weights, addresses, target)
                if self._copies[2]:
                    self._store(result[chunk], target)
                del target
        except Unsupported:
            if original is not None:
                result[...] = original
            raise

    def _target(self, result: Array, residual: Array | None) -> Array:
        if self._copies[2]:
            return (
                aligned_empty(result.shape, self._float)
                if residual is None
                else widened(residual, self._float)
            )
        if residual is not None and not self._task.in_place:
            result[...] = residual
        return result

    def _sum_chunks(self, x: Array, grad: Array, result: Array, chunks: list[slice]) -> None:
        total = np.empty(result.shape, self._float) if self._copies[2] else result
        part = np.empty_like(total) if len(chunks) > 1 else total
        for chunk in chunks:
            target = part if chunk.start else total
            self._run(self._staged(0, x[chunk]), self._staged(1, grad[chunk]), NO_EPILOGUE, target)
            if chunk.start:
                with np.errstate(all="ignore"):
                    total += part
        if self._copies[2]:
            self._store(result, total)

    def _staged(self, position: int, view: Array) -> Array:
        if not self._copies[position]:
            return view
        if transpose := self._transposes[position, len(view)]:
            copy = aligned_empty(view.shape, self._float)
            transpose(view.ctypes.data, 0, NO_EPILOGUE, copy.ctypes.data)
            return copy
        return widened(view, self._float)

    def _store(self, result: Array, values: Array) -> None:
        if transpose := self._transposes[2, len(result)]:
            transpose(values.ctypes.data, 0, NO_EPILOGUE, result.ctypes.data)
        else:
            store_rounded(result, values)

    def _run(self, a: Array, b: Array, epilogue: Epilogue, out: Array) -> None:
        self._kernels[len(a)](a.ctypes.data, b.ctypes.data, epilogue, out.ctypes.data)
