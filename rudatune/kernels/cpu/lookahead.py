"""Lists of what to prefetch, which the register tile works off while it multiplies.

Packing does nothing but wait for memory. With few rows to multiply a block by, that wait is a
large share of the time, unless the block has arrived beforehand.
"""

from __future__ import annotations

from typing import Any

from rudatune.kernels.cpu.compiler import compiled_part
from rudatune.kernels.cpu.gather import list_rows
from rudatune.kernels.cpu.host import CACHE_LINE
from rudatune.kernels.cpu.intrinsics import table_at

MOST_WISHES = 4096


@compiled_part
def prefetch_step(size: int, prefetches: int) -> int:
    """The slowest pace, in bytes per prefetch, that covers `size` with some to spare."""
    step = CACHE_LINE // 4
    while step < CACHE_LINE and 4 * step * prefetches < 5 * size:
        step *= 2
    return step


@compiled_part
def wish_for(
    matrix: Any,
    origin: int,
    first: int,
    rows: int,
    length: int,
    row_table: tuple[int, int],
    wishes: tuple[int, int, int],
    count: int,
) -> int:
    """Add `length` bytes of each of these rows to a list of `count` entries, and count anew.

    `wishes` is the list's address, the bytes that an entry covers, and what to take off each.
    """
    table, reach, shift = wishes
    list_rows(matrix, origin, first, rows, row_table[0], row_table[1])
    begin = covered = 0
    for row in range(rows):
        start = table_at(row_table[0])[row]
        if not begin <= start <= covered:
            covered = start
        begin = start
        while covered < start + length and count < MOST_WISHES:
            table_at(table)[count] = covered - shift
            covered, count = covered + reach, count + 1
    return count
