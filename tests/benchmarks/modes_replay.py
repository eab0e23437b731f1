"""What `predict`, `shortlist` and `adaptive` lose and gain on recorded keys, on a scripted clock.

python -m tests.benchmarks.modes_replay FOLDER_OF_KEYS predict shortlist adaptive [--chart FILE]
"""

import argparse
import logging
import time

import numpy as np

from tests.benchmarks.recorded_keys import Replay, geometric_mean, load_keys

CALLS, KEYS = 30_000, 300
MARKS = [300, 3000, CALLS]


def predict(recorded, seeds):
    """Tune some keys, then call others. The host's time for each call is on the real clock."""
    known = 100 if len(recorded.keys) > 200 else 20
    slowdowns, defaults, first_calls, repeats = [], [], [], []
    for seed in range(seeds):
        rows = np.random.default_rng(seed).permutation(len(recorded.keys))
        replay = Replay(recorded, mode="predict")
        for row in rows[:known]:
            replay.tune(row)
        for row in rows[known : known + 150]:
            for host_seconds in (first_calls, repeats):
                started = time.perf_counter()
                seconds = replay.call(row)
                host_seconds.append(time.perf_counter() - started)
            slowdowns.append(seconds / recorded.best[row])
            defaults.append(recorded.default[row] / recorded.best[row])
        assert replay.tuner.stats.tunings == known
    return (
        f"after {known} keys, {geometric_mean(slowdowns):.3f} of the best "
        f"(the default {geometric_mean(defaults):.2f}); "
        f"a miss takes {np.median(first_calls) * 1e6:.0f} us, "
        f"and a repeat {np.median(repeats) * 1e6:.1f} us"
    )


def shortlist(recorded, seeds):
    count = len(recorded.names)
    size = 10 if count > 100 else 5 if count > 10 else 2
    slowdowns, shares = [], []
    for seed in range(seeds):
        rows = np.random.default_rng(seed).permutation(len(recorded.keys))[:200]
        replay = Replay(recorded, shortlist=size)
        decisions = [replay.tune(row) for row in rows]
        winners = [recorded.names.index(decision.winner) for decision in decisions]
        slowdowns += [*(recorded.seconds[rows, winners] / recorded.best[rows])[len(rows) // 2 :]]
        shares.append(sum(len(decision.trials) for decision in decisions) / (len(rows) * count))
    return (
        f"shortlist={size} over {len(rows)} keys loses {geometric_mean(slowdowns) - 1:.1%} "
        f"on the later half, with {np.mean(shares):.0%} of the trials"
    )


def zipf_calls(recorded, seed):
    generator = np.random.default_rng(seed)
    rows = generator.permutation(len(recorded.keys))[:KEYS]
    odds = 1 / np.arange(1, len(rows) + 1)
    return rows[generator.choice(len(rows), CALLS, p=odds / odds.sum())]


def running_ratio(recorded, seed, **settings):
    """The total time after each call, over the default's; and the number of tunings."""
    calls, replay = zipf_calls(recorded, seed), Replay(recorded, **settings)
    total = np.cumsum([replay.call(row) for row in calls])
    return total / recorded.default[calls].cumsum(), replay.tuner.stats.tunings


def adaptive(recorded, seeds):
    ratios, tunings = zip(
        *(running_ratio(recorded, seed, mode="adaptive") for seed in range(seeds)), strict=True
    )
    ratios = np.array(ratios)[:, np.array(MARKS) - 1]
    calls = [zipf_calls(recorded, seed) for seed in range(seeds)]
    best = geometric_mean([recorded.best[c].sum() / recorded.default[c].sum() for c in calls])
    figures = zip(MARKS, geometric_mean(ratios, axis=0), ratios.max(axis=0), strict=True)
    cells = [f"{mean:.3f} (worst {worst:.2f}) after {mark:,}" for mark, mean, worst in figures]
    return f"{', '.join(cells)}; the best is {best:.3f}; {np.mean(tunings):.0f} tunings"


def draw_chart(data, seeds, path):
    import matplotlib.pyplot as plt

    figure, panels = plt.subplots(
        1, len(data), figsize=(4.2 * len(data), 3.6), layout="constrained"
    )
    modes = {"tune": {}, "tune, shortlist=3": {"shortlist": 3}, "adaptive": {"mode": "adaptive"}}
    calls = np.arange(1, CALLS + 1)
    for panel, recorded in zip(np.atleast_1d(panels), data, strict=True):
        panel.axhline(1, color="black", linewidth=1, label="untuned")
        for label, settings in modes.items():
            ratios = [running_ratio(recorded, seed, **settings)[0] for seed in range(seeds)]
            panel.loglog(calls[9:], geometric_mean(ratios, axis=0)[9:], label=label)
        panel.set(title=recorded.name, xlabel="calls", ylabel="total time, over untuned")
        panel.yaxis.set_major_formatter("{x:g}")
        panel.yaxis.set_minor_formatter("")
    panel.legend()
    figure.savefig(path, dpi=100)


def main():
    measures = {"predict": predict, "shortlist": shortlist, "adaptive": adaptive}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    parser.add_argument("measures", nargs="*", help=f"any of {', '.join(measures)}")
    parser.add_argument("--seeds", type=int, default=8)
    parser.add_argument("--chart", help="draw total time against calls; it needs Matplotlib")
    args = parser.parse_args()
    logging.getLogger("rudatune").setLevel(logging.ERROR)  # the keys are not anchored
    data = load_keys(args.folder)
    for name in args.measures:
        print(name)
        variants = [each.with_the_default_best() for each in data] if name == "adaptive" else []
        for recorded in data + variants:
            print(f"  {recorded.name}: {measures[name](recorded, args.seeds)}", flush=True)
    if args.chart:
        draw_chart([each for each in data if len(each.keys) >= KEYS], args.seeds, args.chart)


if __name__ == "__main__":
    main()
