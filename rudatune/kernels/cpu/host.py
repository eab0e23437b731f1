"""What a kernel is told about the processor that it runs on."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from rudatune.fork_guard import NO_FORK
from rudatune.kernels.cpu.parallel.openmp import OpenMP

CACHE_LINE = 64
_ASSUMED_L2_BYTES = 512 << 10

Epilogue = tuple[int, int]  # the addresses of the bias and the residual, or 0 for none
NO_EPILOGUE: Epilogue = (0, 0)

Kernel = Callable[[int, int, Epilogue, int], None]  # takes the addresses of a, b and the result
Planner = Callable[[Any, "Host"], Kernel]  # takes a task, and may raise `Unsupported`


class Target(NamedTuple):
    """An instruction set, in LLVM's terms."""

    triple: str
    cpu: str
    features: str

    @property
    def vector_bytes(self) -> int:
        features = self.features.split(",")
        return 64 if "+avx512f" in features else 32 if "+avx" in features else 16

    @property
    def registers(self) -> int:
        is_arm = self.triple.startswith(("aarch64", "arm64"))
        return 32 if is_arm or self.vector_bytes == 64 else 16


class Host(NamedTuple):
    """All that a plan depends on, beside its task."""

    threads: int
    folder: Path | None  # for compiled code
    vector_bytes: int
    registers: int
    l2_bytes: int
    openmp: OpenMP | None = None  # whose threads to run on, in place of our own pool

    @property
    def blas_threads(self) -> int:
        """BLAS's own threads go on spinning after a call, and would take OpenMP's cores."""
        return 1 if self.openmp else self.threads


@functools.cache
def native_target() -> Target:
    """What Numba compiles for, so its `NUMBA_CPU_NAME` and `NUMBA_CPU_FEATURES` hold here too."""
    with NO_FORK:
        from numba.core.registry import cpu_target

        return Target(*cpu_target.target_context.codegen().magic_tuple())


def register_tiles(registers: int) -> list[tuple[int, int]]:
    """Rows and vectors that fill so many registers, the most generally useful first."""
    return [(6, 4), (8, 3), (8, 2), (8, 1)] if registers >= 32 else [(6, 2), (4, 3), (8, 1)]


@functools.cache
def l2_bytes() -> int:
    with contextlib.suppress(OSError, ValueError):
        text = Path("/sys/devices/system/cpu/cpu0/cache/index2/size").read_text()
        return min(max(int(text.strip().removesuffix("K")) << 10, 256 << 10), 2 << 20)
    return _ASSUMED_L2_BYTES


def ceil_div(length: int, step: int) -> int:
    return -(-length // step)


def round_up(length: int, step: int) -> int:
    return ceil_div(length, step) * step


def even_block(length: int, most: int, step: int) -> int:
    """A multiple of `step`, about `most` or less, that cuts `length` into nearly equal blocks."""
    blocks = ceil_div(max(length, 1), max(most, step))
    return round_up(ceil_div(max(length, 1), blocks), step)


def odd_lines(size: int) -> int:
    """A pitch of `size` bytes or more, at which successive rows fall in different cache sets."""
    return (ceil_div(size, CACHE_LINE) | 1) * CACHE_LINE
