"""The one blocked loop behind every convolution pass and matrix product on the CPU.

A block of `b` is packed to stay in the L2 cache. Tiles of a few rows of `a` then pass over it,
read in place if their `k` is contiguous, and packed otherwise.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from rudatune.kernels.cpu.activation import BIAS, CLAMP, RESIDUAL, SILU
from rudatune.kernels.cpu.codegen.compiler import compiled_part
from rudatune.kernels.cpu.codegen.intrinsics import call, fetch_and_increment, table_at
from rudatune.kernels.cpu.codegen.simd import WORD
from rudatune.kernels.cpu.gemm.gather import (
    ROW_TABLES,
    SEGMENT_BYTES,
    any_at_edge,
    copy_partial_runs,
    list_rows,
    list_segments,
    redirect_padding,
    repeat_last_row,
)
from rudatune.kernels.cpu.gemm.prefetch import list_prefetches, next_rows_prefetch, prefetch_step
from rudatune.kernels.cpu.gemm.register_tile import UNROLL

# How an operand's `Matrix` relates to k.
K_IN_COLUMNS = 0
K_IN_ROWS = 1
K_IN_ROWS_UNPACKED = 2  # `b` only: evenly spaced rows, each a whole number of vectors
K_IN_COLUMNS_UNPACKED = 3  # `b` only: evenly spaced rows, for a tile of dot products
K_IN_PANELS = 4  # `b` only: packed already, with one row for each panel

BlockBounds = tuple[int, int, int, int]  # the first k and how many; the first column and how many
# The bias, whether there is an addend, its offset from the result, the bounds, and SiLU's routine.
TileEpilogue = tuple[int, int, int, int, int]


class Loop(NamedTuple):
    """The parameters that all work items of a kernel share."""

    tile: int  # this and the next three are addresses of routines
    copy_a: int
    copy_b: int
    transpose_b: int
    zeros: int
    itemsize: int
    tile_rows: int
    tile_width: int
    depth_block: int
    column_block: int
    a_slab_step: int  # this and the next two are the steps within the packed blocks
    b_row_step: int
    b_panel_step: int
    pitch: int  # of the tables


class Scratch(NamedTuple):
    """Offsets in a thread's scratch memory."""

    packed_b: int
    packed_a: int
    a_rows: int
    out_rows: int
    source_rows: int
    a_segments: int
    source_segments: int
    redirected: int
    partial_runs: int
    prefetches: int


def run_items(
    loop: Loop,
    at: Scratch,
    products: Any,
    items: Any,
    counter: int,
    a: int,
    b: int,
    epilogue: int,
    out: int,
    scratch: int,
) -> None:
    """Run work items until none is left. No two items write the same element."""
    block = table_at(epilogue)
    residual = block[RESIDUAL]
    rest = (residual, residual - out if residual else 0, block[CLAMP], block[SILU])
    while True:
        index = fetch_and_increment(counter)
        if index >= len(items):
            return
        item = items[index]
        product = products[item.product]
        for group in range(item.first_group, item.first_group + item.groups):
            _multiply(
                loop,
                at,
                product,
                item,
                a + group * product.a.group_step,
                b + group * product.b.group_step,
                (block[BIAS] + group * product.bias_step if block[BIAS] else 0, *rest),
                out + group * product.out.group_step + item.out_offset,
                scratch,
            )


@compiled_part
def _multiply(
    loop: Loop,
    at: Scratch,
    product: Any,
    item: Any,
    a: int,
    b: int,
    epilogue: TileEpilogue,
    out: int,
    scratch: int,
) -> None:
    a_rows, out_rows = scratch + at.a_rows, scratch + at.out_rows
    list_rows(product.out, out, item.first_row, item.rows, out_rows, loop.pitch)
    repeat_last_row(out_rows, item.rows, loop.tile_rows, 1, loop.pitch)
    if product.a_order == K_IN_COLUMNS:
        list_rows(product.a, a, item.first_row, item.rows, a_rows, loop.pitch)
    else:
        _list_packed_rows(loop, scratch + at.packed_a, item.rows, a_rows)
    repeat_last_row(a_rows, item.rows, 2 * loop.tile_rows, ROW_TABLES, loop.pitch)

    k_end, column_end = item.first_k + item.depth, item.first_column + item.columns
    # With a depth of 0 the loop still runs once, to write zeros.
    for k in range(item.first_k, max(k_end, item.first_k + 1), loop.depth_block):
        depth = min(loop.depth_block, k_end - k)
        left = _block_of_a(loop, at, product, item, a, k, depth, scratch)
        # The first block of the sum adds the bias and the residual, and the last one activates.
        start = epilogue[:3] if k == item.first_k else (0, 1, 0)
        own = start + (epilogue[3:] if k + depth == k_end else (0, 0))
        for column in range(item.first_column, column_end, loop.column_block):
            block = (k, depth, column, min(loop.column_block, column_end - column))
            right = _block_of_b(loop, at, product, b, block, scratch)
            prefetches = (0, 0)
            if product.prefetches_blocks:
                prefetches = _list_next_block(loop, at, product, item, a, b, block, scratch)
            _run_tiles(loop, at, product.a, item, block, left, right, prefetches, own, scratch)


@compiled_part
def _run_tiles(
    loop: Loop,
    at: Scratch,
    a_matrix: Any,
    item: Any,
    block: BlockBounds,
    left: tuple[int, int, int],
    right: tuple[int, int, int],
    prefetches: tuple[int, int],
    epilogue: TileEpilogue,
    scratch: int,
) -> None:
    """All of an item's rows, times one block of `b`."""
    (_, depth, column, columns), (a_step, _, segment_count) = block, left
    (bias, accumulate, addend_offset, bounds, silu), offset = epilogue, column * loop.itemsize
    ends, issued = (bias + offset if bias else 0, accumulate, addend_offset, bounds), 0
    panels, run = -(-columns // loop.tile_width), depth if segment_count == 1 else 0
    for row in range(0, item.rows, loop.tile_rows):
        tile = scratch + at.a_rows + row * WORD
        rows = (tile, 0)
        if a_matrix.padded and any_at_edge(tile, loop.pitch, loop.tile_rows):
            rows = (scratch + at.redirected, loop.tile_rows * WORD)
            _redirect_tile(loop, at, a_matrix, tile, segment_count, scratch)
        if issued < prefetches[0]:
            prefetch = (
                scratch + at.prefetches + issued * WORD,
                prefetches[0] - issued - 1,
                prefetches[1],
            )
            issued += 2 * panels
        else:
            next_rows, spare = tile + loop.tile_rows * WORD, scratch + at.source_rows
            prefetch = next_rows_prefetch(next_rows, loop.tile_rows, a_step, run, panels, spare)
        height = min(loop.tile_rows, item.rows - row)
        result = (scratch + at.out_rows + row * WORD, offset, height, columns)
        call(loop.tile, (*rows, *left, *right, *result, *ends, *prefetch))
        if silu:
            call(silu, (result[0], height, offset, columns))


@compiled_part
def _block_of_a(
    loop: Loop, at: Scratch, product: Any, item: Any, a: int, k: int, depth: int, scratch: int
) -> tuple[int, int, int]:
    """Packs `a` if need be. Returns its step along k, its segments' address and their count."""
    segments = scratch + at.a_segments
    if product.a_order == K_IN_COLUMNS:
        return loop.itemsize, segments, list_segments(product.a, k, depth, loop.itemsize, segments)
    step = loop.tile_rows * loop.itemsize
    target = (loop.copy_a, scratch + at.packed_a, step, loop.a_slab_step)
    _copy_block(loop, at, product.a, a, (k, depth, item.first_row, item.rows), target, scratch)
    table_at(segments)[0], table_at(segments)[1] = 0, depth
    return step, segments, 1


@compiled_part
def _list_next_block(
    loop: Loop,
    at: Scratch,
    product: Any,
    item: Any,
    a: int,
    b: int,
    block: BlockBounds,
    scratch: int,
) -> tuple[int, int]:
    """List what will be read after this block. Returns the count, and the step to prefetch by."""
    k, depth, column, columns = block
    size, rounds = loop.itemsize, max(depth // UNROLL, 1)
    slots = 2 * -(-columns // loop.tile_width) * -(-item.rows // loop.tile_rows)
    column_end, a_columns = item.first_column + item.columns, 0
    column += columns
    if column == column_end:
        k, column = k + depth, item.first_column
        a_columns = item.rows if product.a_order == K_IN_ROWS else 0
    depth = min(loop.depth_block, item.first_k + item.depth - k)
    columns = min(loop.column_block, column_end - column)
    step = prefetch_step(depth * (columns + a_columns) * size, slots * rounds)
    # The register tile adds the offset of `a`'s segment to each.
    prefetches = (scratch + at.prefetches, rounds * step, table_at(scratch + at.a_segments)[0])
    rows, count = (scratch + at.source_rows, loop.pitch), 0
    if a_columns:
        origin = a + item.first_row * size
        count = list_prefetches(
            product.a, origin, k, depth, a_columns * size, rows, prefetches, count
        )
    if product.b_order == K_IN_COLUMNS:
        origin, first, lines, length = b + k * size, column, columns, depth * size
    elif product.b_order == K_IN_PANELS:
        origin, length = b + k * loop.b_row_step, depth * loop.b_row_step
        first, lines = column // loop.tile_width, -(-columns // loop.tile_width)
    else:
        origin, first, lines, length = b + column * size, k, depth, columns * size
    count = list_prefetches(product.b, origin, first, lines, length, rows, prefetches, count)
    return count, step


@compiled_part
def _list_packed_rows(loop: Loop, packed: int, count: int, rows: int) -> None:
    addresses = table_at(rows)
    for first in range(0, count, loop.tile_rows):
        for row in range(loop.tile_rows):
            addresses[first + row] = packed + row * loop.itemsize
        packed += loop.a_slab_step


@compiled_part
def _redirect_tile(
    loop: Loop, at: Scratch, matrix: Any, tile: int, segment_count: int, scratch: int
) -> None:
    """Give each segment a table of its own, for a tile that meets padding."""
    spare, rows = scratch + at.partial_runs, loop.tile_rows
    for index in range(segment_count):
        segment = scratch + at.a_segments + index * SEGMENT_BYTES
        table = scratch + at.redirected + index * rows * WORD
        if not redirect_padding(matrix, tile, loop.pitch, rows, segment, table, loop.zeros):
            table_at(table)[0] = 0
        elif matrix.span > 1:
            spare = copy_partial_runs(matrix, tile, loop.pitch, rows, segment, table, spare)


@compiled_part
def _block_of_b(
    loop: Loop, at: Scratch, product: Any, b: int, block: BlockBounds, scratch: int
) -> tuple[int, int, int]:
    """The block's address, its step along k, and its step from panel to panel."""
    matrix, packed, (k, depth, column, columns) = product.b, scratch + at.packed_b, block
    if product.b_order == K_IN_PANELS:
        start = b + column // loop.tile_width * loop.b_panel_step + k * loop.b_row_step
        return start, loop.b_row_step, loop.b_panel_step
    if product.b_order == K_IN_ROWS_UNPACKED:
        start = b + matrix.offset + k * matrix.x.step + column * loop.itemsize
        return start, matrix.x.step, loop.tile_width * loop.itemsize
    if product.b_order == K_IN_COLUMNS_UNPACKED:
        start = b + matrix.offset + column * matrix.x.step + k * loop.itemsize
        return start, loop.itemsize, matrix.x.step
    if product.b_order == K_IN_COLUMNS:
        rows = scratch + at.source_rows
        list_rows(matrix, b, column, columns, rows, loop.pitch)
        call(loop.transpose_b, (rows, columns, k * loop.itemsize, depth, packed, loop.b_panel_step))
    elif depth:
        target = (loop.copy_b, packed, loop.b_row_step, loop.b_panel_step)
        _copy_block(loop, at, matrix, b, block, target, scratch)
    return packed, loop.b_row_step, loop.b_panel_step


@compiled_part
def _copy_block(
    loop: Loop,
    at: Scratch,
    matrix: Any,
    origin: int,
    block: BlockBounds,
    target: tuple[int, int, int, int],
    scratch: int,
) -> None:
    """Pack from a matrix whose rows are the k. `target` is a routine, an address and two steps."""
    (k, depth, column, columns), (copy, packed, row_step, panel_step) = block, target
    rows, segments = scratch + at.source_rows, scratch + at.source_segments
    list_rows(matrix, origin, k, depth, rows, loop.pitch)
    for index in range(list_segments(matrix, column, columns, loop.itemsize, segments)):
        segment, table = segments + index * SEGMENT_BYTES, rows
        if matrix.padded:
            table = scratch + at.redirected
            redirect_padding(matrix, rows, loop.pitch, depth, segment, table, loop.zeros)
            if matrix.span > 1:
                copy_partial_runs(
                    matrix, rows, loop.pitch, depth, segment, table, scratch + at.partial_runs
                )
        offset, length = table_at(segment)[0], table_at(segment)[1]
        call(copy, (table, depth, offset, length, packed, row_step, panel_step))
        # Either taps are whole panels, or the panels lie side by side in one wide row.
        packed += length * panel_step // loop.tile_width
