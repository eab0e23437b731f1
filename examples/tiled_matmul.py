"""Tune the tile of a Numba CUDA kernel: a constant that gives the shape of its shared arrays.

    python examples/tiled_matmul.py              # on a GPU
    rudatune emulate examples/tiled_matmul.py    # with none

The kernel is compiled once for each value of `TILE`. A tile of 64 needs more threads than a block
can have, so it is left out.
"""

import numpy as np
from numba import cuda, float32

import rudatune.cuda

TILE = 16


@rudatune.cuda.autotune(
    space={"TILE": [8, 16, 32, 64]},
    block=lambda TILE: (TILE, TILE),
    size=lambda c: c.shape[::-1],
)
@cuda.jit
def matmul(a, b, c):
    a_tile = cuda.shared.array((TILE, TILE), float32)
    b_tile = cuda.shared.array((TILE, TILE), float32)
    column, row = cuda.grid(2)
    x, y = cuda.threadIdx.x, cuda.threadIdx.y
    (height, depth), width = a.shape, b.shape[1]
    total = float32(0)
    for start in range(0, depth, TILE):
        a_tile[y, x] = a[row, start + x] if row < height and start + x < depth else 0
        b_tile[y, x] = b[start + y, column] if start + y < depth and column < width else 0
        cuda.syncthreads()
        for k in range(TILE):
            total += a_tile[y, k] * b_tile[k, x]
        cuda.syncthreads()
    if row < height and column < width:
        c[row, column] = total


def main():
    random = np.random.default_rng(0)
    a, b = random.random((50, 70), np.float32), random.random((70, 60), np.float32)
    c = np.empty((50, 60), np.float32)

    matmul(a, b, c)  # host arrays are copied there and back, and only the kernel is timed

    print(matmul.lookup(a, b, c))
    np.testing.assert_allclose(c, a @ b, rtol=1e-5)


if __name__ == "__main__":
    main()
