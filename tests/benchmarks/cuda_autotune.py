"""What `rudatune.cuda.autotune` adds to a launch, and how much sooner two cores compile.

    python -m tests.benchmarks.cuda_autotune launch
    python -m tests.benchmarks.cuda_autotune compile

Both run on the emulator. `launch` replaces the driver's calls by functions that return at once, and
its peer is `kernel[grid, block](...)` with the grid worked out at the launch site. `compile` tunes
sixteen tiles of a register-blocked product in a new process, with the workers' start-up included.
"""

import argparse
import subprocess
import sys
import time
import timeit
import warnings
from unittest import mock

import numpy as np

from rudatune import configure, emulator
from rudatune.tuning.processes.workers import Workers

TILE = ROWS = 0  # the axes


def launch(calls):
    from numba import cuda
    from numba.cuda.cudadrv import devices

    from rudatune.cuda import autotune

    @cuda.jit
    def add(a, b, c):
        i = cuda.grid(1)
        if i < c.size:
            c[i] = a[i] + b[i]

    tuned = autotune(add, size=lambda c: c.size, store="memory", preset="fast")
    a, b, c = (cuda.to_device(np.random.default_rng(n).random(1000, np.float32)) for n in range(3))
    sides = {
        "Numba's launch": lambda: add[-(-c.size // 256), 256](a, b, c),
        "a tuned launch": lambda: tuned(a, b, c),
        "Numba's forall": lambda: add.forall(c.size, 256)(a, b, c),
        "a tuned forall": lambda: tuned.forall(c.size)(a, b, c),
    }
    for side in [*sides.values()] * 40:  # past the first checks
        side()
    context, best = cuda.current_context(), dict.fromkeys(sides, np.inf)
    with (
        mock.patch.object(cuda.dispatcher, "launch", lambda *arguments: None),
        mock.patch.object(devices, "get_context", lambda: context),
        mock.patch.object(cuda.dispatcher, "get_current_device", lambda: context.device),
    ):
        for _ in range(15):
            for name, side in sides.items():
                best[name] = min(best[name], timeit.timeit(side, number=calls) / calls)
    for name, seconds in best.items():
        peer = best[name.replace("a tuned", "Numba's")]
        print(f"{name:16}{seconds * 1e6:7.2f} us{seconds / peer:7.2f}")


def tune_sixteen(workers, count):
    from numba import cuda, float32

    from rudatune.cuda import autotune

    @cuda.jit
    def product(a, b, c):
        left = cuda.shared.array((ROWS, TILE, TILE), float32)
        right = cuda.shared.array((ROWS, TILE, TILE), float32)
        sums = cuda.local.array((ROWS, ROWS), float32)
        x, y = cuda.threadIdx.x, cuda.threadIdx.y
        top, first = cuda.blockIdx.y * TILE * ROWS, cuda.blockIdx.x * TILE * ROWS
        for i in range(ROWS):
            for j in range(ROWS):
                sums[i, j] = 0
        for start in range(0, a.shape[1], TILE):
            for i in range(ROWS):
                row, column = top + i * TILE + y, first + i * TILE + x
                is_in_a = row < a.shape[0] and start + x < a.shape[1]
                is_in_b = start + y < b.shape[0] and column < b.shape[1]
                left[i, y, x] = a[row, start + x] if is_in_a else 0
                right[i, y, x] = b[start + y, column] if is_in_b else 0
            cuda.syncthreads()
            for k in range(TILE):
                for i in range(ROWS):
                    for j in range(ROWS):
                        sums[i, j] += left[i, y, k] * right[j, k, x]
            cuda.syncthreads()
        for i in range(ROWS):
            for j in range(ROWS):
                row, column = top + i * TILE + y, first + j * TILE + x
                if row < c.shape[0] and column < c.shape[1]:
                    c[row, column] = sums[i, j]

    tuned = autotune(
        product,
        space={"TILE": [4, 8, 12, 16][:count], "ROWS": [2, 4, 6, 8][:count]},
        block=lambda TILE: (TILE, TILE),
        size=lambda c, ROWS: (c.shape[1] / ROWS, c.shape[0] / ROWS),
    )
    arguments = [cuda.to_device(np.random.default_rng(0).random((8, 8), np.float32)) for _ in "abc"]
    run, spent = Workers.run, []

    def timed_run(*given):
        started = time.perf_counter()
        run(*given)
        spent.append(time.perf_counter() - started)

    settings = configure(store="memory", workers=workers, preset="fast")
    with settings, mock.patch.object(Workers, "run", timed_run):
        trials = tuned.tune(*arguments).trials
    assert [trial.status for trial in trials] == ["ok"] * count**2
    return sum(spent)  # the emulator's runs of the trials are no part of compiling


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["launch", "compile"])
    parser.add_argument("--calls", type=int, default=2000, help="launches in one timing")
    parser.add_argument("--values", type=int, default=4, help="of each of the two axes")
    parser.add_argument("--once", type=int, help="only print the seconds with this many workers")
    args = parser.parse_args()
    emulator.install("sm_90", check_races=False)  # before anything imports CUDA
    warnings.filterwarnings("ignore", "Grid size")
    if args.what == "launch":
        launch(args.calls)
    elif args.once:
        print(tune_sixteen(args.once, args.values))
    else:
        command = [sys.executable, "-m", __spec__.name, "compile", f"--values={args.values}"]
        one, two = (float(subprocess.check_output([*command, f"--once={n}"])) for n in (1, 2))
        print(
            f"{args.values**2} configurations: {one:.1f} s with one worker, {two:.1f} s with two: "
            f"{one / two:.2f} times sooner"
        )


if __name__ == "__main__":
    main()
