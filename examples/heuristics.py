"""Choose a GEMM from a pool by a heuristic, and see what that loses against tuning.

    python examples/heuristics.py [--strategy size] [--dtype float16] [--sizes 512x512x512 ...]
    rudatune emulate examples/heuristics.py    # with no GPU; its times say nothing of a real one

The first run compiles the whole pool, which takes about half a minute.
"""

import argparse
import math

import numpy as np
from numba import cuda

from rudatune import LocalTuner, TunableSet, configure, get_device
from rudatune.ops.cuda.heuristics import HEURISTICS
from rudatune.ops.cuda.matrix_product import gemm_pool
from rudatune.ops.keys import matmul_key
from rudatune.ops.matrix_product import matmul_call

TUNER = LocalTuner("examples.heuristics", version="v1")

# The largest error that passes, as a share of the largest value.
BOUNDS = {"float16": 2e-3, "tf32": 2e-3, "float32": 5e-5, "float64": 1e-12}


def pool_tunables(device, precision):
    tunables = TunableSet(matmul_key, name=precision, read_only=(0, 1), tolerance=BOUNDS[precision])
    for tunable in gemm_pool(device):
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
    inputs = matmul_call(cuda.to_device(a), cuda.to_device(b), tf32=precision == "tf32").inputs
    out = inputs[2]

    tunables = TUNER.init_for_device(device, pool_tunables, precision)
    decision = TUNER.tune(device, tunables, inputs)  # with no heuristic, it races them all
    seconds = {trial.name: trial.seconds for trial in decision.trials}
    print(f"\n{m}x{n}x{k}\n  {'tuned':9}{decision.winner}")

    for strategy in strategies:
        heuristic = HEURISTICS[strategy]
        out.copy_to_device(np.full(out.shape, np.nan, dtype))
        with configure(mode="off"):  # nothing is timed: the heuristic's first guess answers
            TUNER.execute(device, tunables.with_heuristic(heuristic), inputs)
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
