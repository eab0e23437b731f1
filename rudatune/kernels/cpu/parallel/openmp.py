"""Finding the OpenMP runtime of another library, so that kernels can run on its threads.

OpenMP's threads spin between that library's operations, and would take the cores from ours.
"""

from __future__ import annotations

import ctypes
import functools
import os
from pathlib import Path
from typing import NamedTuple

_FORKED_WITHOUT_EXEC = 0x40  # PF_FORKNOEXEC, among a Linux process's flags


class OpenMP(NamedTuple):
    """The addresses of two functions, which the GNU, LLVM and Intel runtimes all export."""

    parallel: int  # GOMP_parallel
    thread_number: int  # omp_get_thread_num


def find_openmp(library: str, threads: int) -> OpenMP | None:
    """The runtime that this loaded library is bound to, which has been told to use `threads`."""
    if os.name != "posix" or is_forked_child():
        return None
    for scope in (None, library):  # in the order in which the dynamic linker searches
        runtime = ctypes.CDLL(scope)
        if hasattr(runtime, "GOMP_parallel") and runtime.omp_get_max_threads() == threads:
            functions = runtime.GOMP_parallel, runtime.omp_get_thread_num
            return OpenMP(*(ctypes.cast(each, ctypes.c_void_p).value or 0 for each in functions))
    return None


def is_forked_child() -> bool:
    """There GNU OpenMP waits for its parent's threads, which the child does not have."""
    return _is_forked(os.getpid())


@functools.cache
def _is_forked(pid: int) -> bool:
    # A fork hook would miss a fork that came before this module was imported.
    try:
        fields = Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()
    except OSError:
        return False
    return bool(int(fields[6]) & _FORKED_WITHOUT_EXEC)
