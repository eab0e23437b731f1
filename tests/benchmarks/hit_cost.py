"""What a hit adds to a call, as a share of what Triton's autotuner adds.

python -m tests.benchmarks.hit_cost
"""

import math
import timeit

from triton import Config
from triton.runtime.autotuner import Autotuner

from rudatune import LocalTuner, Tunable, TunableSet, get_device

BURSTS, CALLS_PER_BURST = 200, 1000


class Tensor:
    """Triton puts `str(dtype)` in its key. Here that costs it nothing."""

    dtype = "float32"


def kernel(a, b, c, m, n, k, block=0, num_warps=0, num_ctas=0, num_stages=0):
    pass


def key(a, b, c, m, n, k):
    return m, n, k


class TritonKernel:
    fn = run = staticmethod(kernel)


def triton_autotuner():
    return Autotuner(
        TritonKernel(),
        list("abcmnk"),
        [Config({"block": 32}), Config({"block": 64})],
        key=list("mnk"),
        reset_to_zero=None,
        restore_value=None,
        do_bench=lambda call, quantiles: [1.0] * len(quantiles),  # so that it needs no GPU
    )


def main():
    names = {
        "kernel": kernel,
        "inputs": (Tensor(), Tensor(), Tensor(), 1000, 2000, 3000),
        "triton": triton_autotuner(),
        "tuner": LocalTuner("hit", store="memory"),
        "device": get_device("cpu"),
        "tunables": TunableSet(key).with_(Tunable("a", kernel)).with_(Tunable("b", kernel)),
    }
    statements = {
        "direct": "kernel(*inputs)",
        "triton": "triton.run(*inputs)",
        "rudatune": "tuner.execute(device, tunables, inputs)",
    }
    timers = {label: timeit.Timer(text, globals=names) for label, text in statements.items()}
    best = dict.fromkeys(timers, math.inf)
    for _ in range(BURSTS):  # interleaved, and the least of each: the first holds the tuning
        for label, timer in timers.items():
            best[label] = min(best[label], timer.timeit(CALLS_PER_BURST) / CALLS_PER_BURST)
    theirs, ours = (best[label] - best["direct"] for label in ("triton", "rudatune"))
    print(
        f"Triton adds {theirs * 1e9:.0f} ns and rudatune {ours * 1e9:.0f} ns: {ours / theirs:.3f}"
    )


if __name__ == "__main__":
    main()
