"""Every CPU candidate of every pass against float64, on lists of convolutions.

python -m tests.benchmarks.conv_accuracy FILE... [--max-multiply-adds 4e9]
"""

import argparse
import collections
import math
from pathlib import Path

import attrs
import numpy as np

from rudatune.offline.problem_file import read_file
from rudatune.testing import each_candidate
from tests.answers import convolve, operand_shapes, random
from tests.ops.passes import BOUNDS, PASSES, fenced, run_pass


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--max-multiply-adds", type=float, default=4e9)
    parser.add_argument("--max-batch", type=int, default=2)
    args = parser.parse_args()
    listed = [entry.problem for path in args.files for entry in read_file(path)]
    cut = [attrs.evolve(conv, batch=min(conv.batch, args.max_batch)) for conv in listed]
    small = [
        conv
        for conv in cut
        if conv.multiply_adds <= args.max_multiply_adds and math.prod(conv.kernel) <= 10_000
    ]
    errors = collections.defaultdict(list)
    for conv in dict.fromkeys(small):
        for conv_pass in PASSES:
            for name, error in errors_of(conv_pass, conv):
                errors[conv_pass, name].append(error)
                if not error <= BOUNDS["float32"]:
                    print(f"WRONG by {error:.2g}: {conv_pass} {name} on {conv}")
    print(f"{len(small)} of {len(listed)} problems were small enough to run")
    for (conv_pass, name), found in sorted(errors.items()):
        print(f"{conv_pass:8} {name:34} {len(found):4} problems, worst {np.max(found):.1e}")
    if not all(np.max(found) <= BOUNDS["float32"] for found in errors.values()):
        raise SystemExit(1)


def errors_of(conv_pass, conv):
    *shapes, out_shape = operand_shapes(conv_pass, conv)
    a, b = (fenced(random(shape, "float32", seed)) for seed, shape in enumerate(shapes))
    want, out = convolve(conv_pass, conv, a, b), fenced(np.empty(out_shape, np.float32))

    def call():
        out[...] = np.nan
        return run_pass(conv_pass, conv, a, b, out=out)

    for name, got in each_candidate(call):
        yield name, np.abs(got - want).max() / (np.abs(want).max() or 1)


if __name__ == "__main__":
    main()
