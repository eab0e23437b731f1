"""Kernels as their authors would write them, with no thought of tuning."""

import numpy as np
from numba import cuda, float32
from numba.cuda.random import xoroshiro128p_uniform_float32

from rudatune import get_device

get_device("cuda")  # lets Numba compile under every NumPy

TILE = 16
STEP = 1


@cuda.jit
def saxpy(a, x, y):
    i = cuda.grid(1)
    if i < y.size:
        y[i] += a * x[i]


@cuda.jit
def stencil(old, new):
    column, row = cuda.grid(2)
    if 0 < row < old.shape[0] - 1 and 0 < column < old.shape[1] - 1:
        around = old[row - 1, column] + old[row + 1, column]
        new[row, column] = (around + old[row, column - 1] + old[row, column + 1]) / 4


@cuda.jit(device=True)
def tile_product(left, right, row, column):
    total = float32(0)
    for k in range(TILE):
        total += left[row, k] * right[k, column]
    return total


@cuda.jit
def matmul(a, b, c):
    left, right = cuda.shared.array((TILE, TILE), float32), cuda.shared.array((TILE, TILE), float32)
    column, row = cuda.grid(2)
    x, y, total = cuda.threadIdx.x, cuda.threadIdx.y, float32(0)
    for start in range(0, a.shape[1], TILE):
        left[y, x] = a[row, start + x] if row < a.shape[0] and start + x < a.shape[1] else 0
        right[y, x] = b[start + y, column] if start + y < b.shape[0] and column < b.shape[1] else 0
        cuda.syncthreads()
        total += tile_product(left, right, y, x)
        cuda.syncthreads()
    if row < c.shape[0] and column < c.shape[1]:
        c[row, column] = total


@cuda.jit
def total(x, out):
    parts, own, i = cuda.shared.array(0, float32), cuda.threadIdx.x, cuda.grid(1)
    parts[own] = x[i] if i < x.size else 0
    half = cuda.blockDim.x // 2
    while half:
        cuda.syncthreads()
        if own < half:
            parts[own] += parts[own + half]
        half //= 2
    if own == 0:
        cuda.atomic.add(out, 0, parts[0])


@cuda.jit
def draw(states, out):
    i = cuda.grid(1)
    if i < out.size:
        out[i] = xoroshiro128p_uniform_float32(states, i)


@cuda.jit(device=True)
def step():
    return STEP


def random(*shape):
    return np.random.default_rng(shape).random(shape, np.float32)
