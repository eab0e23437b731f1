"""The loops of Winograd's passes: transform both operands, multiply per product, transform back."""

from __future__ import annotations

from typing import Any, NamedTuple

from rudatune.kernels.cpu.activation import BIAS, CLAMP, RESIDUAL, SILU
from rudatune.kernels.cpu.codegen.compiler import compiled_part
from rudatune.kernels.cpu.codegen.intrinsics import call, fetch_and_increment, table_at
from rudatune.kernels.cpu.codegen.simd import WORD
from rudatune.kernels.cpu.gemm.prefetch import next_rows_prefetch


class Windows(NamedTuple):
    """Where each tile's pixels lie in an activation. Steps between addresses are in bytes."""

    transform: int  # the routine's address
    channels: int  # in a group
    image_step: int
    y_step: int
    x_step: int
    height: int  # this and the rest are in pixels
    width: int
    top: int
    left: int
    tile_y_step: int
    tile_x_step: int
    window_height: int
    window_width: int


class Loop(NamedTuple):
    """The parameters that all work items of a kernel share."""

    tile: int  # this and the next two are addresses of routines
    pack_filters: int  # 0 if the weights are packed already
    transform_filters: int
    zeros: int
    filter_of: int  # a table: by product, its filter value's number and whether it is a repeat
    itemsize: int
    lanes: int
    tile_rows: int
    tile_width: int
    tiles_down: int
    tiles_across: int
    products: int
    filter_values: int
    taps: int
    is_forward: int
    accumulates: int  # whether it adds to the result, in place of a bias
    finishes: int  # whether it has a residual or an activation
    keeps_filters: int  # whether all transformed filters fit in scratch memory
    tile_block: int
    depth_block: int
    column_block: int
    data_pitch: int  # from tile to tile, and then from product to product
    data_step: int
    sum_pitch: int
    sum_step: int
    panel_width: int
    panel_step: int
    filter_step: int
    weights_group_step: int


class Scratch(NamedTuple):
    """Offsets in a thread's scratch memory. The first four hold floats, and the rest tables."""

    data: int
    filters: int
    sums: int
    spare: int
    window: int
    addends: int
    data_table: int
    filter_table: int
    sum_table: int
    tap_table: int
    a_rows: int
    next_a_rows: int
    out_rows: int
    source_rows: int
    segment: int


def convolve_items(
    loop: Loop,
    source: Windows,
    target: Windows,
    at: Scratch,
    items: Any,
    counter: int,
    a: int,
    weights: int,
    epilogue: int,
    out: int,
    scratch: int,
) -> None:
    """The forward pass or dgrad. An item is a range of tiles and of the result's channels."""
    depth, size, words = source.channels, loop.itemsize, table_at(epilogue)
    pixels = target.window_height * target.window_width
    fill_table(scratch + at.data_table, loop.products, scratch + at.data, loop.data_step)
    fill_table(scratch + at.sum_table, loop.products, scratch + at.sums, loop.sum_step)
    fill_table(
        scratch + at.filter_table, loop.filter_values, scratch + at.filters, loop.filter_step
    )
    fill_table(scratch + at.tap_table, loop.taps, scratch + at.spare, loop.filter_step)
    next_product = scratch + at.data + loop.data_step
    fill_table(scratch + at.next_a_rows, loop.tile_rows, next_product, loop.data_pitch)
    kept = (-1, -1)  # whose transformed filters this thread holds
    while True:
        index = fetch_and_increment(counter)
        if index >= len(items):
            return
        item = items[index]
        group_a, first_out = a + item.group * depth * size, item.group * target.channels * size
        group_weights = weights + item.group * loop.weights_group_step
        bias = words[BIAS] + first_out if words[BIAS] else loop.zeros
        fill_table(scratch + at.addends, pixels, loop.zeros if loop.finishes else bias, 0)
        tiles_end, columns_end = item.first_tile + item.tiles, item.first_column + item.columns
        for first_tile in range(item.first_tile, tiles_end, loop.tile_block):
            tiles = min(loop.tile_block, tiles_end - first_tile)
            window, table = scratch + at.window, scratch + at.data_table
            for tile in range(tiles):
                list_window(loop, source, group_a, first_tile + tile, loop.zeros, window)
                call(source.transform, (window, 0, table, tile * loop.data_pitch, 0, 0, depth))
            is_kept, slot = kept == (item.group, item.first_column), 0
            for start in range(item.first_column, columns_end, loop.column_block):
                column = min(start, columns_end - loop.lanes)
                columns = min(loop.column_block, columns_end - column)
                for k in range(0, depth, loop.depth_block):
                    block = (k, min(loop.depth_block, depth - k), column, columns)
                    if not is_kept:
                        sizes = (depth, target.channels)
                        _transform_filters(loop, at, group_weights, sizes, block, slot, scratch)
                    _multiply(loop, at, tiles, block, slot, scratch)
                    slot += loop.keeps_filters * loop.filter_values * loop.filter_step
                sums, offset = scratch + at.sum_table, column * size
                addends = window if loop.accumulates else scratch + at.addends
                for tile in range(tiles):
                    sink = scratch + at.spare - offset
                    list_window(loop, target, out + first_out, first_tile + tile, sink, window)
                    if words[RESIDUAL]:
                        residual = words[RESIDUAL] + first_out
                        list_window(loop, target, residual, first_tile + tile, loop.zeros, addends)
                    places = (sums, tile * loop.sum_pitch, window, offset, addends, offset)
                    call(target.transform, (*places, columns, bias + offset, words[CLAMP]))
                    if words[SILU]:
                        call(words[SILU], (window, pixels, offset, columns))
            if loop.keeps_filters:
                kept = (item.group, item.first_column)


@compiled_part
def _transform_filters(
    loop: Loop,
    at: Scratch,
    weights: int,
    sizes: tuple[int, int],
    block: tuple[int, int, int, int],
    slot: int,
    scratch: int,
) -> None:
    """Pack a block of each tap as a register tile reads it, then mix the taps."""
    (all_depth, all_columns), (k, depth, column, columns) = sizes, block
    rows, size, panel_row = scratch + at.source_rows, loop.itemsize, loop.tile_width * loop.itemsize
    taps, filters = scratch + at.tap_table, scratch + at.filter_table
    source_step = loop.panel_step  # from one panel of a tap to the next
    if not loop.pack_filters:  # [panel][tap][k][column]
        tap_step = all_depth * loop.panel_width * size
        source_step = loop.taps * tap_step
        first = weights + column // loop.tile_width * source_step + k * loop.panel_width * size
        fill_table(taps, loop.taps, first, tap_step)
    elif loop.is_forward:  # [column][tap][k]
        row_step = loop.taps * all_depth * size
        fill_table(rows, columns, weights + column * row_step, row_step)
    else:  # [k][tap][column]
        row_step = loop.taps * all_columns * size
        fill_table(rows, depth, weights + k * row_step, row_step)
    for tap in range(loop.taps if loop.pack_filters else 0):
        packed = table_at(taps)[tap]
        if loop.is_forward:
            offset = (tap * all_depth + k) * size
            call(loop.pack_filters, (rows, columns, offset, depth, packed, loop.panel_step))
        else:
            offset = (tap * all_columns + column) * size
            call(
                loop.pack_filters,
                (rows, depth, offset, columns, packed, panel_row, loop.panel_step),
            )
    for panel in range(-(-columns // loop.tile_width)):
        places = (taps, panel * source_step, filters, slot + panel * loop.panel_step)
        call(loop.transform_filters, (*places, 0, 0, depth * loop.panel_width))


@compiled_part
def _multiply(
    loop: Loop, at: Scratch, tiles: int, block: tuple[int, int, int, int], slot: int, scratch: int
) -> None:
    k, depth, _, columns = block
    list_tile_rows(loop, scratch + at.a_rows, tiles, scratch + at.data, loop.data_pitch)
    list_tile_rows(loop, scratch + at.out_rows, tiles, scratch + at.sums, loop.sum_pitch)
    segment = table_at(scratch + at.segment)
    for product in range(loop.products):
        segment[0], segment[1] = product * loop.data_step + k * loop.itemsize, depth
        b = scratch + at.filters + slot + table_at(loop.filter_of)[2 * product] * loop.filter_step
        steps = (loop.itemsize, loop.panel_width * loop.itemsize, loop.panel_step)
        multiply_rows(loop, at, tiles, columns, b, steps, product * loop.sum_step, k > 0, scratch)


@compiled_part
def multiply_rows(
    loop: Loop,
    at: Scratch,
    rows: int,
    columns: int,
    b: int,
    steps: tuple[int, int, int],
    out_offset: int,
    accumulate: bool,
    scratch: int,
) -> None:
    """One small GEMM, over the rows and the segment that are listed in scratch memory."""
    a_step, b_step, panel_step = steps
    depth, panels = table_at(scratch + at.segment)[1], -(-columns // loop.tile_width)
    for row in range(0, rows, loop.tile_rows):
        a_rows, out_rows = scratch + at.a_rows + row * WORD, scratch + at.out_rows + row * WORD
        height = min(loop.tile_rows, rows - row)
        next_rows = a_rows + height * WORD if row + height < rows else scratch + at.next_a_rows
        spare = scratch + at.source_rows
        prefetch = next_rows_prefetch(next_rows, loop.tile_rows, a_step, depth, panels, spare)
        operands = (a_rows, 0, a_step, scratch + at.segment, 1, b, b_step, panel_step)
        result = (out_rows, out_offset, height, columns, 0, accumulate, 0, 0)
        call(loop.tile, (*operands, *result, *prefetch))


def wgrad_items(
    loop: Loop,
    source: Windows,
    grad: Windows,
    at: Scratch,
    items: Any,
    counter: int,
    x: int,
    out_grad: int,
    epilogue: int,
    out: int,
    scratch: int,
) -> None:
    """An item is a range of tiles to sum over, and of output channels.

    The transformed operands are `[block of channels][product][tile][channel]`: the input's in
    `data`, and the gradient's in `filters`.
    """
    size, block = loop.itemsize, loop.column_block
    fill_table(scratch + at.data_table, loop.products, scratch + at.data, loop.data_step)
    fill_table(scratch + at.filter_table, loop.products, scratch + at.filters, loop.data_step)
    fill_table(scratch + at.sum_table, loop.filter_values, scratch + at.sums, loop.sum_step)
    fill_table(scratch + at.addends, loop.taps, loop.zeros, 0)
    fill_table(scratch + at.next_a_rows, loop.tile_rows, scratch + at.filters + loop.data_step, 0)
    filter_bytes, block_bytes = loop.taps * source.channels * size, loop.products * loop.data_step
    while True:
        index = fetch_and_increment(counter)
        if index >= len(items):
            return
        item = items[index]
        first_filter = item.group * grad.channels + item.first_column
        group_x, group_grad = (
            x + item.group * source.channels * size,
            out_grad + first_filter * size,
        )
        first_out = out + item.out_offset + first_filter * filter_bytes
        fill_table(scratch + at.tap_table, loop.taps, first_out, source.channels * size)
        tiles_end = item.first_tile + item.tiles
        for first_tile in range(item.first_tile, tiles_end, loop.tile_block):
            tiles = (first_tile, min(loop.tile_block, tiles_end - first_tile))
            window, data, grads = scratch + at.window, at.data_table, at.filter_table
            _transform_tiles(loop, source, group_x, source.channels, tiles, window, scratch + data)
            _transform_tiles(loop, grad, group_grad, item.columns, tiles, window, scratch + grads)
            for row in range(0, item.columns, block):
                rows, a = min(block, item.columns - row), row // block * block_bytes
                for column in range(0, source.channels, block):
                    columns, b = min(block, source.channels - column), column // block * block_bytes
                    _sum_over_tiles(loop, at, a, b, rows, columns, tiles[1], scratch)
                    sums, taps = scratch + at.sum_table, scratch + at.tap_table
                    for each in range(rows):
                        offset = (row + each) * filter_bytes + column * size
                        before = (taps, offset)
                        if first_tile == item.first_tile:
                            before = (scratch + at.addends, 0)
                        arguments = (sums, each * loop.sum_pitch, taps, offset, *before, columns)
                        call(loop.transform_filters, arguments)


@compiled_part
def _transform_tiles(
    loop: Loop,
    windows: Windows,
    origin: int,
    channels: int,
    tiles: tuple[int, int],
    window: int,
    targets: int,
) -> None:
    for tile in range(tiles[1]):
        list_window(loop, windows, origin, tiles[0] + tile, loop.zeros, window)
        place = tile * loop.data_pitch
        for channel in range(0, channels, loop.column_block):
            length = min(loop.column_block, channels - channel)
            call(windows.transform, (window, channel * loop.itemsize, targets, place, 0, 0, length))
            place += loop.products * loop.data_step


@compiled_part
def _sum_over_tiles(
    loop: Loop, at: Scratch, a: int, b: int, rows: int, columns: int, tiles: int, scratch: int
) -> None:
    list_tile_rows(loop, scratch + at.a_rows, rows, scratch + at.filters, loop.itemsize)
    list_tile_rows(loop, scratch + at.out_rows, rows, scratch + at.sums, loop.sum_pitch)
    segment, filter_of = table_at(scratch + at.segment), table_at(loop.filter_of)
    steps = (loop.data_pitch, loop.data_pitch, loop.tile_width * loop.itemsize)
    for product in range(loop.products):
        segment[0], segment[1] = a + product * loop.data_step, tiles
        data = scratch + at.data + b + product * loop.data_step
        offset, is_repeat = filter_of[2 * product] * loop.sum_step, filter_of[2 * product + 1] != 0
        multiply_rows(loop, at, rows, columns, data, steps, offset, is_repeat, scratch)


@compiled_part
def list_window(
    loop: Loop, windows: Windows, origin: int, tile: int, outside: int, table: int
) -> None:
    """The addresses of a tile's pixels, with `outside` for those beyond the image."""
    line, across = divmod(tile, loop.tiles_across)
    image, down = divmod(line, loop.tiles_down)
    top, left = (
        windows.top + down * windows.tile_y_step,
        windows.left + across * windows.tile_x_step,
    )
    for y in range(top, top + windows.window_height):
        addresses = table_at(table + (y - top) * windows.window_width * WORD)
        line_start = origin + image * windows.image_step + y * windows.y_step
        width = windows.width if 0 <= y < windows.height else 0
        for x in range(left, left + windows.window_width):
            addresses[x - left] = line_start + x * windows.x_step if 0 <= x < width else outside


@compiled_part
def fill_table(table: int, count: int, first: int, step: int) -> None:
    for index in range(count):
        table_at(table)[index] = first + index * step


@compiled_part
def list_tile_rows(loop: Loop, table: int, count: int, first: int, step: int) -> None:
    """Evenly spaced rows, the last repeated so that a ragged tile can run as a whole one."""
    for index in range(count + loop.tile_rows):
        table_at(table)[index] = first + min(index, count - 1) * step
