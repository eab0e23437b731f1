"""Running a compiled loop over its items, as a kernel."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import attrs
import numpy as np

from rudatune.kernels.cpu.codegen.compiler import compiled_loop
from rudatune.kernels.cpu.host import Host, Kernel
from rudatune.kernels.cpu.parallel.threads import run_in_parallel, scratch_address
from rudatune.kernels.cpu.views import float_type
from rudatune.raw_memory import view_at

PARTIAL_SUMS_BYTES = 16 << 20


class Launch:
    """Calls `loop(*fixed, items, counter, a, b, bias, out, scratch)` on each thread.

    `keep_alive` holds the arrays whose addresses are in `fixed`.
    """

    def __init__(
        self,
        loop: Callable[..., None],
        fixed: tuple[Any, ...],
        items: Any,
        scratch_bytes: int,
        threads: int,
        host: Host,
        *,
        keep_alive: object = None,
    ) -> None:
        self._fixed, self._keep_alive = (*fixed, items), keep_alive
        self._scratch_bytes, self._threads = scratch_bytes, min(threads, len(items))
        example = (*self._fixed, np.zeros(1, np.int64), 0, 0, 0, 0, 0)
        self._loop = compiled_loop(loop, example, host.folder)

    def __call__(self, a: int, b: int, bias: int, out: int) -> None:
        counter, size, threads = np.zeros(1, np.int64), self._scratch_bytes, self._threads
        if threads == 1:
            self._loop(*self._fixed, counter, a, b, bias, out, scratch_address(size, 1))
            return

        def work() -> None:
            self._loop(*self._fixed, counter, a, b, bias, out, scratch_address(size, threads))

        run_in_parallel(work, threads)


@attrs.frozen
class PartialSums:
    """Split-K: `kernel` writes `parts` dense results end to end, and they are added in order."""

    kernel: Kernel
    parts: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    itemsize: int

    @staticmethod
    def max_parts(result_bytes: int) -> int:
        return max(PARTIAL_SUMS_BYTES // result_bytes, 1)

    def __call__(self, a: int, b: int, bias: int, out: int) -> None:
        partials = np.empty((self.parts, *self.shape), float_type(self.itemsize))
        self.kernel(a, b, bias, partials.ctypes.data)
        with np.errstate(all="ignore"):
            np.add.reduce(partials, out=view_at(out, self.shape, self.strides, partials.dtype))
