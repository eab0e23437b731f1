"""Copies between any layout and the whole, aligned chunks that the fast kernels work on."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import attrs

from rudatune.kernels.cuda import instructions as isa
from rudatune.kernels.cuda.compiler import Source, Variant
from rudatune.kernels.cuda.elements import Element, chunk_length, sum_dtype
from rudatune.kernels.cuda.parameters import (
    ADDRESS,
    Divisor,
    Int32,
    ceil_div,
    divisor,
    numba_type,
    round_up,
    unravel,
)
from rudatune.kernels.cuda.plans import Plan, View, fit_leading_axes, require_32_bit_indices
from rudatune.kernels.cuda.staging import Value, constant, staged
from rudatune.kernels.tasks import ITEMSIZE

_RANK = 6
_THREADS = 256
_PARTS_AT_ONCE = 8  # loads that a thread has in flight
_FAN_IN = 64  # more parts than this are summed in two rounds
_MAX_PARTS = _FAN_IN**2
_MAX_PARTS_BYTES = 2**28


class CopyAxis(NamedTuple):
    length: Divisor
    source_stride: Int32  # in elements
    target_stride: Int32
    line_step: Int32  # `Pack` only: elements along the line; zero on all axes but one


class Copy(NamedTuple):
    axes: tuple[CopyAxis, ...]
    items: Int32  # one per thread
    # Each item gathers several source elements: a chunk of a line, or the parts of a sum.
    gather_length: Int32
    gather_stride: Int32


def _locate(copy: Copy) -> tuple[Value, Value, Value, Value]:
    """This thread's source and target elements, its place in the line, and whether it has work."""
    item = isa.block_index() * _THREADS + isa.thread_index()
    source = target = place = constant(0)
    coordinates = unravel(item, [axis.length for axis in copy.axes[1:]])
    for axis, coordinate in zip(copy.axes, coordinates, strict=True):
        source += coordinate * axis.source_stride
        target += coordinate * axis.target_stride
        place += coordinate * axis.line_step
    return source, target, place, item < copy.items


@attrs.frozen
class Pack:
    """Each thread gathers one chunk. Lines are padded with zeros."""

    element: Element
    threads = _THREADS
    shared_bytes = 0

    @property
    def arch(self) -> int:
        return self.element.arch

    def source(self) -> Source:
        element = self.element

        @staged
        def copy_chunk(source: Value, target: Value, copy: Copy) -> None:
            first, chunk, place, active = _locate(copy)
            words = []
            for index in range(element.per_chunk):
                address = source + (first + index * copy.gather_stride).wide() * element.size
                words += element.load_words(address, active & (place + index < copy.gather_length))
            if element.size == 2:
                words = [
                    low | high << 16 for low, high in zip(words[::2], words[1::2], strict=True)
                ]
            isa.store_chunk(target + chunk.wide() * element.size, words, active)

        def pack(source: Any, target: Any, copy: Copy) -> None:
            copy_chunk(source, target, copy)

        return Source("pack", pack, (ADDRESS, ADDRESS, numba_type(Copy, _RANK)))


@attrs.frozen
class Unpack:
    """Each thread adds up the parts of one element, always in the same order, and stores it."""

    parts: Element
    result: Element
    threads = _THREADS
    shared_bytes = 0

    @property
    def arch(self) -> int:
        return self.result.arch

    def source(self) -> Source:
        parts, result = self.parts, self.result
        locate = staged(_locate)
        start = staged(lambda: (constant(0), parts.zeros(1)[0]))

        @staged
        def add_parts(source: Value, copy: Copy, first: Value, part: Value, total: Value) -> Any:
            loaded = [
                parts.load(
                    source + (first + (part + index) * copy.gather_stride).wide() * parts.size,
                    part + index < copy.gather_length,
                )
                for index in range(_PARTS_AT_ONCE if parts == parts.sums else 1)
            ]
            return part + len(loaded), sum(loaded, total)

        @staged
        def store(target: Value, place: Value, total: Value) -> None:
            result.store(target + place.wide() * result.size, total, constant(True, "b"))

        def unpack(source: Any, target: Any, copy: Copy) -> None:
            first, place, _, active = locate(copy)
            if active:
                part, total = start()
                while part < copy.gather_length:
                    part, total = add_parts(source, copy, first, part, total)
                store(target, place, total)

        return Source("unpack", unpack, (ADDRESS, ADDRESS, numba_type(Copy, _RANK)))


def chunked(plan: Plan, view: View, *, dense: bool = False) -> View:
    """`view` if a fast kernel can read it; else a copy, with lines padded to whole chunks."""
    if view.is_chunked and (view.is_dense or not dense):
        return view
    width, line = chunk_length(view.dtype), view.shape[-1]
    # A broadcast axis is copied once, unless the kernel needs it spelled out.
    kept = [
        length if stride or dense else 1
        for length, stride in zip(view.shape[:-1], view.strides[:-1], strict=True)
    ]
    packed = plan.scratch((*kept, round_up(line, width)), view.dtype)
    require_32_bit_indices(packed)
    variant = Pack(Element(view.dtype, plan.gpu.arch))
    pieces = fit_leading_axes([view.reshaped((*kept, line), view.strides), packed], 1, _RANK - 1)
    for source, target in pieces:
        *axes, along = _copy_axes(source, target)
        chunks = divisor(ceil_div(line, width))
        axes.append(CopyAxis(chunks, along.source_stride * width, width, width))
        # Neighbouring threads take neighbouring source elements, so that a transpose reads well.
        axes.sort(key=lambda axis: _outermost_first(axis, axis.source_stride))
        _launch(plan, variant, source, target, axes, line, along.source_stride)
    return packed.reshaped((*view.shape[:-1], packed.shape[-1]), packed.strides)


def landing(plan: Plan, out: View, parts: int = 1, *, dense: bool = False) -> View:
    """Where a fast kernel is to write `out`: a view `[parts, *out.shape]` of padded lines.

    That is `out` itself if it can be. Several parts are kept unrounded. Follow with `deliver`.
    """
    if parts == 1 and out.is_chunked and (out.is_dense or not dense):
        return out.with_axes(0, 1)
    shape = (parts, *out.shape[:-1], round_up(out.shape[-1], chunk_length(out.dtype)))
    landed = plan.scratch(shape, sum_dtype(out.dtype) if parts > 1 else out.dtype)
    require_32_bit_indices(landed)
    return landed


def deliver(plan: Plan, landed: View, out: View) -> None:
    """Sums the parts that a kernel left in `landed` into `out`, unless it wrote there."""
    if landed.buffer == out.buffer:
        return
    landed = landed.reshaped((landed.shape[0], *out.shape), landed.strides)
    if landed.shape[0] > _FAN_IN:
        rounds = landed.split(0, math.gcd(landed.shape[0], _FAN_IN))
        landed = plan.scratch(rounds.shape[1:], landed.dtype)
        _sum_parts(plan, rounds, landed)
    _sum_parts(plan, landed, out)


def split_sum(out: View, steps: int, wanted: int) -> tuple[int, int]:
    """Cuts a sum of `steps` into about `wanted` parts: how many, and the steps in each.

    The last parts may be empty.
    """
    line = round_up(out.shape[-1], chunk_length(out.dtype))
    part_bytes = math.prod(out.shape[:-1]) * line * ITEMSIZE[sum_dtype(out.dtype)]
    parts = max(1, min(wanted, steps, _MAX_PARTS, _MAX_PARTS_BYTES // part_bytes))
    if parts > _FAN_IN:  # two rounds need a count with a large factor
        parts -= parts % (8 if parts < 8 * _FAN_IN else _FAN_IN)
        return parts, ceil_div(steps, parts)
    each = ceil_div(steps, parts)
    return ceil_div(steps, each), each


def _sum_parts(plan: Plan, parts: View, out: View) -> None:
    variant = Unpack(Element(parts.dtype, plan.gpu.arch), Element(out.dtype, plan.gpu.arch))
    for source, target in fit_leading_axes([parts.first(), out], 0, _RANK):
        axes = _copy_axes(source, target)
        axes.sort(key=lambda axis: _outermost_first(axis, axis.target_stride))
        stride = parts.strides[0] // parts.itemsize
        _launch(plan, variant, source, target, axes, parts.shape[0], stride)


def _copy_axes(source: View, target: View) -> list[CopyAxis]:
    return [
        CopyAxis(divisor(length), read // source.itemsize, written // target.itemsize, 0)
        for length, read, written in zip(source.shape, source.strides, target.strides, strict=True)
    ]


def _outermost_first(axis: CopyAxis, stride: int) -> float:
    return -abs(stride) if axis.length.value > 1 else -math.inf


def _launch(
    plan: Plan, variant: Variant, source: View, target: View, axes: list[CopyAxis], *gather: int
) -> None:
    items = math.prod(axis.length.value for axis in axes)
    copy = Copy(tuple(axes), items, *gather)
    plan.launch(variant, ceil_div(items, _THREADS), (source, target), copy)
