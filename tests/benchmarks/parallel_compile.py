"""How much sooner sixteen Numba variants are ready with two workers than with one.

python -m tests.benchmarks.parallel_compile

Each tuning runs in a new process with an empty cache, and the workers' start-up is included.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time

import numba
import numpy as np

from rudatune import LocalTuner, Space, TunableSet

VARIANTS = 16


# Inlined loops make each variant slow to compile. NumPy's functions would put most of that time
# into a process's first compile.
@numba.njit(inline="always")
def smooth(y):
    for i in range(1, len(y) - 1):
        y[i] = (y[i - 1] + y[i] + y[i + 1]) / 3 if y[i] > 0 else -y[i]
    return y


def make(variant):
    def kernel(x):
        x[0] += variant - variant
        return smooth(smooth(smooth(smooth(smooth(smooth(smooth(smooth(smooth(smooth(x))))))))))

    kernel.__qualname__ = f"kernel_{variant}"  # Numba's cache may mix up closures of one name
    return numba.njit(cache=True)(kernel)


def prepare(key, variant):
    make(variant).compile((numba.float64[::1],))


def tune(workers):
    space = Space({"variant": range(VARIANTS)})
    tunables = TunableSet(len).with_space("kernel", space, make, prepare=prepare)
    start = time.perf_counter()
    tuner = LocalTuner("compile", store="memory", workers=workers)
    decision = tuner.tune("cpu", tunables, (np.arange(100.0),))
    assert [trial.status for trial in decision.trials] == ["ok"] * VARIANTS
    return time.perf_counter() - start


def in_a_new_process(workers):
    with tempfile.TemporaryDirectory() as cache:
        command = [sys.executable, "-m", __spec__.name, "--once", str(workers)]
        return float(subprocess.check_output(command, env=os.environ | {"NUMBA_CACHE_DIR": cache}))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--once", type=int, help="only print the seconds with this many workers")
    args = parser.parse_args()
    if args.once:
        print(tune(args.once))
        return
    one, several = in_a_new_process(1), in_a_new_process(args.workers)
    print(
        f"{VARIANTS} variants: {one:.1f} s with one worker ({one / VARIANTS:.2f} s each), "
        f"{several:.1f} s with {args.workers}: {one / several:.2f} times sooner"
    )


if __name__ == "__main__":
    main()
