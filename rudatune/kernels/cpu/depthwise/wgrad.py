"""wgrad with the channels in the lanes. Its sum runs over pixels, so taps are the tile's rows."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from rudatune.kernels.cpu.codegen.compiler import compiled_part, routine_address
from rudatune.kernels.cpu.codegen.intrinsics import call, fetch_and_increment, table_at
from rudatune.kernels.cpu.codegen.simd import WORD
from rudatune.kernels.cpu.depthwise.routines import LanewiseSums
from rudatune.kernels.cpu.gemm.conv_maps import patches, pixels
from rudatune.kernels.cpu.gemm.gather import (
    ROW_TABLES,
    SEGMENT_BYTES,
    list_rows,
    list_segments,
    redirect_padding,
)
from rudatune.kernels.cpu.gemm.matrix import MATRIX, record_type
from rudatune.kernels.cpu.gemm.product import MAX_CHAIN
from rudatune.kernels.cpu.host import (
    CACHE_LINE,
    NO_EPILOGUE,
    Epilogue,
    Host,
    Kernel,
    ceil_div,
    odd_lines,
    round_up,
)
from rudatune.kernels.cpu.parallel.launch import Launch, PartialSums
from rudatune.kernels.cpu.parallel.partition import Dimension, split_work, useful_threads
from rudatune.kernels.cpu.parallel.scratch import lay_out
from rudatune.kernels.cpu.views import aligned_empty, float_type, view_of
from rudatune.kernels.tasks import ITEMSIZE, ConvTask

BLOCK_BYTES = 32 << 10  # of the gradient, which each few taps read again

_ITEM = record_type(["out_offset", "first_row", "rows"])


class _Loop(NamedTuple):
    """The parameters that all work items of a kernel share."""

    routine: int
    zeros: int
    itemsize: int
    channels: int
    taps_at_once: int
    passes: int
    block: int
    pitch: int
    row_step: int
    image_pixels: int  # this and the next three guess where x is read next, as if it were dense
    x_image_step: int
    x_pace: int
    x_lead: int
    x_rows: int  # this and the rest are offsets in scratch memory
    grad_rows: int
    tables: int
    segments: int


def plan_lanewise_wgrad(task: ConvTask, host: Host, group: int) -> Kernel:
    problem, itemsize = task.problem, ITEMSIZE[task.dtype]
    channels, lanes = problem.in_channels, host.vector_bytes // itemsize
    x, grad = patches(task.a, problem, itemsize, merges=False), pixels(task.b, 1, itemsize)
    taps_at_once = 3 if group <= 4 else 1
    routine = LanewiseSums(
        itemsize=itemsize,
        lanes=lanes,
        taps=taps_at_once,
        group=group,
        passes=ceil_div(x.taps, taps_at_once),
        sources_per_result=min(math.prod(problem.stride), 4),
    )
    part_shape = (round_up(x.taps, routine.taps), group, round_up(channels, lanes))
    row_step = part_shape[2] * itemsize
    part_bytes = part_shape[0] * group * row_step
    block = min(max(BLOCK_BYTES // row_step, 16), 256)
    threads = useful_threads(host, 2 * x.rows * part_bytes // host.vector_bytes)
    max_parts = PartialSums.max_parts(part_bytes)
    parts = min(ceil_div(x.rows, block * MAX_CHAIN), max_parts)
    (spans,) = split_work(threads, Dimension(x.rows, 1, cost=8, parts=parts, max_parts=max_parts))
    items = np.array([(part * part_bytes, *span) for part, span in enumerate(spans)], _ITEM)

    pitch, zeros = odd_lines(block * WORD), np.zeros(row_step + CACHE_LINE, np.uint8)
    sizes = {
        "x_rows": ROW_TABLES * pitch,
        "grad_rows": pitch,
        "tables": routine.taps * pitch,
        "segments": x.taps * SEGMENT_BYTES,
    }
    offsets, size = lay_out(sizes.values())
    loop = _Loop(
        routine=routine_address(routine, host.folder),
        zeros=zeros.ctypes.data,
        itemsize=itemsize,
        channels=channels,
        taps_at_once=routine.taps,
        passes=routine.passes,
        block=block,
        pitch=pitch,
        row_step=row_step,
        image_pixels=x.rows // problem.batch,
        x_image_step=task.a.strides[0],
        x_pace=math.prod(problem.in_spatial) * task.a.strides[-2] // math.prod(problem.out_spatial),
        x_lead=x.offset + sum((axis.taps - 1) * axis.tap_step for axis in (x.z, x.y, x.x)),
        **dict(zip(sizes, offsets, strict=True)),
    )
    fixed = (loop, np.array([x, grad], MATRIX))
    launch = Launch(_sum_items, fixed, items, size, threads, host, keep_alive=zeros)

    def run(a: int, b: int, epilogue: Epilogue, out: int) -> None:
        partials = aligned_empty((len(items), *part_shape), float_type(itemsize))
        partials[...] = 0
        launch(a, b, NO_EPILOGUE, partials.ctypes.data)
        with np.errstate(all="ignore"):
            sums = partials.sum(axis=0)[: x.taps, :, :channels]
        result = view_of(out, task.out, task.dtype)
        result.reshape(channels, x.taps, group)[...] = sums.transpose(2, 0, 1)

    return run


def _sum_items(
    loop: _Loop,
    matrices: Any,
    items: Any,
    counter: int,
    x: int,
    grad: int,
    epilogue: int,
    out: int,
    scratch: int,
) -> None:
    patch, segments = matrices[0], scratch + loop.segments
    x_rows, grad_rows = scratch + loop.x_rows, scratch + loop.grad_rows
    tables = scratch + loop.tables
    weights = patch.z.taps * patch.y.taps * patch.x.taps * patch.run
    taps = list_segments(patch, 0, weights, loop.itemsize, segments)
    while True:
        index = fetch_and_increment(counter)
        if index >= len(items):
            return
        item = items[index]
        for first in range(item.first_row, item.first_row + item.rows, loop.block):
            count = min(loop.block, item.first_row + item.rows - first)
            list_rows(patch, x, first, count, x_rows, loop.pitch)
            list_rows(matrices[1], grad, first, count, grad_rows, loop.pitch)
            for each_pass in range(loop.passes):
                first_tap = each_pass * loop.taps_at_once
                for each in range(loop.taps_at_once):
                    segment = segments + min(first_tap + each, taps - 1) * SEGMENT_BYTES
                    _list_tap(loop, patch, x_rows, count, segment, tables + each * loop.pitch)
                upcoming = first + count + count * each_pass // loop.passes
                image, pixel = divmod(upcoming, loop.image_pixels)
                next_x = x + image * loop.x_image_step + pixel * loop.x_pace + loop.x_lead
                next_grad = grad + upcoming * matrices[1].x.step
                sums = out + item.out_offset + first_tap * patch.run * loop.row_step
                operands = (tables, loop.pitch, grad_rows, count, loop.channels)
                call(loop.routine, (*operands, sums, loop.row_step, next_x, next_grad))


@compiled_part
def _list_tap(loop: _Loop, patch: Any, rows: int, count: int, segment: int, table: int) -> None:
    """The address of each pixel's source under one tap."""
    if patch.padded:
        redirect_padding(patch, rows, loop.pitch, count, segment, table, loop.zeros)
    listed, offset = table_at(table if patch.padded else rows), table_at(segment)[0]
    for row in range(count):
        table_at(table)[row] = listed[row] + offset
