"""dgrad as a plain GEMM into patches, which are then added into the result.

With few input channels this keeps the vectors full, where the implicit GEMM cannot.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from typing import Any, NamedTuple

import attrs
import numpy as np

from rudatune.errors import Unsupported
from rudatune.kernels.cpu.blas import blas_threads
from rudatune.kernels.cpu.codegen.compiler import compiled_loop, routine_address
from rudatune.kernels.cpu.codegen.intrinsics import call, table_at
from rudatune.kernels.cpu.codegen.simd import WORD, Code
from rudatune.kernels.cpu.gemm.conv_maps import patches, pixels
from rudatune.kernels.cpu.gemm.gather import ROW_TABLES, SEGMENT_BYTES, list_rows, list_segments
from rudatune.kernels.cpu.gemm.implicit_gemm import product_tile
from rudatune.kernels.cpu.gemm.main_loop import K_IN_COLUMNS, K_IN_ROWS
from rudatune.kernels.cpu.gemm.matrix import MATRIX, plain
from rudatune.kernels.cpu.gemm.product import Product, cache_blocks, plan_products
from rudatune.kernels.cpu.host import Host, Kernel, ceil_div, even_block, odd_lines, register_tiles
from rudatune.kernels.cpu.parallel.threads import run_in_parallel, scratch_address, useful_threads
from rudatune.kernels.cpu.views import aligned_empty, float_type, view_of
from rudatune.kernels.tasks import ITEMSIZE, ConvTask
from rudatune.raw_memory import view_at

PATCH_BYTES = 512 << 10
MIN_ROWS = 192  # a GEMM with fewer would spend its time packing the weights
WORKSPACE_BYTES = 40 << 20

Multiply = Callable[[int, int, int, int], None]  # rows, then the addresses of a, b and the result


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


class _Scatter(NamedTuple):
    """The parameters of `_add_patches`. `add_runs` is the address of that routine."""

    add_runs: int
    itemsize: int
    columns: int
    pitch: int


def plan_gemm_col2im(task: ConvTask, host: Host) -> Kernel:
    return plan_col2im(task, host, uses_blas=False)


def plan_blas_col2im(task: ConvTask, host: Host) -> Kernel:
    return plan_col2im(task, host, uses_blas=True)


def plan_col2im(task: ConvTask, host: Host, *, uses_blas: bool) -> Kernel:
    problem, itemsize = task.problem, ITEMSIZE[task.dtype]
    grad, target = pixels(task.a, problem.groups, itemsize), patches(task.out, problem, itemsize)
    if grad.x.size != grad.rows or (
        uses_blas and grad.rows > 1 and grad.x.step < grad.run * itemsize
    ):
        raise Unsupported("out_grad's pixels are not evenly spaced")
    image_rows, row_bytes = math.prod(problem.out_spatial), target.columns * itemsize
    # Patches overlap within an image, so one thread takes all of an image.
    images = min(max(max(PATCH_BYTES // row_bytes, MIN_ROWS) // image_rows, 1), problem.batch)
    block = even_block(images * image_rows, max(PATCH_BYTES // row_bytes, MIN_ROWS), 1)
    if block * row_bytes > WORKSPACE_BYTES:
        raise Unsupported(f"its patches would take {block * row_bytes >> 20} MB")
    work = problem.multiply_adds * itemsize // host.vector_bytes
    threads = min(
        useful_threads(host.threads, work),
        ceil_div(problem.batch, images),
        WORKSPACE_BYTES // (block * row_bytes),
    )
    sizes = (grad.run, grad.x.step, target.columns, itemsize)
    multiply = _blas_multiply(*sizes) if uses_blas else _own_multiply(*sizes, host)
    add_runs = AddRuns(itemsize=itemsize, lanes=host.vector_bytes // itemsize)
    pitch = odd_lines(block * WORD)
    scatter = _Scatter(routine_address(add_runs, host.folder), itemsize, target.columns, pitch)
    fixed = (scatter, np.array([target], MATRIX))
    add_patches = compiled_loop(_add_patches, (*fixed, 0, 0, 0, 0, 0), host.folder)
    table_bytes = (ROW_TABLES + 3) * pitch + target.taps * SEGMENT_BYTES

    def process_images(starts: Iterator[int], a: int, b: int, out: int) -> None:
        buffer = aligned_empty((block, target.columns), float_type(itemsize))
        patches_at, result = buffer.ctypes.data, view_of(out, task.out, task.dtype)
        for start in starts:
            result[start : start + images] = 0
            end = min(start + images, problem.batch) * image_rows
            firsts = range(start * image_rows, end, block)
            for first, group in itertools.product(firsts, range(problem.groups)):
                rows, grad_at = (
                    min(block, end - first),
                    first * grad.x.step + group * grad.group_step,
                )
                multiply(rows, a + grad_at, b + group * grad.run * row_bytes, patches_at)
                tables = scratch_address(table_bytes, threads)
                add_patches(
                    *fixed, patches_at, first, rows, out + group * target.group_step, tables
                )

    def run(a: int, b: int, bias: int, out: int) -> None:
        starts = iter(range(0, problem.batch, images))
        with blas_threads(1 if threads > 1 else host.threads) if uses_blas else nullcontext():
            run_in_parallel(lambda: process_images(starts, a, b, out), threads)

    return run


def _blas_multiply(depth: int, row_step: int, columns: int, itemsize: int) -> Multiply:
    dtype, dense = float_type(itemsize), (columns * itemsize, itemsize)

    def multiply(rows: int, a: int, b: int, out: int) -> None:
        with np.errstate(all="ignore"):
            np.matmul(
                view_at(a, (rows, depth), (row_step, itemsize), dtype),
                view_at(b, (depth, columns), dense, dtype),
                out=view_at(out, (rows, columns), dense, dtype),
            )

    return multiply


def _own_multiply(depth: int, row_step: int, columns: int, itemsize: int, host: Host) -> Multiply:
    tile = product_tile(itemsize, host, *register_tiles(host.registers)[0])

    @functools.cache  # the whole block, and at most two ragged ones
    def kernel(rows: int) -> Kernel:
        a, b = plain([(rows, row_step)], depth), plain([(depth, columns * itemsize)], columns)
        out = plain([(rows, columns * itemsize)], columns)
        products = [Product(a, b, out, K_IN_COLUMNS, K_IN_ROWS)]
        blocks = cache_blocks(products, tile, host)
        return plan_products(products, 1, tile, blocks, host._replace(threads=1))

    kernel(1)  # compiles now, not in the first call
    return lambda rows, a, b, out: kernel(rows)(a, b, 0, out)


def _add_patches(
    scatter: _Scatter, matrices: Any, source: int, first: int, count: int, out: int, tables: int
) -> None:
    matrix, pitch, size = matrices[0], scatter.pitch, scatter.itemsize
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
    for tap in range(list_segments(matrix, 0, scatter.columns, size, segments)):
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
                run[0] = source + (row * scatter.columns + tap * matrix.run) * size + skipped
                run[1], run[2] = addresses[row] + segment[0] + skipped, (end - low) * channels
                found += 1
        call(scatter.add_runs, (runs, found))
