"""ResNet-50 at a batch and at ten times that: time, memory, and every candidate's workspace.

python -m tests.benchmarks.conv_scaling [--batch 4]
"""

import argparse
import functools
import statistics
import timeit
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import attrs
import numpy as np

import rudatune
from rudatune.offline.problems.networks import resnet50
from rudatune.testing import each_candidate
from tests.answers import operand_shapes
from tests.ops.passes import PASSES, run_pass


def call_of(conv_pass, conv, dtype=np.float32):
    generator = np.random.default_rng(0)
    shapes = operand_shapes(conv_pass, conv)[:2]
    a, b = (generator.random(shape, np.float32).astype(dtype, copy=False) for shape in shapes)
    return functools.partial(run_pass, conv_pass, conv, a, b)


def peak_bytes(call):
    """On a new thread, which has no scratch memory yet."""
    tracemalloc.start()
    try:
        with ThreadPoolExecutor(1) as pool:
            pool.submit(call).result()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def growth(conv_pass, conv):
    """Of time and memory. Both batches write into a result that they keep, as in training."""
    calls = [call_of(conv_pass, attrs.evolve(conv, batch=conv.batch * each)) for each in (1, 10)]
    timed = [functools.partial(call, out=call()) for call in calls]
    rounds = [[timeit.timeit(call, number=1) for call in timed] for _ in range(5)]
    small, large = (statistics.median(times) for times in zip(*rounds, strict=True))
    return small, large, peak_bytes(calls[1]) / peak_bytes(calls[0])


def largest_workspace(conv_pass, conv, dtype):
    call = call_of(conv_pass, conv, dtype)
    call = functools.partial(call, out=np.empty(operand_shapes(conv_pass, conv)[2], dtype))

    def measured():
        tracemalloc.reset_peak()
        call()
        return tracemalloc.get_traced_memory()[1]

    peaks = {}
    peak_bytes(lambda: peaks.update(each_candidate(measured)))
    return max((size, name) for name, size in peaks.items())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch", type=int, default=4)
    layers = list(resnet50(parser.parse_args().batch).values())
    for conv_pass in PASSES:
        small, large, memory = np.transpose([growth(conv_pass, conv) for conv in layers])
        print(
            f"{conv_pass:8} ten times the batch: time x{large.sum() / small.sum():.1f} "
            f"(worst layer x{(large / small).max():.1f}), memory at most x{memory.max():.1f}"
        )
    for dtype in (np.float32, np.float16):
        size, name = max(
            largest_workspace(conv_pass, conv, dtype)
            for conv_pass in PASSES
            for conv in resnet50(16).values()
        )
        print(f"largest workspace at batch 16 in {dtype.__name__}: {size / 1e6:.0f} MB, by {name}")


if __name__ == "__main__":
    with rudatune.configure(store="memory"):
        main()
