"""Convolutions with one input channel per group. No channels are summed, so no GEMM is used.

A thread takes one chunk of groups and a strip of pixels along the last axis. A channel multiplier
becomes an axis of copies outside the groups: `[…, copy, group]`.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import attrs

from rudatune.errors import Unsupported
from rudatune.kernels.cuda import instructions as isa
from rudatune.kernels.cuda import window
from rudatune.kernels.cuda.activation import Epilogue, activated
from rudatune.kernels.cuda.compiler import KernelSource
from rudatune.kernels.cuda.elements import Element, accum_dtype, chunk_length
from rudatune.kernels.cuda.parameters import Divisor, Int32, ceil_div, divide, divisor, unravel
from rudatune.kernels.cuda.plans import Gpu, LaunchPlan, PlannedEpilogue, View
from rudatune.kernels.cuda.repack import (
    chunked,
    limit_splits,
    output_with_residual,
    unpack_output,
)
from rudatune.kernels.cuda.tracing import Value, constant, minimum, traced
from rudatune.kernels.cuda.window import Axis
from rudatune.kernels.tasks import ConvPass, ConvTask, DType

STRIPS = (2, 4)  # the candidates' pixels per thread

_THREADS = 128
_THREADS_TO_FILL = 1024  # on a multiprocessor
_MIN_SPLIT_STRIPS = 4
_MAX_SPLIT_PIXELS = 2**13  # bounds the rounding error of a running sum


class Strides(NamedTuple):
    """In chunks. The outer axis is the image of an activation, the split of wgrad's result."""

    outer: Int32
    copy: Int32


class Shape(NamedTuple):
    """The parameters of the depthwise kernels."""

    axes: tuple[Axis, ...]
    strips: Divisor  # along the last axis
    chunks: Divisor
    source_copies: Divisor  # the multiplier in dgrad, which sums over them; else 1
    result_copies: Divisor
    threads: Int32
    source: Strides
    weights: Strides
    result: Strides
    bias_copy_stride: Int32


class SplitK(NamedTuple):
    """How wgrad cuts its sum over strips."""

    taps: Divisor
    strips: Int32
    strips_each: Int32


class ThreadWork(NamedTuple):
    """The part of the result that one thread computes."""

    rest: Value  # the outer part of the thread's index: its strip, or its split and tap
    copy: Value
    chunk: Value
    active: Value


@attrs.frozen(kw_only=True)
class _Depthwise:
    rank: int
    strip: int
    element: Element
    threads = _THREADS
    shared_bytes = 0

    def _thread_work(self, shape: Shape) -> ThreadWork:
        thread = isa.block_index() * _THREADS + isa.thread_index()
        index, copy, chunk = unravel(thread, [shape.result_copies, shape.chunks])
        return ThreadWork(index, copy, chunk, thread < shape.threads)

    def _pixels(self, shape: Shape, strip: Value) -> tuple[Value, list[list[Value]]]:
        """The outer part of the strip's index, and the coordinates of its pixels."""
        lengths = [axis.pixels for axis in shape.axes[:-1]]
        rest, *outer, last = unravel(strip, [*lengths, shape.strips])
        return rest, [[*outer, last * self.strip + index] for index in range(self.strip)]

    def _load(self, start: Value, offset: Value, valid: Value) -> list[Value]:
        return self.element.decode(isa.load_chunk(isa.chunk_address(start, offset), valid))


def _multiply_add(left: Sequence[Value], right: Sequence[Value], accum: Sequence[Value]) -> Any:
    return [isa.fma(*operands) for operands in zip(left, right, accum, strict=True)]


class Strip(NamedTuple):
    """The adjacent result pixels of one thread, and the number of terms in each one's sum."""

    image: Value
    phases: Any
    pixels: Any
    terms: Value


class DepthwiseWindow(_Depthwise):
    """Forward and dgrad. A tap's weights are loaded once for the whole strip."""

    def source(self) -> KernelSource:
        locate, start = traced(self._thread_work), traced(self._start)
        add_term, store = traced(self._add_term), traced(self._store)

        def depthwise(
            source: Value, weights: Value, result: Value, epilogue: Epilogue, shape: Shape
        ) -> None:
            # source, result: [N, *spatial, copies, G]; weights: [*kernel, copies, G];
            # bias: [copies, G], or null
            work = locate(shape)
            if work.active:
                strip, term, accum = start(epilogue.bias, shape, work)
                while term < strip.terms:
                    term, accum = add_term(source, weights, shape, work, strip, term, accum)
                store(result, epilogue, shape, work, strip, accum)

        return KernelSource("depthwise", depthwise, 3, (Epilogue, Shape), self.rank)

    def _start(self, bias: Value, shape: Shape, work: ThreadWork) -> Any:
        rest, pixels = self._pixels(shape, work.rest)
        image, phases = window.locate_phase(shape.axes, rest)
        terms = window.tap_count(phases) * shape.source_copies.value
        first = self._load(bias, work.copy * shape.bias_copy_stride + work.chunk, ~bias.equals(0))
        return Strip(image, phases, pixels, terms), constant(0), [first] * self.strip

    def _add_term(
        self,
        source: Value,
        weights: Value,
        shape: Shape,
        work: ThreadWork,
        strip: Strip,
        term: Value,
        accum: Any,
    ) -> Any:
        always = constant(True, "b")
        flat_tap, copy = divide(term, shape.source_copies)
        tap = window.unravel_tap(strip.phases, flat_tap)
        offset = window.weight_offset(shape.axes, strip.phases, tap) + work.chunk
        factors = self._load(weights, offset + (work.copy + copy) * shape.weights.copy, always)
        first = strip.image * shape.source.outer + work.chunk
        reach = copy * shape.source.copy, tap, always
        places = [
            window.source_chunk(shape.axes, strip.phases, (first, pixel, always), reach)
            for pixel in strip.pixels
        ]
        loaded = [self._load(source, *place) for place in places]
        return term + 1, [_multiply_add(x, factors, s) for x, s in zip(loaded, accum, strict=True)]

    def _store(
        self,
        result: Value,
        epilogue: Epilogue,
        shape: Shape,
        work: ThreadWork,
        strip: Strip,
        accum: Any,
    ) -> None:
        first = strip.image * shape.result.outer + work.copy * shape.result.copy + work.chunk
        for pixel, numbers in zip(strip.pixels, accum, strict=True):
            offset, exists = window.result_chunk(shape.axes, strip.phases, pixel)
            terms = self._load(
                epilogue.residual, first + offset, exists & ~epilogue.residual.equals(0)
            )
            numbers = [number + term for number, term in zip(numbers, terms, strict=True)]
            numbers = activated(epilogue.activation, numbers)
            address = isa.chunk_address(result, first + offset)
            isa.store_chunk(address, self.element.encode(numbers), exists)


class DepthwiseWgrad(_Depthwise):
    """A thread sums one tap over one split of the strips. Neighbours share their loads in L1."""

    def source(self) -> KernelSource:
        locate, start = traced(self._thread_work), traced(self._start)
        add_strip, store = traced(self._add_strip), traced(self._store)

        def wgrad(x: Value, out_grad: Value, result: Value, shape: Shape, splits: SplitK) -> None:
            # x: [N, *in_spatial, 1, G]; out_grad: [N, *out_spatial, copies, G];
            # result: [splits, *kernel, copies, G], unrounded
            work = locate(shape)
            if work.active:
                split, tap, strip, end, accum = start(shape, splits, work)
                while strip < end:
                    strip, accum = add_strip(x, out_grad, shape, work, tap, strip, accum)
                store(result, shape, work, split, tap, accum)

        return KernelSource("depthwise_wgrad", wgrad, 3, (Shape, SplitK), self.rank)

    def _start(self, shape: Shape, splits: SplitK, work: ThreadWork) -> Any:
        split, flat_tap = divide(work.rest, splits.taps)
        tap = window.unravel_tap(window.only_phase(shape.axes), flat_tap)
        begin = split * splits.strips_each
        end = begin + minimum(splits.strips_each, splits.strips - begin)
        return split, tap, begin, end, self.element.zeros(self.element.per_chunk)

    def _add_strip(
        self,
        x: Value,
        out_grad: Value,
        shape: Shape,
        work: ThreadWork,
        tap: Any,
        strip: Value,
        accum: Any,
    ) -> Any:
        phases, (image, pixels) = window.only_phase(shape.axes), self._pixels(shape, strip)
        first = image * shape.result.outer + work.copy * shape.result.copy + work.chunk
        pairs = []
        for pixel in pixels:
            offset, exists = window.result_chunk(shape.axes, phases, pixel)
            start = image * shape.source.outer, pixel, exists
            place, inside = window.source_chunk(
                shape.axes, phases, start, (work.chunk, tap, constant(True, "b"))
            )
            pairs.append(
                (self._load(x, place, inside), self._load(out_grad, first + offset, inside))
            )
        for left, right in pairs:
            accum = _multiply_add(left, right, accum)
        return strip + 1, accum

    def _store(
        self, result: Value, shape: Shape, work: ThreadWork, split: Value, tap: Any, accum: Any
    ) -> None:
        words = self.element.accum.encode(accum)
        offset = window.weight_offset(shape.axes, window.only_phase(shape.axes), tap)
        offset += split * shape.weights.outer + work.copy * shape.weights.copy
        offset += work.chunk * (len(words) // 4)
        for index in range(len(words) // 4):
            address = isa.chunk_address(result, offset + index)
            isa.store_chunk(address, words[4 * index : 4 * index + 4], work.active)


def depthwise_variant(
    gpu: Gpu, strip: int, conv_pass: ConvPass, spatial_axes: int, dtype: DType
) -> DepthwiseWindow | DepthwiseWgrad:
    kind = DepthwiseWgrad if conv_pass == "wgrad" else DepthwiseWindow
    return kind(
        rank=window.kernel_rank(spatial_axes), strip=strip, element=Element(dtype, gpu.arch)
    )


def plan_depthwise(gpu: Gpu, strip: int, task: ConvTask) -> LaunchPlan:
    problem = task.problem
    if problem.in_channels != problem.groups:
        each = problem.in_channels // problem.groups
        raise Unsupported(f"it takes one input channel in each group, not {each}")
    variant = depthwise_variant(gpu, strip, task.conv_pass, len(problem.kernel), task.dtype)
    views = window.operands(task, variant.rank)
    window.require_32_bit_window(problem, views)

    x, y = views.x.moved(-1, -2), views.y.moved(-1, -2)
    weights = views.weights.moved(-1, 0).first().moved(1, -1).moved(0, -1)
    plan = LaunchPlan(gpu)
    if isinstance(variant, DepthwiseWgrad):
        _plan_wgrad(plan, variant, task, chunked(plan, x), chunked(plan, y), weights)
        return plan

    source, result = (y, x) if task.conv_pass == "dgrad" else (x, y)
    source, weights = chunked(plan, source), chunked(plan, weights)
    bias = views.bias and chunked(plan, views.bias.moved(-1, -2))
    residual = views.residual and views.residual.moved(-1, -2)
    output, residual = output_with_residual(plan, result, residual)
    shape = _shape(task, strip, source, weights.with_axes(0, 1), output.first())
    phases = math.prod(axis.phases.value for axis in shape.axes)
    threads = problem.batch * phases * _strips_per_image(shape) * shape.threads
    shape = shape._replace(threads=threads, bias_copy_stride=bias.chunk_strides[0] if bias else 0)
    blocks, epilogue = ceil_div(threads, _THREADS), PlannedEpilogue(bias, residual, task.activation)
    plan.launch(variant, blocks, (source, weights, output), shape, epilogue=epilogue)
    unpack_output(plan, output, result)
    return plan


def _plan_wgrad(
    plan: LaunchPlan,
    variant: DepthwiseWgrad,
    task: ConvTask,
    x: View,
    out_grad: View,
    weights: View,
) -> None:
    *outer, last = task.problem.out_spatial
    strips = task.problem.batch * math.prod(outer) * ceil_div(last, variant.strip)
    padded = (*weights.shape[:-1], x.shape[-1])
    threads_each = math.prod(padded) // chunk_length(task.dtype)
    room = plan.gpu.multiprocessors * _THREADS_TO_FILL // threads_each
    least = ceil_div(strips * variant.strip, _MAX_SPLIT_PIXELS)
    splits = limit_splits(weights, max(least, min(room, strips // _MIN_SPLIT_STRIPS)))
    output = plan.scratch((splits, *padded), accum_dtype(task.dtype))
    shape = _shape(task, variant.strip, x, output, out_grad)._replace(threads=splits * threads_each)
    cut = SplitK(divisor(math.prod(task.problem.kernel)), strips, ceil_div(strips, splits))
    plan.launch(variant, ceil_div(shape.threads, _THREADS), (x, out_grad, output), shape, cut)
    unpack_output(plan, output, weights)


def _shape(task: ConvTask, strip: int, source: View, weights: View, result: View) -> Shape:
    """With the threads of one strip. `weights` has a leading axis of splits."""
    backward = task.conv_pass == "dgrad"
    taps = weights.chunk_strides[1:-1]
    axes = window.plan_axes(task.problem, source, result, taps, backward=backward)
    chunks = source.shape[-1] // chunk_length(task.dtype)
    strides = [Strides(v.chunk_strides[0], v.chunk_strides[-1]) for v in (source, weights, result)]
    return Shape(
        axes=axes,
        strips=divisor(ceil_div(axes[-1].pixels.value, strip)),
        chunks=divisor(chunks),
        source_copies=divisor(source.shape[-2]),
        result_copies=divisor(result.shape[-2]),
        threads=result.shape[-2] * chunks,
        source=strides[0],
        weights=strides[1],
        result=strides[2],
        bias_copy_stride=0,
    )


def _strips_per_image(shape: Shape) -> int:
    return int(math.prod(axis.pixels.value for axis in shape.axes[:-1]) * shape.strips.value)
