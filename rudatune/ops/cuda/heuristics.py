"""Four ready heuristics over the GEMM pool. They read only the key and each candidate's `meta`.

Each is an argument for `with_heuristic`, and returns its three best candidates.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from rudatune import Tunable
from rudatune.kernels.cuda.parameters import ceil_div, round_up
from rudatune.ops.keys import MatmulKey

Meta = Mapping[str, Any]
Pool = Sequence[Tunable[Any]]

_SHORTLIST = 3
_LOADERS = ("async", "tma", "sync")  # in the order that breaks ties
_MULTIPLIERS = ("wgmma", "mma", "cmma", "fma")


def by_size(key: MatmulKey, tunables: Pool) -> list[Tunable[Any]]:
    """A tile whose range holds the number of results, and of those the one that reads least."""
    size = key.batch * key.m * key.n
    return _best(
        key,
        tunables,
        lambda meta: (not meta["min_size"] <= size <= meta["max_size"], _traffic(key, meta)),
    )


def compute_bound(key: MatmulKey, tunables: Pool) -> list[Tunable[Any]]:
    """Large tiles, which do the most arithmetic for each byte; those that waste least of it."""
    return _best(
        key,
        tunables,
        lambda meta: (meta["category"] != "compute", _covered(key, meta), _traffic(key, meta)),
    )


def memory_bound(key: MatmulKey, tunables: Pool) -> list[Tunable[Any]]:
    """Narrow tiles, which stream the larger operand; those with the most bytes in flight."""

    def rank(meta: Meta) -> tuple[float, ...]:
        in_flight = (meta["m"] + meta["n"]) * meta["k_bytes"] * (meta["stages"] - 1)
        return meta["category"] != "memory", _traffic(key, meta), -in_flight

    return _best(key, tunables, rank)


def latency(key: MatmulKey, tunables: Pool) -> list[Tunable[Any]]:
    """The smallest tiles with the longest steps: the most blocks, each of which ends soonest."""
    return _best(
        key,
        tunables,
        lambda meta: (meta["category"] != "latency", meta["m"] * meta["n"], -meta["k_bytes"]),
    )


HEURISTICS = {"size": by_size, "compute": compute_bound, "memory": memory_bound, "latency": latency}


def _best(
    key: MatmulKey, tunables: Pool, rank: Callable[[Meta], tuple[float, ...]]
) -> list[Tunable[Any]]:
    """The best by `rank` of those that run in this precision, tensor-core kernels first."""
    precision = "tf32" if key.tf32 else key.dtype

    def order(tunable: Tunable[Any]) -> tuple[float, ...]:
        meta = tunable.meta
        method = _MULTIPLIERS.index(meta["multiplier"]), _LOADERS.index(meta["loader"])
        return meta["multiplier"] == "fma", *rank(meta), *method

    runnable = [each for each in tunables if precision in each.meta.get("precisions", ())]
    return sorted(runnable, key=order)[:_SHORTLIST]


def _covered(key: MatmulKey, meta: Meta) -> int:
    """The results that whole tiles compute, needed or not."""
    return round_up(key.m, meta["m"]) * round_up(key.n, meta["n"])


def _traffic(key: MatmulKey, meta: Meta) -> int:
    """The elements that all blocks load for each k."""
    tiles = math.prod(map(ceil_div, (key.m, key.n), (meta["m"], meta["n"])))
    return int(tiles * (meta["m"] + meta["n"]))
