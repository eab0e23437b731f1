"""Small Numba kernels for the tests of the CUDA device. Each runs on its output's stream."""

import numpy as np
from numba import cuda

from rudatune import Tunable, TunableSet, get_device

get_device("cuda")  # lets Numba compile under every NumPy


@cuda.jit
def _add(x, y, first, last, rounds):
    i = np.int64(cuda.grid(1)) + first
    if i < last:
        for _ in range(rounds):  # a wait that no compiler can remove
            cuda.nanosleep(20_000)
        # Wraps no index, so that a test can write outside the array.
        cuda.atomic.add(y, i, x[max(0, min(i, x.size - 1))])


def adder(*, naps=0, extra=0, stream=None):
    """y += x, over `extra` elements more than y has, after `naps` pauses of 20 us."""

    def add(x, y):
        count = y.size + extra
        _add[-(-count // 64), 64, y.stream if stream is None else stream](x, y, 0, count, naps)

    return add


def add_far_away(x, y):
    _add[1, 1, y.stream](x, y, 1 << 42, (1 << 42) + 1, 0)


def set_of(**candidates):
    tunables = TunableSet(lambda x, y: y.size)
    for name, fn in candidates.items():
        tunables = tunables.with_(Tunable(name, fn))
    return tunables


def operands(size=64, stream=0):
    """x counts from 1, and y is all 100."""
    x = cuda.to_device(np.arange(1, size + 1, dtype=np.float32), stream)
    y = cuda.to_device(np.full(size, 100, np.float32), stream)
    cuda.synchronize()
    return x, y


def times_added(y):
    cuda.synchronize()
    (times,) = set((y.copy_to_host() - 100) / np.arange(1, y.size + 1))
    return times


def statuses(decision):
    return {trial.name: trial.status for trial in decision.trials}
