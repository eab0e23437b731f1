"""Tune the block size of your own Numba CUDA kernel, one that works in place.

    python examples/block_size.py              # on a GPU
    rudatune emulate examples/block_size.py    # with none

The trials run on copies, so `y` is updated once, however many block sizes are tried.
"""

import warnings

import numpy as np
from numba import cuda
from numba.cuda.core.errors import NumbaPerformanceWarning

from rudatune import LocalTuner, Space, Tunable, TunableSet, anchor, get_device

TUNER = LocalTuner("examples.saxpy", version="v1")


@cuda.jit
def saxpy_kernel(a, x, y):
    i = cuda.grid(1)
    if i < y.size:
        y[i] += a * x[i]


def saxpy_with(threads):
    def launch(a, x, y):
        blocks = (y.size + threads - 1) // threads
        saxpy_kernel[blocks, threads, y.stream](a, x, y)

    return launch


def saxpy_on_the_host(a, x, y):
    """The reference: slow, and plainly right."""
    y.copy_to_device(y.copy_to_host() + a * x.copy_to_host(), y.stream)


def saxpy_key(a, x, y):
    return anchor(y.size), y.dtype


def saxpy_tunables(device):
    most = device.properties["max_threads_per_block"]
    sizes = Space({"threads": [32, 64, 128, 256, 512, 1024]}, where=lambda threads: threads <= most)
    return (
        TunableSet(saxpy_key, read_only=[1])
        .with_(Tunable("host", saxpy_on_the_host))
        .with_space("saxpy", sizes, saxpy_with)
    )


def saxpy(a, x, y):
    """y += a * x"""
    device = get_device(y)
    TUNER.execute(device, TUNER.init_for_device(device, saxpy_tunables), (a, x, y))


def main():
    # Numba warns of small grids, and trying them is the point.
    warnings.simplefilter("ignore", NumbaPerformanceWarning)
    x, y = np.random.default_rng(0).standard_normal((2, 50_000), np.float32)
    a, x_gpu, y_gpu = np.float32(2), cuda.to_device(x), cuda.to_device(y)

    saxpy(a, x_gpu, y_gpu)

    device = get_device(y_gpu)
    print(device.name)
    print(TUNER.lookup(device, TUNER.init_for_device(device, saxpy_tunables), (a, x_gpu, y_gpu)))
    np.testing.assert_array_equal(y_gpu.copy_to_host(), y + a * x)
    print("y was updated exactly once")


if __name__ == "__main__":
    main()
