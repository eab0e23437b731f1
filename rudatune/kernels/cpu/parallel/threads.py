"""Running a compiled loop on several threads, and waiting for them, all in compiled code.

Python runs a signal's handler only between calls. So whatever the handler raises, no thread is
still writing by then. The threads are OpenMP's if the plan names a runtime, and else those of a
pool that all callers share. Numba's `prange` would not do: it kills a forked child under OpenMP,
and aborts with several callers under its work queue.
"""

from __future__ import annotations

import ctypes
import os
from pathlib import Path
from typing import Any

from rudatune.fork_guard import NO_FORK
from rudatune.kernels.cpu.activation import BIAS, CLAMP, RESIDUAL, SILU
from rudatune.kernels.cpu.codegen.compiler import compiled_function, compiled_part
from rudatune.kernels.cpu.codegen.intrinsics import call, compare_and_swap, table_at
from rudatune.kernels.cpu.codegen.simd import WORD
from rudatune.kernels.cpu.host import CACHE_LINE
from rudatune.kernels.cpu.parallel.partition import MAX_THREADS

# The words of a launch's description, which all of its calls share.
LOOP, PARAMETERS, THREADS, SCRATCH_STEP, POOL, PARALLEL, THREAD_NUMBER, OPENMP_ENTRY = range(8)
ACTIVATION, DESCRIPTION_WORDS = 8, 10  # the activation takes two

# The words of one call's job, which lies just before its scratch memory. The counter of work
# items, at word 0, has a cache line to itself.
JOB_BYTES = 2 * CACHE_LINE
_LAUNCH, _A, _B, _OUT, _EPILOGUE = range(8, 13)  # the last is a block of four

# The pool is a cache line that starts with the number of workers, and then one for each of them.
# Both have the addresses of the two lock functions. `_WAKE` and `_DONE` are locks, used as signals.
_JOB, _ACQUIRE, _RELEASE, _WAKE, _DONE, _NUMBER = range(6)
_SPINS = 4000  # tries at a lock before sleeping on it: about as long as waking a thread takes
_C_INT = 0xFFFFFFFF


def run_job(launch: int, scratch: int, a: int, b: int, bias: int, residual: int, out: int) -> None:
    """Returns when all work items are done, and no other thread is in the loop."""
    job, description = scratch - JOB_BYTES, table_at(launch)
    words = table_at(job)
    words[0], words[_LAUNCH] = 0, launch
    words[_A], words[_B], words[_OUT] = a, b, out
    epilogue = table_at(job + _EPILOGUE * WORD)
    epilogue[BIAS], epilogue[RESIDUAL] = bias, residual
    epilogue[CLAMP], epilogue[SILU] = description[ACTIVATION], description[ACTIVATION + 1]
    if description[PARALLEL]:
        # Always the whole team: GNU OpenMP ends the threads that a smaller one leaves out.
        call(description[PARALLEL], (description[OPENMP_ENTRY], job, 0, 0))
        return
    pool, woken = description[POOL], 0
    pool_end = pool + (table_at(pool)[0] + 1) * CACHE_LINE if pool else 0
    # Workers that are busy for another caller are passed over. This thread alone would finish.
    for worker in range(pool + CACHE_LINE, pool_end, CACHE_LINE):
        if woken + 1 < description[THREADS] and compare_and_swap(worker, 0, job):
            woken += 1
            table_at(worker)[_NUMBER] = woken
            call(table_at(worker)[_RELEASE], (table_at(worker)[_WAKE],))
    _run_loop(job, 0)
    for worker in range(pool + CACHE_LINE, pool_end, CACHE_LINE):
        state = table_at(worker)
        if state[_JOB] == job:
            # Taking the signal back tells a worker that has not started yet to sleep on.
            if not call(state[_ACQUIRE], (state[_WAKE], 0)) & _C_INT:
                _wait(state[_ACQUIRE], state[_DONE])
            compare_and_swap(worker, job, 0)


def openmp_entry(job: int) -> None:
    description = table_at(table_at(job)[_LAUNCH])
    number = call(description[THREAD_NUMBER], (0,)) & _C_INT
    if number < description[THREADS]:
        _run_loop(job, number)


def _serve(worker: int) -> None:
    """All that a thread of the pool does. It never enters Python."""
    state = table_at(worker)
    while True:
        _wait(state[_ACQUIRE], state[_WAKE])
        _run_loop(state[_JOB], state[_NUMBER])
        call(state[_RELEASE], (state[_DONE],))


@compiled_part
def _run_loop(job: int, number: int) -> None:
    words = table_at(job)
    description = table_at(words[_LAUNCH])
    scratch = job + JOB_BYTES + number * description[SCRATCH_STEP]
    operands = (words[_A], words[_B], job + _EPILOGUE * WORD, words[_OUT])
    call(description[LOOP], (description[PARAMETERS], job, *operands, scratch))


@compiled_part
def _wait(acquire: int, lock: int) -> None:
    for _ in range(_SPINS):
        if call(acquire, (lock, 0)) & _C_INT:
            return
    call(acquire, (lock, 1))


def _python_api(name: str, result: Any, *arguments: Any) -> Any:
    """CPython's threads and locks are portable, and work without the GIL."""
    return ctypes.PYFUNCTYPE(result, *arguments)((name, ctypes.pythonapi))


_POINTER, _SIZE = ctypes.c_void_p, ctypes.c_size_t
_new_lock = _python_api("PyThread_allocate_lock", _POINTER)
_acquire = _python_api("PyThread_acquire_lock", ctypes.c_int, _POINTER, ctypes.c_int)
_release = _python_api("PyThread_release_lock", None, _POINTER)
_free_lock = _python_api("PyThread_free_lock", None, _POINTER)
_start_thread = _python_api("PyThread_start_new_thread", ctypes.c_long, _POINTER, _POINTER)

# Never freed, since the workers outlive the interpreter.
POOL_ADDRESS: int = _python_api("PyMem_RawCalloc", _POINTER, _SIZE, _SIZE)(MAX_THREADS, CACHE_LINE)
pool_size = ctypes.c_int64.from_address(POOL_ADDRESS)


def grow_pool(workers: int, folder: Path | None) -> None:
    """To this many workers, or as far as the system allows."""
    serve = worker_entry(folder)
    with NO_FORK:
        while pool_size.value < workers:
            worker = POOL_ADDRESS + (pool_size.value + 1) * CACHE_LINE
            functions = [ctypes.cast(each, _POINTER).value or 0 for each in (_acquire, _release)]
            locks = _new_lock(), _new_lock()
            for lock in locks:
                _acquire(lock, 1)
            (ctypes.c_int64 * 5).from_address(worker)[:] = [0, *functions, *locks]
            if _start_thread(serve, worker) == -1:
                for lock in locks:
                    _release(lock)
                    _free_lock(lock)
                return
            pool_size.value += 1


def worker_entry(folder: Path | None) -> int:
    return compiled_function(_serve, folder).address


if hasattr(os, "register_at_fork"):  # a child has none of its parent's workers
    os.register_at_fork(after_in_child=lambda: setattr(pool_size, "value", 0))
