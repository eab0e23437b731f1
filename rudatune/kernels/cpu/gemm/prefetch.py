"""Lists of addresses that the register tile prefetches while it multiplies.

Packing is bound by memory latency. When few rows are multiplied by each block, packing takes a
large share of the time, unless the next block has been prefetched.
"""

from __future__ import annotations

from typing import Any

from rudatune.kernels.cpu.codegen.compiler import compiled_part
from rudatune.kernels.cpu.codegen.intrinsics import table_at
from rudatune.kernels.cpu.gemm.gather import list_rows
from rudatune.kernels.cpu.gemm.register_tile import UNROLL
from rudatune.kernels.cpu.host import CACHE_LINE

MAX_PREFETCHES = 4096


@compiled_part
def prefetch_step(size: int, prefetches: int) -> int:
    """The smallest step, in bytes per prefetch, that covers `size` with a quarter to spare."""
    step = CACHE_LINE // 4
    while step < CACHE_LINE and 4 * step * prefetches < 5 * size:
        step *= 2
    return step


@compiled_part
def next_rows_prefetch(
    rows: int, count: int, a_step: int, depth: int, panels: int, spare: int
) -> tuple[int, int, int]:
    """The last three `TileArguments`, for the next tile's `count` rows, listed at `rows`.

    A panel prefetches from two addresses. Where that would leave rows out and they lie end to
    end, their whole span is shared out in the table `spare`. A `depth` of 0 rules that out.
    """
    parts, length = 2 * panels, depth * a_step
    if parts < count and depth >= UNROLL:
        first, pitch = table_at(rows)[0], table_at(rows)[1] - table_at(rows)[0]
        if length <= pitch <= length + CACHE_LINE:
            reach = count * pitch // parts
            for part in range(parts):
                table_at(spare)[part] = first + part * reach
            return spare, parts - 1, reach // (depth // UNROLL)
    return rows, count - 1, UNROLL * a_step


@compiled_part
def list_prefetches(
    matrix: Any,
    origin: int,
    first: int,
    rows: int,
    length: int,
    row_table: tuple[int, int],
    prefetches: tuple[int, int, int],
    count: int,
) -> int:
    """Append `length` bytes of each row to a list of `count` entries. Returns the new count.

    `prefetches` is the list's address, the bytes that an entry covers, and an offset to subtract.
    """
    table, reach, shift = prefetches
    list_rows(matrix, origin, first, rows, row_table[0], row_table[1])
    begin = covered = 0
    for row in range(rows):
        start = table_at(row_table[0])[row]
        if not begin <= start <= covered:
            covered = start
        begin = start
        while covered < start + length and count < MAX_PREFETCHES:
            table_at(table)[count] = covered - shift
            covered, count = covered + reach, count + 1
    return count
