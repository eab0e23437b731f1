"""A rough model of a GEMM's cost, which chooses its split-K and orders its configurations.

Its constants are round figures, and none is measured. It weighs what a tile wastes at ragged
edges, how evenly blocks fill the device, arithmetic against traffic, and how much of memory's
latency a pipeline hides.
"""

from __future__ import annotations

import functools
from typing import NamedTuple

from rudatune.kernels.cuda.gemm.kernel import Gemm
from rudatune.kernels.cuda.gemm.tiling import Tile
from rudatune.kernels.cuda.parameters import ceil_div, round_up
from rudatune.kernels.cuda.plans import Gpu
from rudatune.kernels.cuda.repack import reducible_splits

# Per multiprocessor and cycle.
_TENSOR_BYTES = 2048  # multiply-adds by `mma.sync`, times the size of an operand
_WGMMA_BYTES = 4096
_FMA_BYTES = 256
_L2_BYTES = 32
_DRAM_BYTES = 12
_SHARED_BYTES = 128
# In cycles.
_LATENCY = 500
_STEP_OVERHEAD = 30
_SECOND_LAUNCH = 3000

# What the model does not see: copies through registers, wmma's extra loads, TMA's host work.
_PENALTIES = {"sync": 1.15, "tma": 1.05, "cmma": 1.2}
_MIN_SPLIT_STEPS = 2
_MAX_SPLIT_WAVES = 8  # beyond this many, the last wave's idle share is small anyway


class GemmShape(NamedTuple):
    """`problems` products of `[m, k]` by `[k, n]`."""

    problems: int
    m: int
    n: int
    k: int


def tile_count(tile: Tile, m: int, n: int) -> int:
    return ceil_div(m, tile.m) * ceil_div(n, tile.n)


def wave_fill(gpu: Gpu, gemm: Gemm, shape: GemmShape, splits: int) -> float:
    """The busy share of the multiprocessors, in waves that give each of them one block."""
    blocks = shape.problems * tile_count(gemm.tile, shape.m, shape.n) * splits
    return blocks / round_up(blocks, gpu.multiprocessors)


def choose_splits(gpu: Gpu, gemm: Gemm, shape: GemmShape) -> int:
    """The cheapest of no split, and of the counts that come closest to whole waves."""
    tiles = shape.problems * tile_count(gemm.tile, shape.m, shape.n)
    most = ceil_div(shape.k, gemm.k) // _MIN_SPLIT_STEPS
    whole_waves = (waves * gpu.multiprocessors // tiles for waves in range(_MAX_SPLIT_WAVES + 1))
    counts = sorted({reducible_splits(max(1, min(count, most))) for count in whole_waves})
    return min(counts, key=lambda splits: estimate_cycles(gpu, gemm, shape, splits))


def estimate_cycles(gpu: Gpu, gemm: Gemm, shape: GemmShape, splits: int) -> float:
    tile, element = gemm.tile, gemm.element
    step, resident = _step_cycles_and_resident_blocks(gpu, gemm)
    steps = ceil_div(shape.k, gemm.k * splits)
    total = shape.problems * tile_count(tile, shape.m, shape.n) * splits
    blocks = ceil_div(total, gpu.multiprocessors)  # on the busiest multiprocessor
    stores = tile.m * tile.n * (element.accum if splits > 1 else element).size / _L2_BYTES

    busy = blocks * (steps * step + stores)
    waiting = ceil_div(blocks, resident) * _LATENCY * (1 + steps / (tile.stages - 1))
    cycles = max(busy, waiting) + min(busy, waiting) / min(4, 2 * resident)
    if splits > 1:
        partial_bytes = splits * shape.problems * shape.m * shape.n * element.accum.size
        cycles += _SECOND_LAUNCH + partial_bytes / (_L2_BYTES * gpu.multiprocessors)
    return cycles * _PENALTIES.get(gemm.loader, 1) * _PENALTIES.get(gemm.multiplier, 1)


def is_memory_bound(gemm: Gemm, shape: GemmShape) -> bool:
    """Whether moving each matrix once takes longer than this kernel's arithmetic."""
    _, m, n, k = shape
    traffic = (m * k + k * n + m * n) * gemm.element.size
    return traffic / _DRAM_BYTES > m * n * k * _cycles_per_product(gemm)


def _cycles_per_product(gemm: Gemm) -> float:
    if gemm.multiplier == "fma":
        return gemm.element.accum.size / _FMA_BYTES
    return gemm.element.size / (_WGMMA_BYTES if gemm.warp_specialized else _TENSOR_BYTES)


@functools.lru_cache(maxsize=256)
def _step_cycles_and_resident_blocks(gpu: Gpu, gemm: Gemm) -> tuple[float, int]:
    tile = gemm.tile
    arithmetic = tile.m * tile.n * gemm.k * _cycles_per_product(gemm)
    loads = (tile.m + tile.n) * tile.k_bytes / _L2_BYTES
    if gemm.warp_specialized:  # each `wgmma` reads 64 rows and every column; no thread copies
        reads = tile.m // 64 * (64 + tile.n) * tile.k_bytes / _SHARED_BYTES
        step = max(arithmetic, loads, reads)
    else:
        reads = tile.warps * sum(gemm.warp_shape) * tile.k_bytes / _SHARED_BYTES
        *overlapped, bottleneck = sorted([arithmetic, loads, reads])
        step = bottleneck + sum(overlapped) / 4 + _STEP_OVERHEAD
    return step, max(1, min(gemm.resident_blocks, gpu.shared_bytes // gemm.shared_bytes))
