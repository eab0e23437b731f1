"""How often a search of a whole recorded space ends within 5% of its true best.

python -m tests.benchmarks.search_replay FOLDER_OF_SPACES

The peer is a random sample of as many configurations, whose chance is worked out exactly.
"""

import argparse
import functools
import logging
import math
import time

import numpy as np

from rudatune import LocalTuner, Space, TunableSet
from rudatune.testing import FakeDevice
from tests.benchmarks.recorded_spaces import Replay, load_spaces

CLOSE = 0.05


def tune_once(recorded, runs_of, max_trials, seed, noisy):
    """The winner's loss, and the host's processor time, with the making of the space."""
    device = FakeDevice()
    replay = Replay(device, np.random.default_rng(seed), noisy)

    def make(**config):
        return functools.partial(replay.run, runs_of[tuple(config.values())])

    started = time.process_time()
    tunables = TunableSet(lambda: 0).with_space("kernel", Space.of(recorded.configs), make)
    tuner = LocalTuner("replay", store="memory")
    decision = tuner.tune(device, tunables, (), max_trials=max_trials, seed=seed)
    seconds = time.process_time() - started
    assert len(decision.trials) <= max_trials
    winner = decision.winner.removeprefix("kernel[").removesuffix("]")
    return recorded.truth[index_of_labels(recorded)[winner]] / recorded.truth.min() - 1, seconds


@functools.cache
def index_of_labels(recorded):
    return {
        ",".join(f"{name}={value}" for name, value in config.items()): index
        for index, config in enumerate(recorded.configs)
    }


def chance_at_random(recorded, trials):
    size, close = len(recorded.truth), (recorded.truth <= (1 + CLOSE) * recorded.truth.min()).sum()
    return 1 - math.comb(size - close, min(trials, size)) / math.comb(size, min(trials, size))


def report(name, losses, seconds, chance):
    print(
        f"  {name:24}{np.mean(losses <= CLOSE):10.0%}{chance:11.0%}{losses.mean():11.1%}"
        f"{seconds.mean():11.2f} s{seconds.max():7.2f} s",
        flush=True,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    parser.add_argument("--seeds", type=int, default=30, help="runs per space")
    parser.add_argument("--max-trials", type=int, nargs="+", default=[100, 200])
    parser.add_argument("--noisy", action="store_true", help="add scatter, spikes and drift")
    args = parser.parse_args()
    logging.getLogger("rudatune").setLevel(logging.ERROR)  # the recorded failures are expected
    spaces = load_spaces(args.folder)
    for max_trials in args.max_trials:
        print(f"max_trials={max_trials:<15} within 5%  at random  mean loss    host time     most")
        results, chances = [], []
        for recorded in spaces:
            values = (tuple(config.values()) for config in recorded.configs)
            runs_of = dict(zip(values, recorded.runs, strict=True))
            results.append(
                [tune_once(recorded, runs_of, max_trials, s, args.noisy) for s in range(args.seeds)]
            )
            chances.append(chance_at_random(recorded, max_trials))
            report(recorded.name, *np.transpose(results[-1]), chances[-1])
        report("all", *np.concatenate(results).T, np.mean(chances))


if __name__ == "__main__":
    main()
