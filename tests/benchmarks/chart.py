"""Draws the ratios of `rudatune bench --json`, a panel for each operation. Needs the extra `plot`.

python -m tests.benchmarks.chart bench.json docs/resnet50.png
"""

import argparse
import json
from pathlib import Path

import matplotlib.pyplot as plt
from matplotlib.patches import Patch

COLOURS = ["#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00"]


def family(row):
    return row["winner"].partition("[")[0]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bench", type=Path)
    parser.add_argument("picture", type=Path)
    args = parser.parse_args()
    bench = json.loads(args.bench.read_text())
    colours = dict(zip(dict.fromkeys(map(family, bench["results"])), COLOURS, strict=False))
    figure, panels = plt.subplots(
        ncols=len(bench["by_op"]),
        sharex=True,
        sharey=True,
        squeeze=False,
        figsize=(10, 6),
        layout="constrained",
    )
    for panel, (operation, summary) in zip(panels[0], bench["by_op"].items(), strict=True):
        rows = [row for row in bench["results"] if row["op"] == operation][::-1]
        names, ratios = [row["name"] for row in rows], [row["ratio"] for row in rows]
        panel.barh(names, ratios, color=[colours[family(row)] for row in rows])
        panel.axvline(1, color="black", linewidth=0.8)
        panel.set_title(f"{operation}: {summary['geometric_mean']:.2f}")
        panel.margins(y=0.01)
        panel.spines[["top", "right"]].set_visible(False)
    figure.supxlabel("The peer's time over rudatune's; titles give the geometric mean", size=10)
    patches = [Patch(color=colour, label=name) for name, colour in colours.items()]
    figure.legend(handles=patches, loc="outside upper center", ncols=len(patches), frameon=False)
    figure.savefig(args.picture, dpi=90)


if __name__ == "__main__":
    main()
