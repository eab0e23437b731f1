"""What a tuning of 32 candidates costs, and how far its winner is from the true best.

python -m tests.benchmarks.race_replay FOLDER_OF_SPACES
"""

import argparse
import functools
import logging

import numpy as np

from rudatune import LocalTuner, Tunable, TunableSet
from rudatune.testing import FakeDevice
from tests.benchmarks.recorded_spaces import Replay, load_spaces

CANDIDATES = 32


def tune_once(space, rng, noisy, preset):
    """Runs per candidate, in device time, and the winner's loss."""
    chosen = rng.choice(np.flatnonzero(np.isfinite(space.truth)), CANDIDATES, replace=False)
    device = FakeDevice()
    replay = Replay(device, rng, noisy)
    tunables = TunableSet(lambda: 0)
    for index in chosen:
        run = functools.partial(replay.run, space.runs[index])
        tunables = tunables.with_(Tunable(str(index), run))
    decision = LocalTuner("replay", store="memory").tune(device, tunables, (), preset=preset)
    truth = space.truth[chosen]
    return device.now / truth.sum(), space.truth[int(decision.winner)] / truth.min() - 1


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    parser.add_argument("--subsets", type=int, default=100, help="per space")
    parser.add_argument("--preset", default="default")
    args = parser.parse_args()
    logging.getLogger("rudatune").setLevel(logging.ERROR)  # a replayed tuning may seem long
    spaces = load_spaces(args.folder)
    for noisy in (False, True):
        runs, losses = np.transpose(
            [
                tune_once(space, np.random.default_rng([number, seed]), noisy, args.preset)
                for number, space in enumerate(spaces)
                for seed in range(args.subsets)
            ]
        )
        print(
            f"{'with noise' if noisy else 'as recorded':12}"
            f"{np.exp(np.log(runs).mean()):5.2f} runs per candidate, "
            f"mean loss {losses.mean():.2%}, 95th percentile {np.quantile(losses, 0.95):.1%}"
        )


if __name__ == "__main__":
    main()
