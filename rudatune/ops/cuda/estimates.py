"""Which GEMM configurations are worth compiling for a problem, from a rough model of their cost.

The model only orders configurations: its constants are round figures, and none is measured.
It weighs what a tile wastes at ragged edges, how evenly blocks fill the device, arithmetic
against traffic, and how much of memory's latency a pipeline hides.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple, TypeVar

from rudatune.kernels.cuda.gemm.config import resident_blocks, splits_to_fill, tile_count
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
_PENALTIES = {"sync": 1.15, "tma": 1.05, "cmma": 1.2}
_TOP_RANKED = 4  # chosen by the estimate alone; then comes the best of each other method


class GemmShape(NamedTuple):
    """`problems` products of `[m, k]` by `[k, n]`."""

    problems: int
    m: int
    n: int
    k: int


def shortlist(gpu: Gpu, shape: GemmShape, entries: Iterable[tuple[T, Gemm]], count: int) -> list[T]:
    """The most promising entries, best first. Methods are mixed, since the model may be wrong."""
    ranked = sorted(entries, key=lambda entry: estimate_cycles(gpu, entry[1], shape))
    ranked = [entry for entry in ranked if entry[1].multiplier != "fma"] or ranked
    chosen: list[T] = []
    others: list[T] = []
    methods = set()
    for rank, (entry, gemm) in enumerate(ranked):
        method = gemm.loader, gemm.multiplier
        (chosen if rank < _TOP_RANKED or method not in methods else others).append(entry)
        methods.add(method)
    return (chosen + others)[:count]


def estimate_cycles(gpu: Gpu, gemm: Gemm, shape: GemmShape) -> float:
    tile, element = gemm.tile, gemm.element
    tiles = shape.problems * tile_count(tile, shape.m, shape.n)
    splits = splits_to_fill(gpu, gemm, tiles, shape.k) if gemm.index_map.splits_k else 1
    steps = ceil_div(shape.k, gemm.k * splits)
    blocks = ceil_div(tiles * splits, gpu.multiprocessors)  # on the busiest multiprocessor

    if gemm.multiplier == "fma":
        arithmetic = tile.m * tile.n * gemm.k * element.accum.size / _FMA_BYTES
    else:
        arithmetic = tile.m * tile.n * tile.k_bytes / _TENSOR_BYTES
    loads = (tile.m + tile.n) * tile.k_bytes / _GLOBAL_BYTES
    fragments = tile.warps * sum(tile.warp_shape) * tile.k_bytes / _SHARED_BYTES
    *overlapped, bottleneck = sorted([arithmetic, loads, fragments])
    step = bottleneck + sum(overlapped) / 4 + _STEP_OVERHEAD
    stores = tile.m * tile.n * (element.accum if splits > 1 else element).size / _GLOBAL_BYTES

    busy = blocks * (steps * step + stores)
    waves = ceil_div(blocks, resident_blocks(gpu, gemm))
    waiting = waves * _LATENCY * (1 + steps / (tile.stages - 1))
    cycles = max(busy, waiting) + min(busy, waiting) / 4 + _SECOND_LAUNCH * (splits > 1)
    return cycles * _PENALTIES.get(gemm.loader, 1) * _PENALTIES.get(gemm.multiplier, 1)
