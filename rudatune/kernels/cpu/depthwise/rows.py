"""The forward pass and dgrad, a row of the result at a time."""

from __future__ import annotations

import itertools
import math
from typing import Any, NamedTuple

import numpy as np

from rudatune.errors import Unsupported
from rudatune.kernels.cpu.activation import BIAS, CLAMP, RESIDUAL, SILU, activation_words
from rudatune.kernels.cpu.codegen.compiler import compiled_part, routine_address
from rudatune.kernels.cpu.codegen.intrinsics import call, fetch_and_increment, table_at
from rudatune.kernels.cpu.codegen.simd import WORD
from rudatune.kernels.cpu.depthwise.routines import SlideAlongRow
from rudatune.kernels.cpu.gemm.matrix import record_type
from rudatune.kernels.cpu.gemm.packing import TransposeRows
from rudatune.kernels.cpu.host import CACHE_LINE, Epilogue, Host, Kernel, ceil_div, round_up
from rudatune.kernels.cpu.panels import Panels, reading
from rudatune.kernels.cpu.parallel.launch import Launch
from rudatune.kernels.cpu.parallel.partition import Dimension, split_work, useful_threads
from rudatune.kernels.cpu.parallel.scratch import lay_out
from rudatune.kernels.cpu.views import view_of
from rudatune.kernels.tasks import ITEMSIZE, ConvTask

VECTORS = 2  # with AVX2, a whole cache line of each pixel
TILES_AT_ONCE = 64
WORKSPACE_BYTES = 32 << 20

_ITEM = record_type(["first_row", "rows"])


class _Axis(NamedTuple):
    """Result `i` under tap `t` reads source `(first + i * scale + t * shift) / divisor`."""

    size: int = 1
    out_step: int = 0
    limit: int = 1
    step: int = 0
    taps: int = 1
    first: int = 0
    scale: int = 1
    shift: int = 0
    divisor: int = 1


class _Loop(NamedTuple):
    """The parameters that all work items of a kernel share."""

    slide: int  # this and the next are addresses of routines
    transpose: int  # 0 if the weights are packed already
    zeros: int
    channels: int
    filter_length: int
    filter_step: int
    strip_step: int
    line_step: int  # in the packed weights
    pixels: int
    window_start: int
    window_step: int
    window: int
    pitch: int
    weights: int  # this and the rest are offsets in scratch memory
    sink: int
    filter_rows: int
    lines: int
    outs: int
    residuals: int
    windows: int


def plan_rows(task: ConvTask, host: Host, group: int) -> Kernel:
    problem, itemsize = task.problem, ITEMSIZE[task.dtype]
    channels, lanes = problem.in_channels, host.vector_bytes // itemsize
    image, z, y, x = axes = _axes(task)
    if x.taps * group > 64 or max(x.scale, x.divisor) > 8 or abs(x.shift) * x.taps > 1024:
        raise Unsupported("its kernel, stride or dilation along the last axis is too large")
    pixels = _pixels_per_tile(x, host)
    reads: dict[int, list[tuple[int, int]]] = {}
    for pixel, tap in itertools.product(range(pixels), range(x.taps)):
        source, between = divmod(x.first + pixel * x.scale + tap * x.shift, x.divisor)
        if not between:
            reads.setdefault(source, []).append((pixel, tap))
    window = range(min(reads), max(reads) + 1)
    slide = SlideAlongRow(
        itemsize=itemsize,
        lanes=lanes,
        vectors=VECTORS,
        group=group,
        pixels=pixels,
        stencil=tuple(tuple(reads.get(source, ())) for source in window),
        window_step=pixels * x.scale // x.divisor,
        sources_per_result=min(x.scale * y.scale / x.divisor, 4),
    )
    width, filter_length = VECTORS * lanes, math.prod(problem.weight_shape[1:])
    transpose = TransposeRows(itemsize=itemsize, lanes=lanes, width=width)
    strip_step, lines = filter_length * width * itemsize, z.taps * y.taps
    pitch = (TILES_AT_ONCE * slide.window_step + len(window)) * WORD
    zeros = np.zeros(channels * itemsize + CACHE_LINE, np.uint8)
    sizes = {
        "weights": ceil_div(channels, width) * strip_step,
        "sink": len(zeros),
        "filter_rows": channels * WORD,
        "lines": lines * 2 * WORD,
        "outs": TILES_AT_ONCE * pixels * WORD,
        "residuals": TILES_AT_ONCE * pixels * WORD,
        "windows": lines * pitch,
    }
    offsets, size = lay_out(sizes.values())
    if size > WORKSPACE_BYTES:
        raise Unsupported(f"these weights would need {size >> 20} MB of workspace")
    loop = _Loop(
        slide=routine_address(slide, host.folder),
        transpose=0 if task.packed else routine_address(transpose, host.folder),
        zeros=zeros.ctypes.data,
        channels=channels,
        filter_length=filter_length,
        filter_step=filter_length * itemsize,
        strip_step=strip_step,
        line_step=strip_step // lines,
        pixels=pixels,
        window_start=window.start,
        window_step=slide.window_step,
        window=len(window),
        pitch=pitch,
        **dict(zip(sizes, offsets, strict=True)),
    )
    threads = useful_threads(host, 2 * problem.multiply_adds // lanes)
    threads = min(threads, WORKSPACE_BYTES // size)
    (spans,) = split_work(threads, Dimension(image.size * z.size * y.size, 1, cost=0.5))
    fixed = loop, np.array(axes, record_type(_Axis._fields))
    items, activation = np.array(spans, _ITEM), activation_words(task, host)
    launch = Launch(
        _slide_items, fixed, items, size, threads, host, keep_alive=zeros, activation=activation
    )
    if task.packed:
        return reading(Panels(1, channels, filter_length, width, itemsize), launch)
    if task.conv_pass == "forward" or group == 1:
        return launch

    def with_groups_transposed(a: int, b: int, epilogue: Epilogue, out: int) -> None:
        weights = view_of(b, task.b, task.dtype).reshape(problem.groups, group, -1, group)
        swapped = np.ascontiguousarray(weights.swapaxes(1, 3))
        launch(a, swapped.ctypes.data, epilogue, out)

    return with_groups_transposed


def _axes(task: ConvTask) -> list[_Axis]:
    """The batch, z, y and x."""
    problem, axes = task.problem, []
    for index, (kernel, stride) in enumerate(zip(problem.kernel, problem.stride, strict=True)):
        result = task.out.shape[index + 1], task.out.strides[index + 1]
        source = task.a.shape[index + 1], task.a.strides[index + 1]
        before, dilation = problem.padding[index][0], problem.dilation[index]
        if task.conv_pass == "forward":
            axes.append(_Axis(*result, *source, kernel, -before, stride, dilation, 1))
        else:
            axes.append(_Axis(*result, *source, kernel, before, 1, -dilation, stride))
    image = _Axis(problem.batch, task.out.strides[0], problem.batch, task.a.strides[0])
    return [image, *[_Axis()] * (3 - len(axes)), *axes]


def _pixels_per_tile(x: _Axis, host: Host) -> int:
    """As many as the registers hold beside the weights, with little waste at the row's end."""
    most = min(max((host.registers - 1 - x.taps) // VECTORS, 4), 8)
    choices = range(x.divisor, max(most, x.divisor) + 1, x.divisor)
    return min(choices, key=lambda pixels: round_up(x.size, pixels) * (1 + 1.5 / pixels))


def _slide_items(
    loop: _Loop,
    axes: Any,
    items: Any,
    counter: int,
    a: int,
    weights: int,
    epilogue: int,
    out: int,
    scratch: int,
) -> None:
    image, z, y, x = axes[0], axes[1], axes[2], axes[3]
    block, packed = table_at(epilogue), weights
    if loop.transpose:
        filters, packed = scratch + loop.filter_rows, scratch + loop.weights
        _list_pixels(filters, loop.channels, weights, loop.filter_step, 0, loop.channels, 0)
        call(
            loop.transpose, (filters, loop.channels, 0, loop.filter_length, packed, loop.strip_step)
        )
    lines, outs = scratch + loop.lines, scratch + loop.outs
    residuals = scratch + loop.residuals if block[RESIDUAL] else 0
    all_tiles = -(-x.size // loop.pixels)
    while True:
        index = fetch_and_increment(counter)
        if index >= len(items):
            return
        for row in range(items[index].first_row, items[index].first_row + items[index].rows):
            plane, at_y = divmod(row, y.size)
            at_image, at_z = divmod(plane, z.size)
            source = a + at_image * image.step
            target = out + at_image * image.out_step + at_z * z.out_step + at_y * y.out_step
            for first_tile in range(0, all_tiles, TILES_AT_ONCE):
                tiles, first = min(TILES_AT_ONCE, all_tiles - first_tile), first_tile * loop.pixels
                sink, pixels = scratch + loop.sink, tiles * loop.pixels
                _list_pixels(outs, pixels, target, x.out_step, first, x.size, sink)
                if residuals:
                    origin = block[RESIDUAL] + target - out
                    _list_pixels(residuals, pixels, origin, x.out_step, first, x.size, loop.zeros)
                start = loop.window_start + first_tile * loop.window_step
                length = (tiles - 1) * loop.window_step + loop.window
                count, latest = 0, source
                for line in range(z.taps * y.taps):
                    tap_z, tap_y = divmod(line, y.taps)
                    from_z, from_y = _source(z, at_z, tap_z), _source(y, at_y, tap_y)
                    if from_z >= 0 and from_y >= 0:
                        begin = source + from_z * z.step + from_y * y.step
                        table = scratch + loop.windows + count * loop.pitch
                        _list_pixels(table, length, begin, x.step, start, x.limit, loop.zeros)
                        table_at(lines)[2 * count] = table
                        table_at(lines)[2 * count + 1] = line * loop.line_step
                        count, latest = count + 1, max(latest, begin)
                work = (lines, count, outs, tiles, loop.channels, packed, loop.strip_step)
                next_source = latest + y.step + start * x.step
                next_rows = (next_source, target + y.out_step + first * x.out_step)
                call(loop.slide, (*work, block[BIAS], residuals, block[CLAMP], *next_rows))
                if block[SILU]:
                    call(block[SILU], (outs, min(pixels, x.size - first), 0, loop.channels))


@compiled_part
def _source(axis: Any, result: int, tap: int) -> int:
    """The position that this result reads under this tap, or -1."""
    position, between = divmod(axis.first + result * axis.scale + tap * axis.shift, axis.divisor)
    return int(position) if between == 0 and 0 <= position < axis.limit else -1


@compiled_part
def _list_pixels(
    table: int, count: int, origin: int, step: int, first: int, limit: int, outside: int
) -> None:
    addresses, address = table_at(table), origin + first * step
    for index in range(count):
        addresses[index] = address
        address += step
    for index in range(min(-first, count)):
        addresses[index] = outside
    for index in range(max(limit - first, 0), count):
        addresses[index] = outside
