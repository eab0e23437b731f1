"""The references: one thread for each result, any strides, 64-bit indices, float64 sums.

They follow the definitions, and share no index arithmetic with the kernels that they check.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import attrs
from numba import cuda

from rudatune.kernels.cuda import instructions as isa
from rudatune.kernels.cuda import window
from rudatune.kernels.cuda.compiler import KernelSource
from rudatune.kernels.cuda.elements import Element
from rudatune.kernels.cuda.matrices import matrices
from rudatune.kernels.cuda.parameters import Int64, ceil_div
from rudatune.kernels.cuda.plans import Gpu, LaunchPlan, fit_leading_axes
from rudatune.kernels.cuda.tracing import Value, constant, ptx, traced
from rudatune.kernels.tasks import ConvTask, MatmulTask

_THREADS = 128
_SPATIAL_AXES = 3
_BATCH_AXES = 3


class SharedAxis(NamedTuple):
    """An axis and its byte strides in three arrays: x, weights and y; or a, b and out."""

    length: Int64
    first: Int64
    second: Int64
    third: Int64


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


class ConvShape(NamedTuple):
    results: Int64
    images: SharedAxis
    groups: SharedAxis
    in_channels: SharedAxis  # of one group
    out_channels: SharedAxis
    spatial: tuple[SpatialAxis, ...]
    bias_stride: Int64


class MatmulShape(NamedTuple):
    results: Int64
    batch: tuple[SharedAxis, ...]
    m: SharedAxis
    n: SharedAxis
    k: SharedAxis


class Primitives(NamedTuple):
    """The device functions that depend on the dtype. `dot` runs along one axis of two arrays."""

    thread: Any
    load: Any
    dot: Any
    store: Any


@attrs.frozen
class Fallback:
    """The reference kernel of one operation and dtype."""

    operation: str  # a convolution pass, or matmul
    element: Element
    threads = _THREADS
    shared_bytes = 0

    def source(self) -> KernelSource:
        kernel = _KERNELS[self.operation](_primitives(self.element))
        name = f"{self.operation}_fallback"
        if self.operation == "matmul":
            return KernelSource(name, kernel, 3, (MatmulShape,), _BATCH_AXES)
        return KernelSource(name, kernel, 4, (ConvShape,), _SPATIAL_AXES)


def _device_function(function: Callable[..., Any]) -> Any:
    return cuda.jit(device=True, forceinline=True)(function)


_inside = _device_function(lambda axis, position: 0 <= position < axis.in_size)


def _primitives(element: Element) -> Primitives:
    @traced
    def thread() -> Value:
        return isa.block_index().wide() * _THREADS + isa.thread_index().wide()

    @traced
    def load(address: Value) -> Value:
        number = element.load(address, constant(True, "b"))
        return (
            number if element.size == 8 else ptx("cvt.f64.f32 $0, $1;", "d", number, pure=True)[0]
        )

    @traced
    def store(address: Value, number: Value) -> None:
        if element.size < 8:
            (number,) = ptx("cvt.rn.f32.f64 $0, $1;", "f", number, pure=True)
        element.store(address, number, constant(True, "b"))

    @_device_function
    def dot(left: int, left_stride: int, right: int, right_stride: int, length: int) -> float:
        total = 0.0
        for index in range(length):
            total += load(left + index * left_stride) * load(right + index * right_stride)
        return total

    return Primitives(thread, load, dot, store)


def _forward(primitives: Primitives) -> Callable[..., None]:
    thread, load, dot, store = primitives

    def forward(x: int, weights: int, bias: int, y: int, shape: ConvShape) -> None:
        # x: [N, D, H, W, G, C_in]; weights: [G, C_out, kD, kH, kW, C_in]; y: [N, D, H, W, G, C_out]
        index = thread()
        if index >= shape.results:
            return
        depth, height, width = shape.spatial
        index, channel = divmod(index, shape.out_channels.length)
        index, group = divmod(index, shape.groups.length)
        index, out_w = divmod(index, width.out_size)
        index, out_h = divmod(index, height.out_size)
        image, out_d = divmod(index, depth.out_size)
        x += image * shape.images.first + group * shape.groups.first
        weights += group * shape.groups.second + channel * shape.out_channels.second
        summed, total = shape.in_channels, 0.0
        if bias:
            total = load(bias + (group * shape.out_channels.length + channel) * shape.bias_stride)
        for tap_d in range(depth.kernel):
            d = out_d * depth.stride + tap_d * depth.dilation - depth.padding
            for tap_h in range(height.kernel):
                h = out_h * height.stride + tap_h * height.dilation - height.padding
                for tap_w in range(width.kernel):
                    w = out_w * width.stride + tap_w * width.dilation - width.padding
                    if _inside(depth, d) and _inside(height, h) and _inside(width, w):
                        pixel = x + d * depth.x_stride + h * height.x_stride + w * width.x_stride
                        tap = weights + tap_d * depth.weight_stride
                        tap += tap_h * height.weight_stride + tap_w * width.weight_stride
                        total += dot(pixel, summed.first, tap, summed.second, summed.length)
        y += image * shape.images.third + group * shape.groups.third
        y += out_d * depth.y_stride + out_h * height.y_stride + out_w * width.y_stride
        store(y + channel * shape.out_channels.third, total)

    return forward


def _dgrad(primitives: Primitives) -> Callable[..., None]:
    thread, _, dot, store = primitives

    @_device_function
    def reached_from(axis: SpatialAxis, position: int, tap: int) -> Any:
        """The output position whose window has this tap at `position`, or -1."""
        out, remainder = divmod(position + axis.padding - tap * axis.dilation, axis.stride)
        return out if remainder == 0 and 0 <= out < axis.out_size else -1

    def dgrad(x: int, weights: int, bias: int, y: int, shape: ConvShape) -> None:
        # As in forward, but x is written: it and y are gradients.
        index = thread()
        if index >= shape.results:
            return
        depth, height, width = shape.spatial
        index, channel = divmod(index, shape.in_channels.length)
        index, group = divmod(index, shape.groups.length)
        index, in_w = divmod(index, width.in_size)
        index, in_h = divmod(index, height.in_size)
        image, in_d = divmod(index, depth.in_size)
        y += image * shape.images.third + group * shape.groups.third
        weights += group * shape.groups.second + channel * shape.in_channels.second
        summed, total = shape.out_channels, 0.0
        for tap_d in range(depth.kernel):
            d = reached_from(depth, in_d, tap_d)
            for tap_h in range(height.kernel):
                h = reached_from(height, in_h, tap_h)
                for tap_w in range(width.kernel):
                    w = reached_from(width, in_w, tap_w)
                    if min(d, h, w) >= 0:
                        pixel = y + d * depth.y_stride + h * height.y_stride + w * width.y_stride
                        tap = weights + tap_d * depth.weight_stride
                        tap += tap_h * height.weight_stride + tap_w * width.weight_stride
                        total += dot(pixel, summed.third, tap, summed.second, summed.length)
        x += image * shape.images.first + group * shape.groups.first
        x += in_d * depth.x_stride + in_h * height.x_stride + in_w * width.x_stride
        store(x + channel * shape.in_channels.first, total)

    return dgrad


def _wgrad(primitives: Primitives) -> Callable[..., None]:
    thread, _, dot, store = primitives

    def wgrad(x: int, weights: int, bias: int, y: int, shape: ConvShape) -> None:
        # As in forward, but the weights are written: they and y are gradients.
        index = thread()
        if index >= shape.results:
            return
        depth, height, width = shape.spatial
        index, in_channel = divmod(index, shape.in_channels.length)
        index, tap_w = divmod(index, width.kernel)
        index, tap_h = divmod(index, height.kernel)
        index, tap_d = divmod(index, depth.kernel)
        group, out_channel = divmod(index, shape.out_channels.length)
        x += group * shape.groups.first + in_channel * shape.in_channels.first
        y += group * shape.groups.third + out_channel * shape.out_channels.third
        summed, total = shape.images, 0.0
        for out_d in range(depth.out_size):
            d = out_d * depth.stride + tap_d * depth.dilation - depth.padding
            for out_h in range(height.out_size):
                h = out_h * height.stride + tap_h * height.dilation - height.padding
                for out_w in range(width.out_size):
                    w = out_w * width.stride + tap_w * width.dilation - width.padding
                    if _inside(depth, d) and _inside(height, h) and _inside(width, w):
                        pixel = x + d * depth.x_stride + h * height.x_stride + w * width.x_stride
                        grad = y + out_d * depth.y_stride
                        grad += out_h * height.y_stride + out_w * width.y_stride
                        total += dot(pixel, summed.first, grad, summed.third, summed.length)
        weights += group * shape.groups.second + out_channel * shape.out_channels.second
        weights += tap_d * depth.weight_stride + tap_h * height.weight_stride
        store(weights + tap_w * width.weight_stride + in_channel * shape.in_channels.second, total)

    return wgrad


def _matmul(primitives: Primitives) -> Callable[..., None]:
    thread, _, dot, store = primitives

    def matmul(a: int, b: int, out: int, shape: MatmulShape) -> None:
        # a: [*batch, m, k]; b: [*batch, k, n]; out: [*batch, m, n]
        index = thread()
        if index >= shape.results:
            return
        for axis in (shape.n, shape.m, shape.batch[2], shape.batch[1], shape.batch[0]):
            index, position = divmod(index, axis.length)
            a += position * axis.first
            b += position * axis.second
            out += position * axis.third
        store(out, dot(a, shape.k.first, b, shape.k.second, shape.k.length))

    return matmul


_KERNELS = {"forward": _forward, "dgrad": _dgrad, "wgrad": _wgrad, "matmul": _matmul}


def plan_conv_fallback(gpu: Gpu, task: ConvTask) -> LaunchPlan:
    x, weights, y, bias = window.operands(task, _SPATIAL_AXES)
    spatial = tuple(
        SpatialAxis(
            *(x.shape[axis], y.shape[axis], kernel, stride, dilation, before),
            *(x.strides[axis], weights.strides[axis + 1], y.strides[axis]),
        )
        for axis, (kernel, stride, dilation, before, _) in enumerate(
            window.axis_options(task.problem, _SPATIAL_AXES), start=1
        )
    )
    shape = ConvShape(
        results=math.prod(task.out.shape),
        images=SharedAxis(x.shape[0], x.strides[0], 0, y.strides[0]),
        groups=SharedAxis(x.shape[-2], x.strides[-2], weights.strides[0], y.strides[-2]),
        in_channels=SharedAxis(x.shape[-1], x.strides[-1], weights.strides[-1], 0),
        out_channels=SharedAxis(y.shape[-1], 0, weights.strides[1], y.strides[-1]),
        spatial=spatial,
        bias_stride=task.bias.strides[0] if task.bias else 0,
    )
    plan, variant = LaunchPlan(gpu), Fallback(task.conv_pass, Element(task.dtype, gpu.arch))
    plan.launch(variant, ceil_div(shape.results, _THREADS), (x, weights, bias, y), shape)
    return plan


def plan_matmul_fallback(gpu: Gpu, task: MatmulTask) -> LaunchPlan:
    plan, variant = LaunchPlan(gpu), Fallback("matmul", Element(task.dtype, gpu.arch))
    for a, b, out in fit_leading_axes(matrices(task), 2, _BATCH_AXES):
        axes = zip(out.shape, a.strides, b.strides, out.strides, strict=True)
        shape = MatmulShape(
            results=math.prod(out.shape),
            batch=tuple(SharedAxis(*axis) for axis in axes)[:_BATCH_AXES],
            m=SharedAxis(task.m, a.strides[-2], 0, out.strides[-2]),
            n=SharedAxis(task.n, 0, b.strides[-2], out.strides[-1]),
            k=SharedAxis(task.k, a.strides[-1], b.strides[-1], 0),
        )
        plan.launch(variant, ceil_div(shape.results, _THREADS), (a, b, out), shape)
    return plan
