"""Recorded keys that are tuned while a random half of their candidates run four times slower.

python -m tests.benchmarks.bad_moment_replay FOLDER_OF_KEYS [--keys 40]
"""

import argparse
import logging

import numpy as np

from tests.benchmarks.recorded_keys import Replay, geometric_mean, load_keys

CALLS, SLOWDOWN = 10_000, 4


def replay_key(recorded, row, is_slowed):
    """The first winner's time and the last's, over the best; and the calls', over the winner's."""
    replay = Replay(recorded)
    replay.device.slowdowns = np.where(is_slowed, SLOWDOWN, 1).tolist()
    first = replay.tune(row).winner
    replay.device.slowdowns = [1] * len(is_slowed)
    total = sum(replay.call(row) for _ in range(CALLS))
    last = replay.tuner.lookup(replay.device, replay.tunables, (int(row),)).winner
    first, last = (recorded.seconds[row, recorded.names.index(name)] for name in (first, last))
    return first / recorded.best[row], last / recorded.best[row], total / (CALLS * last)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    parser.add_argument("--keys", type=int, default=40)
    args = parser.parse_args()
    logging.getLogger("rudatune").setLevel(logging.ERROR)
    for recorded in load_keys(args.folder):
        random, count = np.random.default_rng(0), len(recorded.names)
        rows = random.permutation(len(recorded.keys))[: args.keys]
        slowed = [replay_key(recorded, row, random.permutation(count) < count / 2) for row in rows]
        quiet = np.array([replay_key(recorded, row, np.zeros(count, bool))[2] for row in rows])
        first, last, _ = geometric_mean(slowed, axis=0)
        worst = max(each[1] for each in slowed)
        print(
            f"{recorded.name}: the winners are {first - 1:.1%} behind the best, and after "
            f"{CALLS:,} calls {last - 1:.1%} (the worst key {worst - 1:.1%}); "
            f"undisturbed, the calls cost {quiet.mean() - 1:.1%} more than the winners alone "
            f"(at most {quiet.max() - 1:.1%})",
            flush=True,
        )


if __name__ == "__main__":
    main()
