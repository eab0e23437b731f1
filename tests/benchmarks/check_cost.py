"""What checks cost: one alone, one beside a large watched object, and all those of a program.

python -m tests.benchmarks.check_cost [one] [watched] [program] [sampling]
"""

import argparse
import contextlib
import functools
import logging
import multiprocessing
import statistics
import tempfile
import time
import tracemalloc
from unittest import mock

import numpy as np

import rudatune
from rudatune import LocalTuner, Tunable, TunableSet
from rudatune.testing import FakeDevice
from rudatune.tuner.call_trials import CallTrials

RANDOM = np.random.default_rng(0)
CALLS = 40_000


@contextlib.contextmanager
def timing(method):
    """Gives the list of times that this method of `CallTrials` takes."""
    times, original = [], getattr(CallTrials, method)

    def timed(*arguments, **options):
        started = time.perf_counter()
        try:
            return original(*arguments, **options)
        finally:
            times.append(time.perf_counter() - started)

    with mock.patch.object(CallTrials, method, timed):
        yield times


def spin(seconds):
    end = time.perf_counter() + seconds
    while time.perf_counter() < end:
        pass


def checks_of(tunables, inputs, count):
    """Each is the check of a new signature, the first after a tuning on made-up inputs."""
    with timing("check") as times:
        for _ in range(count):
            tuner = LocalTuner("checks", store="memory", preset="fast")
            assert tuner.tune("cpu", tunables, inputs).winner == "candidate"
            tuner.execute("cpu", tunables, inputs)
    assert len(times) == count
    return times


def with_a_slow_reference(reference, candidate, seconds):
    tunables = TunableSet(lambda *_: 0, lambda key, *inputs: inputs)
    slow = Tunable("reference", lambda *inputs: spin(seconds) or reference(*inputs))
    return tunables.with_(slow).with_(Tunable("candidate", candidate))


def one():
    inputs = tuple(RANDOM.standard_normal((3, 1000), np.float32).copy())
    inputs = tuple(each.copy() for each in inputs)
    tunables = with_a_slow_reference(
        lambda a, b, c: (a + b) * c, lambda a, b, c: a * c + b * c, 5e-5
    )
    seconds = statistics.median(checks_of(tunables, inputs, 300)) - 5e-5
    print(f"one check on three arrays of 1,000 floats takes {seconds * 1e3:.2f} ms beyond its runs")


class Model:
    def __init__(self, size):
        self.weights = RANDOM.standard_normal(100 * size)
        self.rows = [{"id": number, "tags": [number, 0.5]} for number in range(size)]


def watched():
    def scale(model, x):
        return x * model.weights[0]

    tunables, found = with_a_slow_reference(scale, scale, 1e-3), []
    for size in (2000, 20_000):
        inputs = Model(size), RANDOM.standard_normal(1000)
        seconds = min(checks_of(tunables, inputs, 5))
        tracemalloc.start()
        checks_of(tunables, inputs, 1)
        found.append((seconds, tracemalloc.get_traced_memory()[1]))
        tracemalloc.stop()
    (seconds, memory), (more_seconds, more_memory) = found
    print(
        f"at ten times the size of a watched object, a check takes {more_seconds / seconds:.1f} "
        f"times the time ({seconds * 1e3:.0f} ms at first) and {more_memory / memory:.1f} times "
        "the memory"
    )


def run_program(shapes, folder):
    @rudatune.tuned(name="program", cache_dir=folder)
    def row_sums(x):
        spin(150e-6)
        return x.sum(axis=1)

    @row_sums.candidate
    def by_product(x):
        spin(95e-6)
        return x @ np.ones(x.shape[1])

    order = np.random.default_rng(1).integers(len(shapes), size=CALLS).tolist()
    arrays = [np.random.default_rng(2).standard_normal(shape) for shape in shapes]
    with timing("check") as checks, timing("race_again") as races, timing("tune") as tunings:
        started = time.perf_counter()
        for number in order:
            row_sums(arrays[number])
        return time.perf_counter() - started, checks, races, tunings


def run_without_sampling(shapes, folder):
    with mock.patch("rudatune.tuner.schedule.FIRST_GAP", CALLS * 2):
        return run_program(shapes, folder)


def in_a_new_process(function, *arguments):
    """Sampling may take a share of the whole process's time, so no program inherits another's."""
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(function, arguments)


def program():
    every_shape = [(rows, columns) for rows in range(17, 129) for columns in range(17, 65)]
    for count in (1, 20, 3500):
        shapes = [every_shape[at] for at in RANDOM.permutation(len(every_shape))[:count]]
        with tempfile.TemporaryDirectory() as folder:
            total, checks, races, tunings = in_a_new_process(run_program, shapes, folder)
            repeated = in_a_new_process(run_without_sampling, shapes, folder)[1]
        print(
            f"{count:5} shapes: of {total:.2f} s, {len(checks)} checks take "
            f"{sum(checks) / total:.1%}, second races {sum(races) / total:.1%}, "
            f"and {len(tunings)} tunings {sum(tunings) / total:.1%}; "
            f"a second program checks {len(repeated)} first calls"
        )


def spending(device, seconds, fn, x):
    device.spend(seconds)
    return fn(x)


def sampling():
    """On a scripted clock: NaN begins to appear, which only the reference leaves out."""
    for before, share in [(1, 1), (1000, 1), (100_000, 1), (1, 0.1)]:
        counts = []
        for seed in range(9 if share < 1 else 1):
            device, tuner, random = (
                FakeDevice(),
                LocalTuner("nan", store="memory"),
                np.random.default_rng(seed),
            )
            tunables = TunableSet(len)
            for name, seconds, fn in [("nanmean", 3e-3, np.nanmean), ("mean", 1e-3, np.mean)]:
                tunables = tunables.with_(
                    Tunable(name, functools.partial(spending, device, seconds, fn))
                )
            clean, dirty, count = np.arange(8.0), np.array([np.nan, *range(7)]), 0
            for _ in range(before):
                tuner.execute(device, tunables, (clean,))
            while count < 200_000:
                count += 1
                is_dirty = random.random() < share
                result = tuner.execute(device, tunables, (dirty if is_dirty else clean,))
                if is_dirty and result == result:
                    break
            counts.append(count)
        print(f"after {before:,} clean calls, NaN in {share:.0%}: found in {sorted(counts)} calls")


def main():
    measures = {each.__name__: each for each in (one, watched, program, sampling)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measures", nargs="*", help=f"any of {', '.join(measures)}")
    logging.getLogger("rudatune").setLevel(logging.ERROR)
    for name in parser.parse_args().measures or measures:
        measures[name]()


if __name__ == "__main__":
    main()
