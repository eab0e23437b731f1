"""The references: any strides, 64-bit indices, float64 sums, and no workspace.

They follow the definitions, and share no index arithmetic with the kernels that they check.
Each result's sum is an outer loop (over taps, or wgrad's pixels) of dot products. One thread
computes it, or several where that coalesces the loads or the sum is very long. A large problem is
cut into several launches, so that none runs long enough to trip a display's watchdog.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import attrs
from numba import cuda

from rudatune.kernels.cuda import instructions as isa
from rudatune.kernels.cuda import window
from rudatune.kernels.cuda.activation import Epilogue, activated
from rudatune.kernels.cuda.compiler import KernelSource
from rudatune.kernels.cuda.elements import Element
from rudatune.kernels.cuda.instructions import WARP, Shared
from rudatune.kernels.cuda.matrices import bias_row, matrices
from rudatune.kernels.cuda.parameters import Int64, ceil_div
from rudatune.kernels.cuda.plans import Gpu, LaunchPlan, PlannedEpilogue, View, fit_leading_axes
from rudatune.kernels.cuda.tracing import Value, constant, ptx, shared_memory, traced
from rudatune.kernels.tasks import ConvTask, MatmulTask

MAX_LAUNCH_TERMS = 2**31  # multiply-adds; about 0.1 s of float64 on a small GPU
MAX_THREAD_TERMS = 2**16  # a longer sum is shared, by up to a whole block

_THREADS = 256
_MIN_DOT_TERMS = 4  # for each thread, where threads share a dot product to coalesce their loads
_TERMS_PER_RESULT = 16  # what finding a result's addresses is counted as
_SPATIAL_AXES = 3
_BATCH_AXES = 3


class SharedAxis(NamedTuple):
    """An axis and its byte strides in three arrays: x, weights and y; or a, b and out."""

    length: Int64
    first: Int64
    second: Int64
    third: Int64
    residual: Int64 = 0  # and in the residual


class SpatialAxis(NamedTuple):
    """One spatial axis of a convolution. The arrays' strides are in bytes."""

    in_size: Int64
    out_size: Int64
    kernel: Int64
    stride: Int64
    dilation: Int64
    padding: Int64
    x_stride: Int64
    weight_stride: Int64
    y_stride: Int64
    residual_stride: Int64


class ConvShape(NamedTuple):
    """The sizes and strides of any convolution pass."""

    images: SharedAxis
    groups: SharedAxis
    in_channels: SharedAxis  # of one group
    out_channels: SharedAxis
    spatial: tuple[SpatialAxis, ...]
    bias_stride: Int64


class MatmulShape(NamedTuple):
    """The sizes and strides of a batched matmul."""

    batch: tuple[SharedAxis, ...]
    m: SharedAxis
    n: SharedAxis
    k: SharedAxis
    bias_stride: Int64


class ThreadLayout(NamedTuple):
    """The results of one launch. A thread's index in its block is `[outer, result, inner]`."""

    first: Int64
    end: Int64
    outer: Int64  # threads that share a result's outer loop
    results: Int64  # of one block
    inner: Int64  # threads that share a dot product


class Primitives(NamedTuple):
    """The device functions that the four kernels share."""

    locate: Any
    load: Any
    dot: Any
    finish: Any


@attrs.frozen
class Fallback:
    """The reference kernel of one operation and dtype."""

    operation: str  # a convolution pass, or matmul
    element: Element
    threads = _THREADS
    shared_bytes = _THREADS * 8

    def source(self) -> KernelSource:
        kernel = _KERNELS[self.operation](_primitives(self.element))
        name = f"{self.operation}_fallback"
        if self.operation == "matmul":
            return KernelSource(name, kernel, 3, (Epilogue, MatmulShape, ThreadLayout), _BATCH_AXES)
        return KernelSource(name, kernel, 3, (Epilogue, ConvShape, ThreadLayout), _SPATIAL_AXES)


def _device_function(function: Callable[..., Any]) -> Any:
    return cuda.jit(device=True, forceinline=True)(function)


_inside = _device_function(lambda axis, position: 0 <= position < axis.in_size)


def _primitives(element: Element) -> Primitives:
    float64 = Element("float64", element.arch)
    indices = traced(lambda: (isa.block_index().wide(), isa.thread_index().wide()))

    @traced
    def load(address: Value) -> Value:
        number = element.load(address, constant(True, "b"))
        if element.size < 8:
            (number,) = ptx("cvt.f64.f32 $0, $1;", "d", number, pure=True)
        return number

    @traced
    def store(address: Value, number: Value, activation: Value) -> None:
        (number,) = activated(activation, [number])
        if element.size < 8:
            (number,) = ptx("cvt.rn.f32.f64 $0, $1;", "f", number, pure=True)
        element.store(address, number, constant(True, "b"))

    @traced
    def publish(total: Value) -> None:
        isa.store_shared(Shared(shared_memory() + isa.thread_index() * 8), float64.encode([total]))
        isa.sync_block()

    @traced
    def total_of(thread: Value) -> Value:
        return float64.decode(isa.load_shared(Shared(shared_memory() + thread.narrow() * 8), 2))[0]

    @_device_function
    def locate(layout: ThreadLayout) -> Any:
        """The result's index, and this thread's place among its outer and its inner threads."""
        block, thread = indices()
        rest, inner = divmod(thread, layout.inner)
        outer, result = divmod(rest, layout.results)
        # Threads past the end repeat the last result, so that all of them reach the barrier.
        return min(layout.first + block * layout.results + result, layout.end - 1), outer, inner

    @_device_function
    def dot(left: int, right: int, strides: Any, begin: int, end: int, step: int) -> float:
        total = 0.0
        while begin < end:
            total += load(left + begin * strides[0]) * load(right + begin * strides[1])
            begin += step
        return total

    @_device_function
    def finish(layout: ThreadLayout, address: int, total: float, epilogue: Epilogue) -> None:
        """The first of a result's threads adds up their totals, in a fixed order, and stores."""
        block, thread = indices()
        publish(total)
        result, inner = divmod(thread, layout.inner)
        if inner == 0 and result < min(
            layout.results, layout.end - layout.first - block * layout.results
        ):
            total = 0.0
            for outer in range(layout.outer):
                for other in range(layout.inner):
                    total += total_of(outer * layout.results * layout.inner + thread + other)
            store(address, total, epilogue.activation)

    return Primitives(locate, load, dot, finish)


def _forward(primitives: Primitives) -> Callable[..., None]:
    locate, load, dot, finish = primitives

    def forward(x: int, weights: int, y: int, epilogue: Any, shape: ConvShape, layout: Any) -> None:
        # x: [N, D, H, W, G, C_in]; weights: [G, C_out, kD, kH, kW, C_in]; y: [N, D, H, W, G, C_out]
        index, outer, inner = locate(layout)
        depth, height, width = shape.spatial
        index, channel = divmod(index, shape.out_channels.length)
        index, group = divmod(index, shape.groups.length)
        index, out_w = divmod(index, width.out_size)
        index, out_h = divmod(index, height.out_size)
        image, out_d = divmod(index, depth.out_size)
        x += image * shape.images.first + group * shape.groups.first
        weights += group * shape.groups.second + channel * shape.out_channels.second
        summed, total = shape.in_channels, 0.0
        strides = summed.first, summed.second
        if epilogue.bias and outer + inner == 0:
            place = group * shape.out_channels.length + channel
            total = load(epilogue.bias + place * shape.bias_stride)
        if epilogue.residual and outer + inner == 0:
            place = image * shape.images.residual + group * shape.groups.residual
            place += out_d * depth.residual_stride + out_h * height.residual_stride
            place += out_w * width.residual_stride + channel * shape.out_channels.residual
            total += load(epilogue.residual + place)
        while outer < depth.kernel * height.kernel * width.kernel:
            rest, tap_w = divmod(outer, width.kernel)
            tap_d, tap_h = divmod(rest, height.kernel)
            d = out_d * depth.stride + tap_d * depth.dilation - depth.padding
            h = out_h * height.stride + tap_h * height.dilation - height.padding
            w = out_w * width.stride + tap_w * width.dilation - width.padding
            if _inside(depth, d) and _inside(height, h) and _inside(width, w):
                pixel = x + d * depth.x_stride + h * height.x_stride + w * width.x_stride
                tap = weights + tap_d * depth.weight_stride
                tap += tap_h * height.weight_stride + tap_w * width.weight_stride
                total += dot(pixel, tap, strides, inner, summed.length, layout.inner)
            outer += layout.outer
        y += image * shape.images.third + group * shape.groups.third
        y += out_d * depth.y_stride + out_h * height.y_stride + out_w * width.y_stride
        finish(layout, y + channel * shape.out_channels.third, total, epilogue)

    return forward


def _dgrad(primitives: Primitives) -> Callable[..., None]:
    locate, _, dot, finish = primitives

    @_device_function
    def reached_from(axis: SpatialAxis, position: int, tap: int) -> Any:
        """The output position whose window has this tap at `position`, or -1."""
        out, remainder = divmod(position + axis.padding - tap * axis.dilation, axis.stride)
        return out if remainder == 0 and 0 <= out < axis.out_size else -1

    def dgrad(x: int, weights: int, y: int, epilogue: Any, shape: ConvShape, layout: Any) -> None:
        # As in forward, but x is written: it and y are gradients.
        index, outer, inner = locate(layout)
        depth, height, width = shape.spatial
        index, channel = divmod(index, shape.in_channels.length)
        index, group = divmod(index, shape.groups.length)
        index, in_w = divmod(index, width.in_size)
        index, in_h = divmod(index, height.in_size)
        image, in_d = divmod(index, depth.in_size)
        y += image * shape.images.third + group * shape.groups.third
        weights += group * shape.groups.second + channel * shape.in_channels.second
        summed, total = shape.out_channels, 0.0
        strides = summed.third, summed.second
        while outer < depth.kernel * height.kernel * width.kernel:
            rest, tap_w = divmod(outer, width.kernel)
            tap_d, tap_h = divmod(rest, height.kernel)
            d = reached_from(depth, in_d, tap_d)
            h = reached_from(height, in_h, tap_h)
            w = reached_from(width, in_w, tap_w)
            if min(d, h, w) >= 0:
                pixel = y + d * depth.y_stride + h * height.y_stride + w * width.y_stride
                tap = weights + tap_d * depth.weight_stride
                tap += tap_h * height.weight_stride + tap_w * width.weight_stride
                total += dot(pixel, tap, strides, inner, summed.length, layout.inner)
            outer += layout.outer
        x += image * shape.images.first + group * shape.groups.first
        x += in_d * depth.x_stride + in_h * height.x_stride + in_w * width.x_stride
        finish(layout, x + channel * shape.in_channels.first, total, epilogue)

    return dgrad


def _wgrad(primitives: Primitives) -> Callable[..., None]:
    locate, _, dot, finish = primitives

    def wgrad(x: int, weights: int, y: int, epilogue: Any, shape: ConvShape, layout: Any) -> None:
        # As in forward, but the weights are written: they and y are gradients.
        index, outer, inner = locate(layout)
        depth, height, width = shape.spatial
        index, in_channel = divmod(index, shape.in_channels.length)
        index, tap_w = divmod(index, width.kernel)
        index, tap_h = divmod(index, height.kernel)
        index, tap_d = divmod(index, depth.kernel)
        group, out_channel = divmod(index, shape.out_channels.length)
        x += group * shape.groups.first + in_channel * shape.in_channels.first
        y += group * shape.groups.third + out_channel * shape.out_channels.third
        summed, total = shape.images, 0.0
        strides = summed.first, summed.third
        while outer < depth.out_size * height.out_size * width.out_size:
            rest, out_w = divmod(outer, width.out_size)
            out_d, out_h = divmod(rest, height.out_size)
            d = out_d * depth.stride + tap_d * depth.dilation - depth.padding
            h = out_h * height.stride + tap_h * height.dilation - height.padding
            w = out_w * width.stride + tap_w * width.dilation - width.padding
            if _inside(depth, d) and _inside(height, h) and _inside(width, w):
                pixel = x + d * depth.x_stride + h * height.x_stride + w * width.x_stride
                grad = y + out_d * depth.y_stride + out_h * height.y_stride + out_w * width.y_stride
                total += dot(pixel, grad, strides, inner, summed.length, layout.inner)
            outer += layout.outer
        weights += group * shape.groups.second + out_channel * shape.out_channels.second
        weights += tap_d * depth.weight_stride + tap_h * height.weight_stride
        weights += tap_w * width.weight_stride + in_channel * shape.in_channels.second
        finish(layout, weights, total, epilogue)

    return wgrad


def _matmul(primitives: Primitives) -> Callable[..., None]:
    locate, load, dot, finish = primitives

    def matmul(a: int, b: int, out: int, epilogue: Any, shape: MatmulShape, layout: Any) -> None:
        # a: [*batch, m, k]; b: [*batch, k, n]; out: [*batch, m, n]
        index, _, inner = locate(layout)
        bias, residual = (
            epilogue.bias + index % shape.n.length * shape.bias_stride,
            epilogue.residual,
        )
        for axis in (shape.n, shape.m, shape.batch[2], shape.batch[1], shape.batch[0]):
            index, position = divmod(index, axis.length)
            a += position * axis.first
            b += position * axis.second
            out += position * axis.third
            residual += position * axis.residual
        strides = shape.k.first, shape.k.second
        total = dot(a, b, strides, inner, shape.k.length, layout.inner)
        if epilogue.bias and inner == 0:
            total += load(bias)
        if epilogue.residual and inner == 0:
            total += load(residual)
        finish(layout, out, total, epilogue)

    return matmul


_KERNELS = {"forward": _forward, "dgrad": _dgrad, "wgrad": _wgrad, "matmul": _matmul}


def plan_conv_fallback(gpu: Gpu, task: ConvTask) -> LaunchPlan:
    x, weights, y, bias, residual = window.operands(task, _SPATIAL_AXES)
    addend = residual or y
    spatial = tuple(
        SpatialAxis(
            *(x.shape[axis], y.shape[axis], kernel, stride, dilation, before),
            *(x.strides[axis], weights.strides[axis + 1], y.strides[axis], addend.strides[axis]),
        )
        for axis, (kernel, stride, dilation, before, _) in enumerate(
            window.axis_options(task.problem, _SPATIAL_AXES), start=1
        )
    )
    shape = ConvShape(
        images=SharedAxis(x.shape[0], x.strides[0], 0, y.strides[0], addend.strides[0]),
        groups=SharedAxis(
            x.shape[-2], x.strides[-2], weights.strides[0], y.strides[-2], addend.strides[-2]
        ),
        in_channels=SharedAxis(x.shape[-1], x.strides[-1], weights.strides[-1], 0),
        out_channels=SharedAxis(
            y.shape[-1], 0, weights.strides[1], y.strides[-1], addend.strides[-1]
        ),
        spatial=spatial,
        bias_stride=task.bias.strides[0] if task.bias else 0,
    )
    taps = math.prod(task.problem.kernel)
    terms = {
        "forward": (taps, x.shape[-1]),
        "dgrad": (taps, y.shape[-1]),
        "wgrad": (math.prod(task.problem.out_spatial), x.shape[0]),
    }[task.conv_pass]
    plan, variant = LaunchPlan(gpu), Fallback(task.conv_pass, Element(task.dtype, gpu.arch))
    along_dot = task.conv_pass == "forward" and weights.strides[-1] == weights.itemsize
    epilogue = PlannedEpilogue(bias, residual, task.activation)
    _launch(plan, variant, (x, weights, y), epilogue, shape, task.out.shape, terms, along_dot)
    return plan


def plan_matmul_fallback(gpu: Gpu, task: MatmulTask) -> LaunchPlan:
    plan, variant = LaunchPlan(gpu), Fallback("matmul", Element(task.dtype, gpu.arch))
    (*views, residual), bias = matrices(task), bias_row(task)
    for a, b, out, addend in fit_leading_axes([*views, residual or views[2]], 2, _BATCH_AXES):
        axes = zip(out.shape, a.strides, b.strides, out.strides, addend.strides, strict=True)
        shape = MatmulShape(
            batch=tuple(SharedAxis(*axis) for axis in axes)[:_BATCH_AXES],
            m=SharedAxis(task.m, a.strides[-2], 0, out.strides[-2], addend.strides[-2]),
            n=SharedAxis(task.n, 0, b.strides[-2], out.strides[-1], addend.strides[-1]),
            k=SharedAxis(task.k, a.strides[-1], b.strides[-1], 0),
            bias_stride=bias.strides[0] if bias else 0,
        )
        epilogue = PlannedEpilogue(bias, residual and addend, task.activation)
        along_dot = b.strides[-1] == b.itemsize
        _launch(plan, variant, (a, b, out), epilogue, shape, out.shape, (1, task.k), along_dot)
    return plan


def _launch(
    plan: LaunchPlan,
    variant: Fallback,
    operands: Sequence[View],
    epilogue: PlannedEpilogue,
    shape: tuple[Any, ...],
    out_shape: Sequence[int],
    terms: tuple[int, int],
    along_dot: bool,
) -> None:
    """`terms` are the lengths of the outer loop and of a dot product.

    `along_dot` says that the second operand is contiguous along the dot product, and not from one
    result to the next, so that its loads coalesce only if adjacent threads share a dot product.
    """
    (dots, length), outer, inner = terms, 1, 1
    while along_dot and inner < WARP and 2 * inner * _MIN_DOT_TERMS <= length:
        inner *= 2
    while outer * inner < _THREADS and dots * length > MAX_THREAD_TERMS * outer * inner:
        outer, inner = (2 * outer, inner) if 2 * outer <= dots else (outer, 2 * inner)
    results, per_block = math.prod(out_shape), _THREADS // (outer * inner)
    block_terms = per_block * (dots * length + _TERMS_PER_RESULT)
    per_launch = per_block * max(1, MAX_LAUNCH_TERMS // block_terms)
    for first in range(0, results, per_launch):
        layout = ThreadLayout(first, min(results, first + per_launch), outer, per_block, inner)
        blocks = ceil_div(layout.end - first, per_block)
        plan.launch(variant, blocks, operands, shape, layout, epilogue=epilogue)
