"""A library function that tunes itself: softmax in NumPy, and fused in Numba.

python examples/softmax.py
"""

import numpy as np
from numba import njit

from rudatune import LocalTuner, Space, Tunable, TunableSet, Unsupported, anchor, get_device

TUNER = LocalTuner("examples.softmax", version="v1")


def softmax_numpy(x):
    exponentials = np.exp(x - x.max(axis=1, keepdims=True))
    return exponentials / exponentials.sum(axis=1, keepdims=True)


@njit()
def softmax_fused(x):
    out = np.empty_like(x)
    for row in range(x.shape[0]):
        largest, total = x[row].max(), 0.0
        for column in range(x.shape[1]):
            out[row, column] = np.exp(x[row, column] - largest)
            total += out[row, column]
        for column in range(x.shape[1]):
            out[row, column] /= total
    return out


def softmax_in_blocks(rows):
    """NumPy on a few rows at a time, so that its temporaries stay in the cache."""

    def run(x):
        if len(x) <= rows:
            raise Unsupported(f"needs more than {rows} rows")
        out = np.empty_like(x)
        for start in range(0, len(x), rows):
            out[start : start + rows] = softmax_numpy(x[start : start + rows])
        return out

    return run


def softmax_key(x):
    return anchor(x.shape[0]), anchor(x.shape[1]), x.dtype


def softmax_tunables(device):
    return (
        TunableSet(softmax_key, read_only=[0])
        .with_(Tunable("numpy", softmax_numpy))  # the first is the reference
        .with_(Tunable("fused", softmax_fused))
        .with_space("blocks", Space({"rows": [16, 128]}), softmax_in_blocks)
    )


def softmax(x):
    device = get_device(x)
    return TUNER.execute(device, TUNER.init_for_device(device, softmax_tunables), (x,))


def main():
    generator = np.random.default_rng(0)
    for shape in [(20_000, 4), (100, 8_000)]:
        x = generator.standard_normal(shape, np.float32)
        np.testing.assert_allclose(softmax(x), softmax_numpy(x.astype(float)), rtol=1e-4)
        print(TUNER.lookup("cpu", TUNER.init_for_device("cpu", softmax_tunables), (x,)))
    print(f"{TUNER.stats.tunings} keys tuned, {TUNER.stats.loads} loaded from the store")


if __name__ == "__main__":
    main()
