"""Copies between any layout and the whole, aligned chunks that the fast kernels work on."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import attrs

from rudatune.kernels.cuda import instructions as isa
from rudatune.kernels.cuda.activation import CODES, activated
from rudatune.kernels.cuda.compiler import KernelSource, Variant
from rudatune.kernels.cuda.elements import Element, accum_dtype, chunk_length
from rudatune.kernels.cuda.parameters import Divisor, Int32, ceil_div, divisor, round_up, unravel
from rudatune.kernels.cuda.plans import LaunchPlan, View, fit_leading_axes, require_32_bit_indices
from rudatune.kernels.cuda.tracing import Value, constant, traced
from rudatune.kernels.tasks import ITEMSIZE, Activation

_RANK = 6
_THREADS = 256
_SPLITS_AT_ONCE = 8  # loads that a thread has in flight
_FAN_IN = 64  # more splits than this are summed in two rounds
_MAX_SPLITS = _FAN_IN**2
_MAX_SPLITS_BYTES = 2**28


class CopyAxis(NamedTuple):
    """One axis of a copy's index space."""

    length: Divisor
    source_stride: Int32  # in elements
    target_stride: Int32
    line_step: Int32  # `Pack` only: elements along the line; zero on all axes but one


class Copy(NamedTuple):
    """The parameters of `Pack` and `Unpack`."""

    axes: tuple[CopyAxis, ...]
    items: Int32  # one per thread
    # Each item gathers several source elements: a chunk of a line, or the splits of a sum.
    gather_length: Int32
    gather_stride: Int32
    activation: Int32 = 0  # `Unpack` only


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

    def source(self) -> KernelSource:
        element = self.element

        @traced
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

        return KernelSource("pack", pack, 2, (Copy,), _RANK)


@attrs.frozen
class Unpack:
    """Each thread sums the splits of one element, in a fixed order, and stores it in any layout.

    The activation of a split sum is applied here.
    """

    splits: Element
    element: Element
    threads = _THREADS
    shared_bytes = 0

    def source(self) -> KernelSource:
        splits, result = self.splits, self.element
        locate = traced(_locate)
        start = traced(lambda: (constant(0), splits.zeros(1)[0]))

        @traced
        def add_splits(source: Value, copy: Copy, first: Value, split: Value, total: Value) -> Any:
            loaded = [
                splits.load(
                    source + (first + (split + index) * copy.gather_stride).wide() * splits.size,
                    split + index < copy.gather_length,
                )
                for index in range(_SPLITS_AT_ONCE if splits == splits.accum else 1)
            ]
            return split + len(loaded), sum(loaded, total)

        @traced
        def store(target: Value, place: Value, total: Value, copy: Copy) -> None:
            (total,) = activated(copy.activation, [total])
            result.store(target + place.wide() * result.size, total, constant(True, "b"))

        def unpack(source: Any, target: Any, copy: Copy) -> None:
            first, place, _, active = locate(copy)
            if active:
                split, total = start()
                while split < copy.gather_length:
                    split, total = add_splits(source, copy, first, split, total)
                store(target, place, total, copy)

        return KernelSource("unpack", unpack, 2, (Copy,), _RANK)


def chunked(plan: LaunchPlan, view: View, *, dense: bool = False) -> View:
    """`view` if a fast kernel can read it; else a copy, with lines padded to whole chunks."""
    if view.is_chunked and (view.is_dense or not dense):
        return view
    width, line = chunk_length(view.dtype), view.shape[-1]
    # A broadcast axis is copied once, unless the kernel needs a dense array.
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
        # Adjacent threads take adjacent source elements, so that a transpose's reads coalesce.
        axes.sort(key=lambda axis: _outermost_first(axis, axis.source_stride))
        _launch(plan, variant, source, target, axes, line, along.source_stride)
    return packed.reshaped((*view.shape[:-1], packed.shape[-1]), packed.strides)


def kernel_output(plan: LaunchPlan, out: View, splits: int = 1, *, dense: bool = False) -> View:
    """The view `[splits, *out.shape]`, with padded lines, that a fast kernel writes.

    It is `out` itself if possible, and else workspace, of the accumulators' dtype for split-K.
    Call `unpack_output` after the kernel's launch.
    """
    if splits == 1 and out.is_chunked and (out.is_dense or not dense):
        return out.with_axes(0, 1)
    shape = (splits, *out.shape[:-1], round_up(out.shape[-1], chunk_length(out.dtype)))
    output = plan.scratch(shape, accum_dtype(out.dtype) if splits > 1 else out.dtype)
    require_32_bit_indices(output)
    return output


def output_with_residual(
    plan: LaunchPlan, out: View, residual: View | None, splits: int = 1, *, in_chunks: bool = True
) -> tuple[View, View | None]:
    """A `kernel_output`, and the residual with its elements at the same offsets.

    A kernel that does not work `in_chunks` can write `out` in any layout.
    """
    lies_alike = residual is None or (
        residual.strides == out.strides and (residual.is_chunked or not in_chunks)
    )
    if splits == 1 and lies_alike and not in_chunks:
        return out.with_axes(0, 1), residual
    output = kernel_output(plan, out, splits, dense=not lies_alike)
    if residual and not (lies_alike and output.buffer == out.buffer):
        residual = chunked(plan, residual, dense=True)
    return output, residual


def split_activation(
    activation: Activation | None, splits: int
) -> tuple[Activation | None, Activation | None]:
    """That for the kernel, and that for `unpack_output`: only a whole sum can be activated."""
    return (activation, None) if splits == 1 else (None, activation)


def unpack_output(
    plan: LaunchPlan, output: View, out: View, activation: Activation | None = None
) -> None:
    """Reduces or copies a `kernel_output` into `out`, unless it is `out` already."""
    if output.buffer == out.buffer:
        return
    output = output.reshaped((output.shape[0], *out.shape), output.strides)
    if output.shape[0] > _FAN_IN:
        rounds = output.split(0, math.gcd(output.shape[0], _FAN_IN))
        output = plan.scratch(rounds.shape[1:], output.dtype)
        _reduce(plan, rounds, output, None)
    _reduce(plan, output, out, activation)


def limit_splits(out: View, wanted: int) -> int:
    """The most splits, up to `wanted`, that the workspace and the reduction allow for `out`."""
    line = round_up(out.shape[-1], chunk_length(out.dtype))
    split_bytes = math.prod(out.shape[:-1]) * line * ITEMSIZE[accum_dtype(out.dtype)]
    return reducible_splits(max(1, min(wanted, _MAX_SPLITS_BYTES // split_bytes)))


def reducible_splits(wanted: int) -> int:
    """Rounds down to a count that has a large factor, where it takes two rounds to reduce."""
    splits = min(wanted, _MAX_SPLITS)
    return (
        splits if splits <= _FAN_IN else splits - splits % (8 if splits < 8 * _FAN_IN else _FAN_IN)
    )


def _reduce(plan: LaunchPlan, splits: View, out: View, activation: Activation | None) -> None:
    variant = Unpack(Element(splits.dtype, plan.gpu.arch), Element(out.dtype, plan.gpu.arch))
    for source, target in fit_leading_axes([splits.first(), out], 0, _RANK):
        axes = _copy_axes(source, target)
        axes.sort(key=lambda axis: _outermost_first(axis, axis.target_stride))
        stride = splits.strides[0] // splits.itemsize
        _launch(plan, variant, source, target, axes, splits.shape[0], stride, CODES[activation])


def _copy_axes(source: View, target: View) -> list[CopyAxis]:
    return [
        CopyAxis(divisor(length), read // source.itemsize, written // target.itemsize, 0)
        for length, read, written in zip(source.shape, source.strides, target.strides, strict=True)
    ]


def _outermost_first(axis: CopyAxis, stride: int) -> float:
    return -abs(stride) if axis.length.value > 1 else -math.inf


def _launch(
    plan: LaunchPlan,
    variant: Variant,
    source: View,
    target: View,
    axes: list[CopyAxis],
    *rest: int,
) -> None:
    items = math.prod(axis.length.value for axis in axes)
    copy = Copy(tuple(axes), items, *rest)
    plan.launch(variant, ceil_div(items, _THREADS), (source, target), copy)
