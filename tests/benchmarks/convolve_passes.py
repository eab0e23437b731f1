"""A tuned `scipy.signal.convolve` in the mode `adaptive`, against SciPy's own choice of method.

python -m tests.benchmarks.convolve_passes [--seeds 8] [--first-seed 0] [--passes 100]

A pass is 600 calls whose two lengths are drawn log-uniformly. Each seed starts in a new process
with an empty cache folder. In the first pass, the last and every fifth, SciPy makes the same calls,
taking turns with us in blocks, so that a slow period of the machine slows both.
"""

import argparse
import concurrent.futures
import functools
import multiprocessing
import tempfile
import time

import numpy as np
import scipy.signal

from rudatune import LocalTuner, Tunable, TunableSet, anchor, configure

CALLS = 600
BLOCK = 60  # calls; far more than SciPy keeps FFT plans for, so neither side plans for the other


def convolutions():
    return (
        TunableSet(lambda a, b: (a.dtype, anchor(len(a)), anchor(len(b))), read_only=(0, 1))
        .with_(Tunable("scipy", scipy.signal.convolve))
        .with_(Tunable("direct", np.convolve))
        .with_(Tunable("fft", scipy.signal.fftconvolve))
        .with_(Tunable("overlap_add", scipy.signal.oaconvolve))
    )


def one_pass(convolve, calls):
    started = time.perf_counter()
    for a, b in calls:
        convolve(a, b)
    return time.perf_counter() - started


def in_turns(sides, calls):
    """One pass of each side. Each is half a pass ahead of the other, so they share no warm data."""
    blocks = [calls[start : start + BLOCK] for start in range(0, len(calls), BLOCK)]
    ahead = blocks[len(blocks) // 2 :] + blocks[: len(blocks) // 2]
    return np.sum([[*map(one_pass, sides, pair)] for pair in zip(blocks, ahead, strict=True)], 0)


def measure(args, seed):
    """Our time and SciPy's, for the first pass, all of them, and the last; and the tunings."""
    generator = np.random.default_rng(seed)
    signals = [generator.standard_normal(args.longest, dtype) for dtype in ("float32", "float64")]
    lengths = np.exp(
        generator.uniform(np.log([16, 2]), np.log([args.longest, args.widest]), (CALLS, 2))
    )
    calls = [
        (signals[n % 2][: int(first)], signals[n % 2][-int(second) :])
        for n, (first, second) in enumerate(lengths)
    ]
    # `configure` overrides RUDATUNE_CACHE_DIR, through which the seeds would share their results.
    with tempfile.TemporaryDirectory() as folder, configure(cache_dir=folder):
        tuner = LocalTuner("convolve", mode="adaptive")
        tunables = convolutions()

        def tuned(a, b):
            return tuner.execute("cpu", tunables, (a, b))

        one_pass(scipy.signal.convolve, calls)  # its imports and FFT plans
        ours, theirs = [], []
        for number in range(args.passes):
            if number % 5 == 0 or number == args.passes - 1:
                own, peer = in_turns([tuned, scipy.signal.convolve], calls)
                theirs.append(peer)
            else:
                own = one_pass(tuned, calls)
            ours.append(own)
    ratios = [ours[0] / theirs[0], np.mean(ours) / np.mean(theirs), ours[-1] / theirs[-1]]
    return ratios, theirs[0], tuner.stats


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=8)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--jobs", type=int, default=1, help="seeds to run at once")
    parser.add_argument("--passes", type=int, default=100)
    parser.add_argument("--longest", type=int, default=300_000, help="of the signals")
    parser.add_argument("--widest", type=int, default=20_000, help="of the filters")
    args = parser.parse_args()
    spawn, ratios = multiprocessing.get_context("spawn"), []
    seeds = range(args.first_seed, args.first_seed + args.seeds)
    print(f"Our time over SciPy's: the first pass, {args.passes} passes, the last")
    with concurrent.futures.ProcessPoolExecutor(args.jobs, spawn, max_tasks_per_child=1) as pool:
        for found, seconds, stats in pool.map(functools.partial(measure, args), seeds):
            ratios.append(found)
            print(
                *(f"{ratio:6.2f}" for ratio in found),
                f"  SciPy's pass {seconds:.2f} s; {stats.tunings} tunings in {stats.seconds:.2f} s",
                flush=True,
            )
    print(*(f"{ratio:6.2f}" for ratio in np.exp(np.log(ratios).mean(axis=0))), "  geometric mean")


if __name__ == "__main__":
    main()
