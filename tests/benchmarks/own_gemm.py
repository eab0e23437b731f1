"""Our own GEMM kernels against NumPy's BLAS on square float32 matrices, on one thread.

python -m tests.benchmarks.own_gemm [--size 1024]
"""

import argparse
import functools
import statistics
import timeit

import numpy as np

import rudatune
from rudatune.ops.matrix_product import matmul_call


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=1024)
    size = parser.parse_args().size
    call = matmul_call(*np.random.default_rng(0).random((2, size, size), np.float32))
    sides = {
        tunable.name: functools.partial(tunable.fn, *call.inputs)
        for tunable in call.tunables._spec
        if tunable.name == "blas" or (tunable.name.startswith("gemm") and not tunable.meta["swap"])
    }
    rounds = [
        {name: timeit.timeit(side, number=1) for name, side in sides.items()} for _ in range(42)
    ][1:]  # the first compiles
    for name in sides:
        gflops = 2e-9 * size**3 / statistics.median(times[name] for times in rounds)
        ratio = statistics.median(times["blas"] / times[name] for times in rounds)
        print(f"{name:36} {gflops:6.1f} GFLOP/s, {ratio:.2f} times BLAS")


if __name__ == "__main__":
    with rudatune.configure(threads=1):
        main()
