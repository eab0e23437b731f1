"""From a `Matrix` to tables of addresses, inside the compiled loops.

A list of rows is `ROW_TABLES` tables of `pitch` bytes each: the rows' addresses, then, if the
matrix is padded, their z, y and x, and whether any of their taps meets padding.
"""

from __future__ import annotations

from typing import Any

from rudatune.kernels.cpu.codegen.compiler import compiled_part
from rudatune.kernels.cpu.codegen.intrinsics import table_at, words_at
from rudatune.kernels.cpu.codegen.simd import WORD
from rudatune.kernels.cpu.gemm.register_tile import SEGMENT_WORDS

ROW_TABLES = 5
SEGMENT_BYTES = SEGMENT_WORDS * WORD


@compiled_part
def list_rows(matrix: Any, origin: int, first: int, count: int, rows: int, pitch: int) -> None:
    """List `count` rows from number `first`, of the matrix whose operand is at `origin`."""
    addresses, at_edge = table_at(rows), table_at(rows + 4 * pitch)
    zs, ys, xs = table_at(rows + pitch), table_at(rows + 2 * pitch), table_at(rows + 3 * pitch)
    line, x = divmod(first, matrix.x.size)
    plane, y = divmod(line, matrix.y.size)
    image, z = divmod(plane, matrix.z.size)
    x_step, done = matrix.x.step, 0
    while done < count:
        length = min(matrix.x.size - x, count - done)
        address = origin + matrix.offset + image * matrix.image.step
        address += z * matrix.z.step + y * matrix.y.step + x * x_step
        for row in range(done, done + length):
            addresses[row] = address
            address += x_step
        if matrix.padded:
            z_at, y_at = matrix.z.first + z * matrix.z.scale, matrix.y.first + y * matrix.y.scale
            line_at_edge = _meets_padding(matrix.z, z_at, 1) | _meets_padding(matrix.y, y_at, 1)
            for row in range(done, done + length):
                x_at = matrix.x.first + (x + row - done) * matrix.x.scale
                zs[row], ys[row], xs[row] = z_at, y_at, x_at
                at_edge[row] = line_at_edge | _meets_padding(matrix.x, x_at, matrix.span)
        done += length
        x, y = 0, y + 1
        if y == matrix.y.size:
            y, z = 0, z + 1
            if z == matrix.z.size:
                z, image = 0, image + 1


@compiled_part
def _meets_padding(axis: Any, position: int, span: int) -> bool:
    reach = (axis.taps - 1) * axis.tap_shift
    return bool((position + min(reach, 0) < 0) | (position + max(reach, 0) + span > axis.limit))


@compiled_part
def repeat_last_row(rows: int, count: int, extra: int, tables: int, pitch: int) -> None:
    """Pads the tables with their last row, so that a partial tile can run as a whole one."""
    for index in range(tables):
        table = table_at(rows + index * pitch)
        for row in range(count, count + extra):
            table[row] = table[count - 1]


@compiled_part
def any_at_edge(rows: int, pitch: int, count: int) -> bool:
    at_edge, found = table_at(rows + 4 * pitch), 0
    for row in range(count):
        found |= at_edge[row]
    return found != 0


@compiled_part
def list_segments(matrix: Any, first: int, count: int, itemsize: int, segments: int) -> int:
    """Cut `count` columns from number `first` where taps change, and return the number of pieces.

    Each has its offset from a row's address, its length, its tap's shift in z, y and x, and the
    offset of its start within that tap's run.
    """
    tap, within = divmod(first, matrix.run)
    found = 0
    while count > 0:
        line, x = divmod(tap, matrix.x.taps)
        z, y = divmod(line, matrix.y.taps)
        segment, length = (
            table_at(segments + found * SEGMENT_BYTES),
            min(matrix.run - within, count),
        )
        tap_offset = z * matrix.z.tap_step + y * matrix.y.tap_step + x * matrix.x.tap_step
        segment[0], segment[1] = tap_offset + within * itemsize, length
        segment[2] = z * matrix.z.tap_shift
        segment[3] = y * matrix.y.tap_shift
        segment[4] = x * matrix.x.tap_shift
        segment[5] = within * itemsize
        tap, within, count, found = tap + 1, 0, count - length, found + 1
    return found


@compiled_part
def redirect_padding(
    matrix: Any, rows: int, pitch: int, count: int, segment_at: int, target: int, zeros: int
) -> int:
    """Copy the rows' addresses to `target`, such that in this segment padding reads `zeros`.

    Returns how many rows are not padding there.
    """
    addresses, redirected, segment = table_at(rows), table_at(target), table_at(segment_at)
    zs, ys, xs = table_at(rows + pitch), table_at(rows + 2 * pitch), table_at(rows + 3 * pitch)
    z_low, y_low, x_low = -segment[2], -segment[3], 1 - matrix.span - segment[4]
    z_end, y_end, x_end = (
        matrix.z.limit + z_low,
        matrix.y.limit + y_low,
        matrix.x.limit - segment[4],
    )
    zero_row, inside = zeros - segment[0], 0
    for row in range(count):
        z, y, x = zs[row], ys[row], xs[row]
        is_inside = (z_low <= z) & (z < z_end) & (y_low <= y) & (y < y_end)
        is_inside &= (x_low <= x) & (x < x_end)
        redirected[row] = addresses[row] if is_inside else zero_row
        inside += is_inside
    return inside


@compiled_part
def copy_partial_runs(
    matrix: Any, rows: int, pitch: int, count: int, segment_at: int, target: int, spare: int
) -> int:
    """After `redirect_padding`: a run that spans pixels may be partly padding.

    Each such run is copied to `spare`, with its zeros. Returns the next free address there.
    """
    addresses, redirected, segment = table_at(rows), table_at(target), table_at(segment_at)
    xs, pixel_words = table_at(rows + 3 * pitch), matrix.x.tap_step // 4
    for row in range(count):
        low, end = max(-xs[row], 0), min(matrix.x.limit - xs[row], matrix.span)
        if end - low < matrix.span and redirected[row] == addresses[row]:
            source, copy = words_at(addresses[row] + segment[0] - segment[5]), words_at(spare)
            for word in range(matrix.span * pixel_words):
                copy[word] = 0
            for word in range(low * pixel_words, end * pixel_words):
                copy[word] = source[word]
            redirected[row] = spare + segment[5] - segment[0]
            spare += matrix.span * matrix.x.tap_step
    return spare
