"""NumPy's BLAS, limited to the kernels' thread count."""

from __future__ import annotations

import contextlib
import functools
import os
import threading
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import threadpoolctl

from rudatune.kernels.cpu.host import Host, Kernel
from rudatune.kernels.cpu.views import view_of
from rudatune.kernels.tasks import MatmulTask

_UNLIMITED = contextlib.nullcontext()


class _Limit:
    """BLAS's thread count is global: the first caller lowers it, and the last restores it."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.users = 0
        self.before: list[int] = []


def plan_blas(task: MatmulTask, host: Host) -> Kernel:
    """For float32 and float64."""
    multiply, dtype = blas_matmul(host.threads), task.dtype

    def run(a: int, b: int, bias: int, out: int) -> None:
        multiply(
            view_of(a, task.a, dtype), view_of(b, task.b, dtype), view_of(out, task.out, dtype)
        )

    return run


def blas_matmul(threads: int) -> Callable[[Any, Any, Any], object]:
    """`np.matmul(a, b, out)` on at most `threads`, silent about overflow like the other kernels.

    Asking BLAS for its count takes as long as a small product, so that is done here, once.
    """
    multiply = np.errstate(all="ignore")(np.matmul)
    if blas_threads(threads) is _UNLIMITED:
        return multiply

    def limited(a: Any, b: Any, out: Any) -> None:
        with _limited(threads):
            multiply(a, b, out)

    return limited


def blas_threads(count: int) -> contextlib.AbstractContextManager[None]:
    """At most `count` threads. A lower limit that the program has set stays."""
    if _limit.users or any(library.num_threads > count for library in _libraries()):
        return _limited(count)
    return _UNLIMITED


@contextlib.contextmanager
def _limited(count: int) -> Iterator[None]:
    limit = _limit
    with limit.lock:
        if not limit.users:
            limit.before = [library.num_threads for library in _libraries()]
            _set([min(before, count) for before in limit.before])
        limit.users += 1
    try:
        yield
    finally:
        with limit.lock:
            limit.users -= 1
            if not limit.users:
                _set(limit.before)


def _set(counts: list[int]) -> None:
    for library, count in zip(_libraries(), counts, strict=True):
        library.set_num_threads(count)


@functools.cache
def _libraries() -> list[Any]:
    return list(threadpoolctl.ThreadpoolController().select(user_api="blas").lib_controllers)


def _reset_after_fork() -> None:
    global _limit
    if _limit.users:  # they were threads of the parent
        _set(_limit.before)
    _limit = _Limit()


_limit = _Limit()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_after_fork)
