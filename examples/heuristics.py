"""Choose a GEMM from a pool by a heuristic, and see what that loses against tuning.

    python examples/heuristics.py [--strategy size] [--dtype float16] [--sizes 512x512x512 ...]
    rudatune emulate examples/heuristics.py    # with no GPU; its times say nothing of a real one

The first run compiles the whole pool, which takes about half a minute.
"""

import argparse
import math
from functools import partial
from typing import NamedTuple

import numpy as np
from numba import cuda

from rudatune import LocalTuner, Tunable, TunableSet, anchor, configure, get_device
from rudatune.ops import gemm_heuristics, gemm_pool, matmul

TUNER = LocalTuner("examples.heuristics", version="v2")
HEURISTICS = gemm_heuristics()

# The largest error that passes, as a share of the largest value.
BOUNDS = {"float16": 2e-3, "tf32": 2e-3, "float32": 5e-5, "float64": 1e-12}


class GemmKey(NamedTuple):
    """The fields that the heuristics read."""

    batch: int
    m: int
    n: int
    k: int
    dtype: str
    tf32: bool


def gemm_key(tf32, a, b):
    (m, k), n = a.shape, b.shape[1]
    return GemmKey(1, anchor(m), anchor(n), anchor(k), str(a.dtype), tf32)


def pool_tunables(device, precision):
    tf32 = precision == "tf32"
    tunables = TunableSet(
        partial(gemm_key, tf32), name=precision, read_only=(0, 1), tolerance=BOUNDS[precision]
    )
    # The reference comes first: one thread for each result, slow but plainly right.
    tunables = tunables.with_(Tunable("fallback", partial(matmul, algorithm="fallback")))
    for tunable in gemm_pool(device, tf32=tf32):
        if precision in tunable.meta["precisions"]:
            tunables = tunables.with_(tunable)
    return tunables


def print_pool(pool, precision):
    print(f"{'candidate':62}{'category':10}{'results':>22}  runs in {precision}")
    for tunable in pool:
        meta = tunable.meta
        sizes = f"{meta['min_size']:,} to {meta['max_size']:,}"
        runs = "yes" if precision in meta["precisions"] else "no"
        print(f"{tunable.name:62}{meta['category']:10}{sizes:>22}  {runs}")


def compare(device, precision, strategies, m, n, k):
    rng, dtype = np.random.default_rng(0), "float32" if precision == "tf32" else precision
    a, b = (rng.standard_normal(shape).astype(dtype) for shape in [(m, k), (k, n)])
    want = a.astype(float) @ b.astype(float)
    inputs = cuda.to_device(a), cuda.to_device(b)

    tunables = TUNER.init_for_device(device, pool_tunables, precision)
    decision = TUNER.tune(device, tunables, inputs)  # with no heuristic, it races them all
    seconds = {trial.name: trial.seconds for trial in decision.trials}
    print(f"\n{m}x{n}x{k}\n  {'tuned':9}{decision.winner}")

    for strategy in strategies:
        heuristic = HEURISTICS[strategy]
        with configure(mode="off"):  # nothing is timed: the heuristic's first guess answers
            out = TUNER.execute(device, tunables.with_heuristic(heuristic), inputs)
        error = np.abs(out.copy_to_host() - want).max() / np.abs(want).max()
        assert error < BOUNDS[precision], f"{strategy} is off by {error}"
        choice = heuristic(decision.key, gemm_pool(device))[0].name
        loss = seconds[choice] / seconds[decision.winner] - 1
        print(f"  {strategy:9}{choice:62}correct ({error:.0e})  loses {loss:4.0%}")


def size(text):
    m, n, k = map(int, text.lower().split("x"))
    if min(m, n, k) < 1:
        raise ValueError(text)
    return m, n, k


def default_sizes(device):
    """Small, narrow and large: the last gives each multiprocessor a 128x128 tile."""
    side = 128 * math.isqrt(device.properties["multiprocessors"])
    return [(64, 64, 64), (16, 2 * side, side // 2), (side, side, side // 2)]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--strategy", choices=[*HEURISTICS, "all"], default="all")
    parser.add_argument("--dtype", choices=list(BOUNDS), default="float16")
    parser.add_argument("--sizes", nargs="+", type=size, metavar="MxNxK")
    arguments = parser.parse_args()

    device = get_device("cuda")
    print(device.name)
    print_pool(gemm_pool(device), arguments.dtype)
    strategies = list(HEURISTICS) if arguments.strategy == "all" else [arguments.strategy]
    for m, n, k in arguments.sizes or default_sizes(device):
        compare(device, arguments.dtype, strategies, m, n, k)


if __name__ == "__main__":
    main()
