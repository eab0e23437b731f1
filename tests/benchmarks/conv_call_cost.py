"""What a warm `conv_dgrad` adds to its kernel: checks, the key, the look-up and the result.

python -m tests.benchmarks.conv_call_cost
"""

import statistics
import timeit

import numpy as np

import rudatune
from rudatune.ops import ConvOptions, conv_dgrad
from rudatune.ops.convolution import conv_call
from rudatune.ops.cpu.candidates import kernel_for
from rudatune.ops.dispatch import TUNER
from rudatune.tunable import function_of
from tests.answers import random

CALLS = 2000


def main():
    grad, weights = random((1, 4, 4, 16), "float32"), random((16, 3, 3, 16), "float32")
    options, out = ConvOptions(padding=1), np.empty_like(grad)
    call = conv_call("dgrad", grad, weights, grad.shape, options, out=out)
    winner = TUNER.tune(*call).winner
    planner = function_of(call.tunables._spec.find(winner)).args[0]
    kernel = kernel_for(planner, call.inputs[-2]).kernel
    addresses = grad.ctypes.data, weights.ctypes.data, (0, 0), out.ctypes.data
    sides = {
        "kernel alone": lambda: kernel(*addresses),
        "conv_dgrad": lambda: conv_dgrad(grad, weights, grad.shape, options),
        "conv_dgrad with out": lambda: conv_dgrad(grad, weights, grad.shape, options, out=out),
    }
    rounds = [[timeit.timeit(side, number=CALLS) for side in sides.values()] for _ in range(15)]
    times = [statistics.median(each) / CALLS * 1e6 for each in zip(*rounds, strict=True)]
    print(f"the winner is {winner}")
    for name, time in zip(sides, times, strict=True):
        print(f"{name:20} {time:6.1f} µs, adds {time - times[0]:5.1f} µs")


if __name__ == "__main__":
    with rudatune.configure(store="memory"):
        main()
