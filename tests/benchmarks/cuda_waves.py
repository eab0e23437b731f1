"""How well the first-ranked plan of each ResNet-50 layer and pass fills its waves. Needs no GPU.

    python -m tests.benchmarks.cuda_waves [--batches 1 64] [--multiprocessors 132] [--verbose]

A wave gives each multiprocessor one block, so the fill is the share of the busiest one's work that
the average one has. A layer has work enough if it could give every multiprocessor a 32x32 tile
with a sum of 256 terms. Fails if such a layer fills less than 70%.
"""

import argparse
import itertools
import math
import statistics
import sys

from rudatune.kernels.cuda.gemm.catalog import gemm_config
from rudatune.kernels.cuda.gemm.conv_plans import plan_conv
from rudatune.kernels.cuda.gemm.kernel import Gemm
from rudatune.kernels.cuda.gemm.tiling import Tile
from rudatune.offline.problems.networks import resnet50
from rudatune.ops.cuda import conv_tunables
from rudatune.ops.cuda.candidates import gpu_of
from rudatune.ops.keys import key_of_conv
from tests.cuda.kernels.machine_code import SHARED_KIB, device
from tests.cuda.kernels.running import PASSES, conv_task

GOAL = 0.7
ENOUGH_MULTIPLY_ADDS = 32 * 32 * 256  # for each multiprocessor


def first_ranked(paper, conv_pass, precision, batch):
    """Yields each layer's name, candidate, blocks and fill, and whether it has work enough."""
    gpu, spec = gpu_of(paper), conv_tunables(paper, conv_pass, precision == "tf32")._spec
    for layer, conv in resnet50(batch).items():
        task = conv_task(conv_pass, conv, precision)
        ranked = spec.heuristic(key_of_conv(task), list(spec))
        first = next(each for each in ranked if each.name.startswith("simple"))
        config = gemm_config(first.name.partition("[")[0], Tile(**first.meta))
        launches = plan_conv(gpu, config, task).launches
        (blocks,) = (each.blocks for each in launches if isinstance(each.variant, Gemm))
        fill = blocks / (math.ceil(blocks / gpu.multiprocessors) * gpu.multiprocessors)
        enough = conv.multiply_adds >= ENOUGH_MULTIPLY_ADDS * gpu.multiprocessors
        yield layer, first.name, blocks, fill, enough


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--batches", nargs="+", type=int, default=[1, 64])
    parser.add_argument("--multiprocessors", type=int, default=132)
    parser.add_argument("--arch", type=int, choices=SHARED_KIB, default=90)
    parser.add_argument("--precisions", nargs="+", default=["float16", "tf32", "float32"])
    parser.add_argument("--verbose", action="store_true", help="print every layer")
    options = parser.parse_args()

    paper, misses = device(options.arch, options.multiprocessors), 0
    print(f"{'precision':10}{'batch':>6} {'pass':8}{'with work enough':>17}{'least':>7}{'mean':>6}")
    for precision, batch, conv_pass in itertools.product(
        options.precisions, options.batches, PASSES
    ):
        rows = list(first_ranked(paper, conv_pass, precision, batch))
        fills = [fill for *_, fill, enough in rows if enough] or [math.nan]
        counted = f"{sum(row[-1] for row in rows)} of {len(rows)}"
        figures = f"{min(fills):7.0%}{statistics.mean(fills):6.0%}"
        print(f"{precision:10}{batch:6} {conv_pass:8}{counted:>17}{figures}")
        for layer, name, blocks, fill, enough in rows:
            misses += enough and fill < GOAL
            if options.verbose or fill < GOAL:
                note = "" if enough else "  (too little work)"
                print(f"    {layer:16}{name:62}{blocks:6} blocks{fill:5.0%}{note}")
    print(f"{misses} plans with work enough fill less than {GOAL:.0%}")
    return 1 if misses else 0


if __name__ == "__main__":
    sys.exit(main())
