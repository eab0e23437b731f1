"""Tune the block size of your own Numba CUDA kernel, one that works in place.

    python examples/block_size.py              # on a GPU
    rudatune emulate examples/block_size.py    # with none

The trials run on copies, so `y` is updated once, however many block sizes are tried.
"""

import numpy as np
from numba import cuda

import rudatune.cuda


@rudatune.cuda.autotune
@cuda.jit
def saxpy(a, x, y):
    i = cuda.grid(1)
    if i < y.size:
        y[i] += a * x[i]


def main():
    x, y = np.random.default_rng(0).standard_normal((2, 50_000), np.float32)
    a, x_gpu, y_gpu = np.float32(2), cuda.to_device(x), cuda.to_device(y)

    saxpy.forall(y.size)(a, x_gpu, y_gpu)

    print(rudatune.get_device(y_gpu).name)
    print(saxpy.lookup(a, x_gpu, y_gpu))
    np.testing.assert_array_equal(y_gpu.copy_to_host(), y + a * x)
    print("y was updated exactly once")


if __name__ == "__main__":
    main()
