"""Which GEMM configurations are worth compiling for a problem, from a rough model of their cost.

The model only orders configurations: its constants are round figures, and none is measured.
It weighs what a tile wastes at ragged edges, how evenly blocks fill the device, arithmetic
against traffic, and how much of memory's latency a pipeline hides.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple, TypeVar

from rudatune.kernels.cuda.gemm.config import parts_to_fill, resident_blocks, tile_count
from rudatune.kernels.cuda.gemm.main_loop import Gemm
from rudatune.kernels.cuda.parameters import ceil_div
from rudatune.kernels.cuda.plans import Gpu

T = TypeVar("T")

# Per multiprocessor and cycle.
_TENSOR_BYTES = 2048  # multiply-adds on tensor cores, times the size of an operand
_FMA_BYTES = 256
_GLOBAL_BYTES = 32
_SHARED_BYTES = 128
# In cycles.
_LATENCY = 500
_STEP_OVERHEAD = 30
_SECOND_LAUNCH = 4000

# What the model does not see: copies through registers, wmma's extra loads, TMA's host work.
_HANDICAPS = {"sync": 1.15, "tma": 1.05, "cmma": 1.2}
_LEADERS = 4  # places that go by the estimate alone; the rest go to methods that have none


class Extent(NamedTuple):
    """`jobs` products of `[m, k]` by `[k, n]`."""

    jobs: int
    m: int
    n: int
    k: int


def shortlist(gpu: Gpu, extent: Extent, entries: Iterable[tuple[T, Gemm]], places: int) -> list[T]:
    """The most promising entries, best first. Methods are mixed, since the model may be wrong."""
    ranked = sorted(entries, key=lambda entry: estimate_cycles(gpu, entry[1], extent))
    ranked = [entry for entry in ranked if entry[1].multiplier != "fma"] or ranked
    chosen: list[T] = []
    others: list[T] = []
    methods = set()
    for rank, (entry, gemm) in enumerate(ranked):
        method = gemm.loader, gemm.multiplier
        (chosen if rank < _LEADERS or method not in methods else others).append(entry)
        methods.add(method)
    return (chosen + others)[:places]


def estimate_cycles(gpu: Gpu, gemm: Gemm, extent: Extent) -> float:
    tile, element = gemm.tile, gemm.element
    tiles = extent.jobs * tile_count(tile, extent.m, extent.n)
    parts = parts_to_fill(gpu, gemm, tiles, extent.k) if gemm.index_map.splits_k else 1
    steps = ceil_div(extent.k, gemm.k * parts)
    blocks = ceil_div(tiles * parts, gpu.multiprocessors)  # on the busiest multiprocessor

    if gemm.multiplier == "fma":
        arithmetic = tile.m * tile.n * gemm.k * element.sums.size / _FMA_BYTES
    else:
        arithmetic = tile.m * tile.n * tile.k_bytes / _TENSOR_BYTES
    loads = (tile.m + tile.n) * tile.k_bytes / _GLOBAL_BYTES
    fragments = tile.warps * sum(tile.warp_shape) * tile.k_bytes / _SHARED_BYTES
    *overlapped, bottleneck = sorted([arithmetic, loads, fragments])
    step = bottleneck + sum(overlapped) / 4 + _STEP_OVERHEAD
    stores = tile.m * tile.n * (element.sums if parts > 1 else element).size / _GLOBAL_BYTES

    busy = blocks * (steps * step + stores)
    waves = ceil_div(blocks, resident_blocks(gpu, gemm))
    waiting = waves * _LATENCY * (1 + steps / (tile.stages - 1))
    cycles = max(busy, waiting) + min(busy, waiting) / 4 + _SECOND_LAUNCH * (parts > 1)
    return cycles * _HANDICAPS.get(gemm.loader, 1) * _HANDICAPS.get(gemm.multiplier, 1)
