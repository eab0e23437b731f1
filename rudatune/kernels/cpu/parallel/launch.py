"""Running a compiled loop over its items, as a kernel."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import attrs
import numpy as np

from rudatune.kernels.cpu.activation import NO_ACTIVATION, ActivationWords
from rudatune.kernels.cpu.codegen.compiler import (
    Routine,
    compiled_function,
    compiled_loop,
    routine_address,
)
from rudatune.kernels.cpu.codegen.intrinsics import packed_words
from rudatune.kernels.cpu.host import NO_EPILOGUE, Epilogue, Host, Kernel
from rudatune.kernels.cpu.parallel import threads as pool
from rudatune.kernels.cpu.parallel.scratch import scratch_buffer, step_between_threads
from rudatune.kernels.cpu.views import float_type
from rudatune.raw_memory import view_at

PARTIAL_SUMS_BYTES = 16 << 20


class Launch:
    """Calls `loop(*fixed, items, counter, a, b, epilogue, out, scratch)` on each thread.

    `fixed` holds named tuples of whole numbers, and arrays. `counter` is the address of the
    number of the next item, and `epilogue` that of the block which `activation.py` describes.
    `keep_alive` holds the arrays whose addresses are in `fixed`. A SIMD routine may stand for the
    loop: in place of `fixed` and `items` it takes the address of their `packed_words`.
    """

    def __init__(
        self,
        loop: Callable[..., None] | Routine,
        fixed: tuple[Any, ...],
        items: Any,
        scratch_bytes: int,
        threads: int,
        host: Host,
        *,
        keep_alive: object = None,
        activation: ActivationWords = NO_ACTIVATION,
    ) -> None:
        fixed, threads = (*fixed, items), min(threads, len(items))
        parameters = packed_words(fixed)
        self.parameters = parameters.ctypes.data
        if callable(loop):
            self.loop = compiled_loop(loop, fixed, host.folder)
        else:
            self.loop = routine_address(loop, host.folder)
        self.scratch_bytes = threads * (step := step_between_threads(scratch_bytes))
        words = np.zeros(pool.DESCRIPTION_WORDS, np.int64)
        words[pool.ACTIVATION :] = activation
        words[[pool.LOOP, pool.PARAMETERS]] = self.loop, self.parameters
        words[[pool.THREADS, pool.SCRATCH_STEP]] = threads, step
        self._workers, self._folder = 0, host.folder
        if threads > 1 and host.openmp:
            words[[pool.PARALLEL, pool.THREAD_NUMBER]] = host.openmp
            words[pool.OPENMP_ENTRY] = compiled_function(pool.openmp_entry, host.folder).address
        elif threads > 1:
            words[pool.POOL], self._workers = pool.POOL_ADDRESS, threads - 1
            pool.worker_entry(host.folder)  # compiles now, not in the first call
        self._description, self._keep_alive = (
            words.ctypes.data,
            (words, parameters, fixed, keep_alive),
        )
        self._run = compiled_function(pool.run_job, host.folder).call

    def __call__(self, a: int, b: int, epilogue: Epilogue, out: int) -> None:
        if self._workers and self._workers > pool.pool_size.value:
            pool.grow_pool(self._workers, self._folder)
        scratch = scratch_buffer(self.scratch_bytes)
        self._run(self._description, scratch.address, a, b, epilogue[0], epilogue[1], out)


@attrs.define(slots=False, eq=False)
class PartialSums:
    """Split-K: `kernel` writes `parts` dense results end to end, and they are added in order.

    It applies no epilogue.
    """

    kernel: Kernel
    parts: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    itemsize: int

    @staticmethod
    def max_parts(result_bytes: int) -> int:
        return max(PARTIAL_SUMS_BYTES // result_bytes, 1)

    def __call__(self, a: int, b: int, epilogue: Epilogue, out: int) -> None:
        partials = np.empty((self.parts, *self.shape), float_type(self.itemsize))
        self.kernel(a, b, NO_EPILOGUE, partials.ctypes.data)
        with np.errstate(all="ignore"):
            np.add.reduce(partials, out=view_at(out, self.shape, self.strides, partials.dtype))
