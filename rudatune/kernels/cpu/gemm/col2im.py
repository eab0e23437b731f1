"""dgrad as a plain GEMM into patches, which are then added into the result.

With few input channels this keeps the vectors full, where the implicit GEMM cannot.
"""

from __future__ import annotations

import itertools
import math
from typing import Any, NamedTuple, cast

import attrs
import numpy as np

from rudatune.errors import Unsupported
from rudatune.kernels.cpu.blas import blas_threads
from rudatune.kernels.cpu.codegen.compiler import compiled_part, routine_address
from rudatune.kernels.cpu.codegen.intrinsics import call, fetch_and_increment, table_at
from rudatune.kernels.cpu.codegen.simd import WORD, Code
from rudatune.kernels.cpu.gemm.conv_maps import patches, pixels
from rudatune.kernels.cpu.gemm.gather import ROW_TABLES, SEGMENT_BYTES, list_rows, list_segments
from rudatune.kernels.cpu.gemm.implicit_gemm import product_tile
from rudatune.kernels.cpu.gemm.main_loop import K_IN_COLUMNS, K_IN_ROWS
from rudatune.kernels.cpu.gemm.matrix import MATRIX, plain, record_type
from rudatune.kernels.cpu.gemm.product import Product, cache_blocks, plan_products
from rudatune.kernels.cpu.host import (
    NO_EPILOGUE,
    Epilogue,
    Host,
    Kernel,
    even_block,
    odd_lines,
    register_tiles,
)
from rudatune.kernels.cpu.parallel.launch import Launch
from rudatune.kernels.cpu.parallel.partition import useful_threads
from rudatune.kernels.cpu.parallel.scratch import lay_out
from rudatune.kernels.cpu.views import aligned_empty, float_type, view_of
from rudatune.kernels.tasks import ITEMSIZE, ConvTask, Layout

PATCH_BYTES = 512 << 10
MIN_ROWS = 192  # a GEMM with fewer would spend its time packing the weights
WORKSPACE_BYTES = 40 << 20


@attrs.frozen(kw_only=True)
class AddRuns:
    """Adds runs of floats: a table holds each one's source, target and length."""

    itemsize: int
    lanes: int
    arguments = 2

    def emit(self, code: Code) -> None:
        runs, count = code.arguments
        with code.loop(0, count) as run:
            source, target, length = (code.entry(runs, run * 3 + field) for field in range(3))
            done = code.number(0)
            for lanes in (self.lanes, self.lanes // 2, 1):
                end = length // lanes * lanes
                with code.loop(done, end, lanes) as index:
                    at = index * self.itemsize
                    loaded = (code.load(each, at, lanes=lanes) for each in (source, target))
                    code.store(code.add(*loaded), target, at)
                done = end


class _Loop(NamedTuple):
    """The parameters that all work items of a kernel share."""

    add_runs: int  # the routine's address
    itemsize: int
    columns: int  # of the patches
    pitch: int
    block: int  # the rows of patches that are made at once
    groups: int
    grad_step: int
    grad_group_step: int
    weights_group_step: int
    tables: int  # this and the next two are offsets in scratch memory, after the patches
    gemm_counter: int
    gemm_scratch: int


_ITEM = record_type(["first_row", "rows"])
_GEMM = record_type(["rows", "loop", "parameters"])


class _Planner:
    """Patches overlap within an image, so a work item is one or more whole images."""

    def __init__(self, task: ConvTask, host: Host) -> None:
        problem, itemsize = task.problem, ITEMSIZE[task.dtype]
        grad, target = (
            pixels(task.a, problem.groups, itemsize),
            patches(task.out, problem, itemsize),
        )
        if grad.x.size != grad.rows:
            raise Unsupported("out_grad's pixels are not evenly spaced")
        image_rows, row_bytes = math.prod(problem.out_spatial), target.columns * itemsize
        max_rows = max(PATCH_BYTES // row_bytes, MIN_ROWS)
        item_rows = min(max(max_rows // image_rows, 1), problem.batch) * image_rows
        block = even_block(item_rows, max_rows, 1)
        if block * row_bytes > WORKSPACE_BYTES:
            raise Unsupported(f"its patches would take {block * row_bytes >> 20} MB")
        starts = range(0, grad.rows, item_rows)
        self.items = [(first, min(item_rows, grad.rows - first)) for first in starts]
        pitch = odd_lines(block * WORD)
        table_bytes = (ROW_TABLES + 3) * pitch + target.taps * SEGMENT_BYTES
        offsets, _ = lay_out([block * row_bytes, table_bytes, WORD, 0])
        add_runs = AddRuns(itemsize=itemsize, lanes=host.vector_bytes // itemsize)
        self.loop = _Loop(
            *(routine_address(add_runs, host.folder), itemsize, target.columns, pitch, block),
            *(problem.groups, grad.x.step, grad.group_step, grad.run * row_bytes, *offsets[1:]),
        )
        self.depth, self.target = grad.run, np.array([target], MATRIX)


def plan_gemm_col2im(task: ConvTask, host: Host) -> Kernel:
    planner = _Planner(task, host)
    loop, depth = planner.loop, planner.depth
    tile = product_tile(loop.itemsize, host, *register_tiles(host.registers)[0])
    row_bytes = loop.columns * loop.itemsize

    def gemm(rows: int) -> Launch:
        a, b = plain([(rows, loop.grad_step)], depth), plain([(depth, row_bytes)], loop.columns)
        products = [
            Product(a, b, plain([(rows, row_bytes)], loop.columns), K_IN_COLUMNS, K_IN_ROWS)
        ]
        blocks = cache_blocks(products, tile, host)
        return cast("Launch", plan_products(products, 1, tile, blocks, host._replace(threads=1)))

    heights = {loop.block, *(rows % loop.block for _, rows in planner.items)} - {0}
    gemms = {rows: gemm(rows) for rows in heights}
    table = np.array([(rows, each.loop, each.parameters) for rows, each in gemms.items()], _GEMM)
    size = loop.gemm_scratch + max(each.scratch_bytes for each in gemms.values())
    work = task.problem.multiply_adds // tile.lanes
    threads = min(useful_threads(host, work), max(WORKSPACE_BYTES // size, 1))
    fixed, items = (loop, planner.target, table), np.array(planner.items, _ITEM)
    launch = Launch(_col2im_items, fixed, items, size, threads, host, keep_alive=gemms)

    def run(a: int, b: int, epilogue: Epilogue, out: int) -> None:
        view_of(out, task.out, task.dtype)[...] = 0
        launch(a, b, NO_EPILOGUE, out)

    return run


def plan_blas_col2im(task: ConvTask, host: Host) -> Kernel:
    """BLAS's threads multiply, and the calling thread adds the patches."""
    planner = _Planner(task, host)
    loop, dtype = planner.loop, float_type(planner.loop.itemsize)
    grad_shape = math.prod(task.a.shape[:-1]), loop.groups, planner.depth
    if grad_shape[0] > 1 and loop.grad_step < planner.depth * loop.itemsize:
        raise Unsupported("out_grad's pixels overlap, or run backwards")
    grad_layout = Layout(grad_shape, (loop.grad_step, loop.grad_group_step, loop.itemsize), 0)
    add_block = Launch(
        _add_block, (loop,), planner.target, loop.gemm_counter - loop.tables, 1, host
    )
    group_step = int(planner.target["group_step"][0])

    def run(a: int, b: int, epilogue: Epilogue, out: int) -> None:
        view_of(out, task.out, task.dtype)[...] = 0
        grad = view_of(a, grad_layout, task.dtype)
        weights = view_of(b, task.b, task.dtype).reshape(loop.groups, planner.depth, -1)
        buffer = aligned_empty((loop.block, loop.columns), dtype)
        blocks = itertools.product(range(0, len(grad), loop.block), range(loop.groups))
        with blas_threads(host.blas_threads), np.errstate(all="ignore"):
            for first, group in blocks:
                rows = grad[first : first + loop.block, group]
                np.matmul(rows, weights[group], out=buffer[: len(rows)])
                add_block(buffer.ctypes.data, first, NO_EPILOGUE, out + group * group_step)

    return run


def _col2im_items(
    loop: _Loop,
    matrices: Any,
    gemms: Any,
    items: Any,
    counter: int,
    grad: int,
    weights: int,
    epilogue: int,
    out: int,
    scratch: int,
) -> None:
    target, gemm_counter = matrices[0], scratch + loop.gemm_counter
    while True:
        index = fetch_and_increment(counter)
        if index >= len(items):
            return
        end = items[index].first_row + items[index].rows
        for first in range(items[index].first_row, end, loop.block):
            rows, chosen = min(loop.block, end - first), 0
            while gemms[chosen].rows != rows:
                chosen += 1
            for group in range(loop.groups):
                a = grad + first * loop.grad_step + group * loop.grad_group_step
                operands = (a, weights + group * loop.weights_group_step, epilogue, scratch)
                table_at(gemm_counter)[0] = 0
                shared = (gemms[chosen].parameters, gemm_counter)
                call(gemms[chosen].loop, (*shared, *operands, scratch + loop.gemm_scratch))
                group_out = out + group * target.group_step
                _add_patches(loop, target, scratch, first, rows, group_out, scratch + loop.tables)


def _add_block(
    loop: _Loop,
    matrices: Any,
    counter: int,
    source: int,
    first: int,
    epilogue: int,
    out: int,
    at: int,
) -> None:
    matrix = matrices[0]
    rows = matrix.image.size * matrix.z.size * matrix.y.size * matrix.x.size
    _add_patches(loop, matrix, source, first, min(loop.block, rows - first), out, at)


@compiled_part
def _add_patches(
    loop: _Loop, matrix: Any, source: int, first: int, count: int, out: int, tables: int
) -> None:
    pitch, size = loop.pitch, loop.itemsize
    runs, segments = tables + ROW_TABLES * pitch, tables + (ROW_TABLES + 3) * pitch
    list_rows(matrix, out, first, count, tables, pitch)
    addresses, channels = table_at(tables), matrix.run // matrix.span
    zs, ys, xs = (
        table_at(tables + pitch),
        table_at(tables + 2 * pitch),
        table_at(tables + 3 * pitch),
    )
    # Adjacent patches overlap, which would stall store forwarding, so they are visited apart.
    apart = min(matrix.span, count)
    for tap in range(list_segments(matrix, 0, loop.columns, size, segments)):
        segment, found = table_at(segments + tap * SEGMENT_BYTES), 0
        for start in range(apart):
            for row in range(start, count, apart):
                low, end = 0, matrix.span
                if matrix.padded:
                    z, y, x = zs[row] + segment[2], ys[row] + segment[3], xs[row] + segment[4]
                    low, end = max(-x, 0), min(matrix.x.limit - x, end)
                    if not (0 <= z < matrix.z.limit and 0 <= y < matrix.y.limit and low < end):
                        continue
                run, skipped = table_at(runs + found * 3 * WORD), low * channels * size
                run[0] = source + (row * loop.columns + tap * matrix.run) * size + skipped
                run[1], run[2] = addresses[row] + segment[0] + skipped, (end - low) * channels
                found += 1
        call(loop.add_runs, (runs, found))
