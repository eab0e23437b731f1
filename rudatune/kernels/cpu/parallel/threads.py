"""Running a kernel on several threads, each with scratch memory of its own.

Numba's `prange` kills a forked child under OpenMP and aborts under threads with its work queue,
so the kernels drop the GIL and run on a plain pool.
"""

from __future__ import annotations

import itertools
import os
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np

from rudatune.kernels.cpu.host import CACHE_LINE, round_up

# Waking a thread takes about as long as this many vector multiply-adds.
WORK_PER_THREAD = 400_000
MAX_THREADS = 256
_HUGE_PAGE = 2 << 20
_THREADS_ON_HUGE_PAGES = 4


def useful_threads(available: int, vector_operations: int) -> int:
    return max(1, min(available, MAX_THREADS, vector_operations // WORK_PER_THREAD))


def lay_out(sizes: Iterable[int]) -> tuple[list[int], int]:
    """Where parts of these sizes begin in scratch memory, and how much they take together."""
    *offsets, total = itertools.accumulate(
        (round_up(size, CACHE_LINE) for size in sizes), initial=0
    )
    return offsets, total


class _Scratch(threading.local):
    """A thread's scratch memory, which is kept between calls."""

    buffer: object = None
    address = 0
    size = -1


def scratch_address(size: int, threads: int) -> int:
    """The address of `size` bytes, valid until this thread's next call."""
    if size > _scratch.size:
        # On a huge page, a block that is as large as the L2 cache also fits in it. NumPy asks
        # for such pages from 4 MB up, which is too much to spend on each of many threads.
        alignment = _HUGE_PAGE if threads <= _THREADS_ON_HUGE_PAGES else CACHE_LINE
        size = max(size, alignment)
        _scratch.buffer, _scratch.size = None, -1
        buffer = np.empty(size + alignment, np.uint8)
        _scratch.address = buffer.ctypes.data + -buffer.ctypes.data % alignment
        _scratch.buffer, _scratch.size = buffer, size
    return _scratch.address


def run_in_parallel(work: Callable[[], None], threads: int) -> None:
    """Call `work` here, and on up to `threads - 1` other threads that start before it returns.

    The calls share one list of items, so the caller's alone would finish them all.
    """
    workers: list[Future[None]] = []
    try:
        for _ in range(threads - 1):
            try:
                workers.append(_pool.submit(work))
            except RuntimeError:  # no more threads can start, or the interpreter is exiting
                break
        work()
    finally:
        _wait_for(workers)


def _wait_for(workers: list[Future[None]]) -> None:
    # Not even Ctrl-C may return early: the workers write to memory that the caller would free.
    failure: BaseException | None = None
    while workers:
        try:
            if not workers[-1].cancel():
                failure = workers[-1].exception() or failure
            workers.pop()
        except KeyboardInterrupt as interrupt:
            failure = interrupt
    if failure is not None:
        raise failure


def _new_pool() -> None:
    global _pool
    _pool = ThreadPoolExecutor(MAX_THREADS, thread_name_prefix="rudatune")


_pool: ThreadPoolExecutor
_scratch = _Scratch()
_new_pool()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_new_pool)
