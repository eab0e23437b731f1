"""What a small warm call costs on PyTorch's tensors, against the same call on NumPy's arrays.

python -m tests.benchmarks.tensor_call_cost
"""

import functools
import statistics
import timeit

import numpy as np
import torch

import rudatune
from rudatune.ops import conv_forward, matmul

CALLS = 2000
SHAPES = {matmul: [(8, 8), (8, 8)], conv_forward: [(1, 4, 4, 16), (16, 3, 3, 16)]}


def main():
    for operation, shapes in SHAPES.items():
        arrays = [np.random.default_rng(0).random(shape, np.float32) for shape in shapes]
        sides = [
            functools.partial(operation, *on) for on in (arrays, map(torch.from_numpy, arrays))
        ]
        rounds = [[timeit.timeit(side, number=CALLS) for side in sides] for _ in range(16)][1:]
        numpy, tensors = (
            statistics.median(each) / CALLS * 1e6 for each in zip(*rounds, strict=True)
        )
        print(
            f"{operation.__name__:14} NumPy {numpy:5.1f} µs, tensors {tensors:5.1f} µs: "
            f"{tensors / numpy:.2f} times"
        )


if __name__ == "__main__":
    with rudatune.configure(store="memory"):
        main()
