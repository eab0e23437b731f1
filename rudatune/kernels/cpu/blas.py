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

from rudatune.fork_guard import NO_FORK
from rudatune.kernels.cpu.epilogue import with_epilogue_after
from rudatune.kernels.cpu.host import Epilogue, Host, Kernel
from rudatune.kernels.cpu.views import view_of
from rudatune.kernels.tasks import MatmulTask

_UNLIMITED = contextlib.nullcontext()


_lock = threading.RLock()
_callers: set[int] = set()  # the threads that are inside `_limited`
_shared_counts: dict[Any, int] = {}  # by library: what the last of them must restore


def plan_blas(task: MatmulTask, host: Host) -> Kernel:
    """For float32 and float64."""
    multiply, dtype = blas_matmul(host.blas_threads), task.dtype

    def run(a: int, b: int, epilogue: Epilogue, out: int) -> None:
        multiply(
            view_of(a, task.a, dtype), view_of(b, task.b, dtype), view_of(out, task.out, dtype)
        )

    return with_epilogue_after(run, task)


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
    if any(library.num_threads > count for library in _libraries()) or _shared_counts:
        return _limited(count)
    return _UNLIMITED


@contextlib.contextmanager
def _limited(count: int) -> Iterator[None]:
    """Where the count is one for the process, the first caller lowers it and the last restores it.

    What an interrupt leaves undone, this thread's next call finishes.
    """
    own_counts: dict[Any, int] = {}
    try:
        with _lock:
            _callers.add(threading.get_ident())
            for library in _libraries():
                if (before := library.num_threads) > count:
                    saved = own_counts if _counts_per_thread(library) else _shared_counts
                    saved.setdefault(library, before)
                    _set(library, count)
        yield
    finally:
        with _lock:
            _callers.discard(threading.get_ident())
            _restore(own_counts)
            if not _callers:
                _restore(_shared_counts)


def _counts_per_thread(library: Any) -> bool:
    """As threadpoolctl sets them, since the version that knows a controlling thread."""
    uses_openmp = getattr(library, "threading_layer", "") == "openmp"
    is_recent = hasattr(threadpoolctl.OpenBLASController, "clear_controlling_thread")
    return is_recent and (library.internal_api == "mkl" or uses_openmp)


def _restore(counts: dict[Any, int]) -> None:
    for library, count in counts.items():
        _set(library, count)
    counts.clear()


def _set(library: Any, count: int) -> None:
    library.set_num_threads(count)
    # Else threadpoolctl would ignore every other thread, the program's own too, from now on.
    if hasattr(library, "clear_controlling_thread"):
        library.clear_controlling_thread()


@functools.cache
def _libraries() -> list[Any]:
    with NO_FORK:
        return list(threadpoolctl.ThreadpoolController().select(user_api="blas").lib_controllers)


def _reset_after_fork() -> None:
    _lock.release()
    _callers.clear()  # they were threads of the parent
    _restore(_shared_counts)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_reset_after_fork
    )
