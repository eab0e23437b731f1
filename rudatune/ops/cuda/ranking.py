"""Which GEMM configurations are worth compiling for a key, best first."""

from __future__ import annotations

import statistics
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from rudatune import Tunable
from rudatune.kernels.cuda.gemm import cost_model
from rudatune.kernels.cuda.gemm.cost_model import GemmShape
from rudatune.kernels.cuda.gemm.kernel import Gemm
from rudatune.kernels.cuda.plans import Gpu

_TOP_RANKED = 4  # chosen by the estimate alone
_SMALL_TILE = 64 * 64
_GOOD_FILL = 0.7
_MODEL_ERROR = 2  # estimates that differ by less than this factor may be in the wrong order


class _Estimate(NamedTuple):
    tunable: Tunable[Any]
    gemm: Gemm
    cycles: float
    underfilled: int  # the number of shapes on which it leaves much of the device idle


def shortlist(
    gpu: Gpu, shapes: Sequence[GemmShape], entries: Iterable[tuple[Tunable[Any], Gemm]], count: int
) -> list[Tunable[Any]]:
    """The `count` most promising entries for a key whose calls have shapes like these.

    The first is what an untuned call runs. The cost model is rough, so of the entries that it puts
    near the top, that is the cheapest one that fills the device. The model's best follow, then the
    best small tile if the problem is memory-bound, and then the best of each other method.
    """
    usable = list(entries)  # perhaps of one family alone, which is then ranked whatever it is
    usable = [entry for entry in usable if entry[1].multiplier != "fma"] or usable
    usable = [entry for entry in usable if not _outclassed(gpu, entry[1])] or usable
    ranked = sorted((_estimate(gpu, shapes, *entry) for entry in usable), key=lambda e: e.cycles)
    if not ranked:
        return []
    near_best = [each for each in ranked if each.cycles <= _MODEL_ERROR * ranked[0].cycles]
    chosen = [min(near_best, key=lambda each: each.underfilled), *ranked[:_TOP_RANKED]]
    if cost_model.is_memory_bound(ranked[0].gemm, shapes[0]):
        chosen += [each for each in ranked if each.gemm.tile.m * each.gemm.tile.n <= _SMALL_TILE][
            :1
        ]
    best_of_method: dict[tuple[str, str], _Estimate] = {}
    for each in ranked:
        best_of_method.setdefault((each.gemm.loader, each.gemm.multiplier), each)
    in_order = (*chosen, *best_of_method.values(), *ranked)
    return list({each.tunable.name: each.tunable for each in in_order}.values())[:count]


def _estimate(
    gpu: Gpu, shapes: Sequence[GemmShape], tunable: Tunable[Any], gemm: Gemm
) -> _Estimate:
    plans = [(gpu, gemm, shape, cost_model.choose_splits(gpu, gemm, shape)) for shape in shapes]
    cycles = statistics.geometric_mean(cost_model.estimate_cycles(*plan) for plan in plans)
    underfilled = sum(cost_model.wave_fill(*plan) < _GOOD_FILL for plan in plans)
    return _Estimate(tunable, gemm, cycles, underfilled)


def _outclassed(gpu: Gpu, gemm: Gemm) -> bool:
    """From sm_90, `cp.async` and `mma.sync` do what these kernels do in fewer instructions."""
    return gpu.arch >= 90 and (gemm.loader == "sync" or gemm.multiplier == "cmma")
