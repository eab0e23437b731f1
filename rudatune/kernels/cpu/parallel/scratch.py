"""Scratch memory: each calling thread keeps one buffer, with a part for each thread of a kernel."""

from __future__ import annotations

import itertools
import threading
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from rudatune.kernels.cpu.host import CACHE_LINE, round_up

_PAGE = 4 << 10
_HUGE_PAGE = 2 << 20


class Buffer(NamedTuple):
    """`size` bytes at `address`, and a page before them, for as long as this is kept."""

    address: int
    size: int
    memory: object


class _PerThread(threading.local):
    buffer = Buffer(0, -1, None)


_kept = _PerThread()


def lay_out(sizes: Iterable[int]) -> tuple[list[int], int]:
    """Where parts of these sizes begin in scratch memory, and how much they take together."""
    *offsets, total = itertools.accumulate(
        (round_up(size, CACHE_LINE) for size in sizes), initial=0
    )
    return offsets, total


def step_between_threads(size: int) -> int:
    """A page apart, since the processor prefetches within a page."""
    return round_up(size, _PAGE)


def scratch_buffer(size: int) -> Buffer:
    buffer = _kept.buffer
    if size > buffer.size:
        # On a huge page, a block that is as large as the L2 cache also fits in it. NumPy asks
        # for such pages from 4 MB up.
        _kept.buffer = buffer = _PerThread.buffer
        size = round_up(size + 1, _HUGE_PAGE)
        memory = np.empty(_PAGE + _HUGE_PAGE + size, np.uint8)
        address = round_up(memory.ctypes.data + _PAGE, _HUGE_PAGE)
        _kept.buffer = buffer = Buffer(address, size, memory)
    return buffer
