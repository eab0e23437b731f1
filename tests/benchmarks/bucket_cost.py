"""What trusting a bucket's winner costs, against tuning each exact shape.

python -m tests.benchmarks.bucket_cost [--buckets 20]

A bucket is tuned on one random member. On another, that winner is then timed in turns with the
winner of the member's own tuning.
"""

import argparse
import functools
import random
import statistics
import timeit

import numpy as np

import rudatune
from rudatune.ops import ConvOptions
from rudatune.ops.convolution import conv_call
from rudatune.ops.dispatch import TUNER
from rudatune.ops.matrix_product import matmul_call
from tests.answers import operand_shapes, problem
from tests.ops.passes import PASSES

MOST_MULTIPLY_ADDS = 1e9


def within(draw, top, step=1):
    """A multiple of `step` whose anchor is `top`."""
    return draw.choice(range(top, top // 2, -step))


def conv_bucket(draw, conv_pass):
    """A function that draws members: the same anchors, and so mostly the same key."""
    kernel, stride = draw.choice([(1, 1), (3, 1), (3, 1), (3, 2), (5, 1)])
    batch, side = draw.choice([1, 4, 16]), draw.choice([8, 16, 32, 64])
    channels = [draw.choice([32, 64, 128, 256]) for _ in range(2)]
    step = draw.choice([8, 16])

    def member():
        size = (within(draw, side),) * 2
        widths = [within(draw, top, step) for top in channels]
        conv = problem(size, widths, kernel, stride, kernel // 2, batch=within(draw, batch))
        if conv.multiply_adds > MOST_MULTIPLY_ADDS:
            return None
        a, b, out = operand_shapes(conv_pass, conv)
        options = ConvOptions(stride, kernel // 2)
        return conv_call(conv_pass, filled(a), filled(b), out, options)

    return member


def matmul_bucket(draw):
    tops = [2 ** draw.randint(0, 9), 2 ** draw.randint(5, 12), 2 ** draw.randint(6, 11)]

    def member():
        m, n, k = within(draw, tops[0]), within(draw, tops[1], 8), within(draw, tops[2], 8)
        if m * n * k > MOST_MULTIPLY_ADDS:
            return None
        return matmul_call(filled((m, k)), filled((k, n)))

    return member


def filled(shape):
    return np.random.default_rng(0).random(shape, np.float32)


def two_with_one_key(member):
    seen = {}
    for call in filter(None, (member() for _ in range(20))):
        first = seen.setdefault(call.tunables._key_fn(*call.inputs), call)
        if first.inputs[-2] != call.inputs[-2]:
            return first, call
    return None


def loss(tuned_on, called_with):
    names = [TUNER.tune(*call, force=True).winner for call in (tuned_on, called_with)]
    if names[0] == names[1]:
        return 0.0
    functions = [called_with.tunables._spec.find(name).fn for name in names]
    trusted, exact = (functools.partial(fn, *called_with.inputs) for fn in functions)
    calls = max(1, int(2e-3 / timeit.timeit(exact, number=1)))
    ratios = [
        timeit.timeit(trusted, number=calls) / timeit.timeit(exact, number=calls) for _ in range(9)
    ]
    return max(statistics.median(ratios) - 1, 0)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--buckets", type=int, default=20)
    count, draw = parser.parse_args().buckets, random.Random(0)
    for operation in [*PASSES, "matmul"]:
        losses = []
        while len(losses) < count:
            member = matmul_bucket(draw) if operation == "matmul" else conv_bucket(draw, operation)
            if pair := two_with_one_key(member):
                losses.append(loss(*pair))
        print(f"{operation:8} mean loss {statistics.mean(losses):.1%}, worst {max(losses):.1%}")


if __name__ == "__main__":
    with rudatune.configure(store="memory", threads=1):
        main()
