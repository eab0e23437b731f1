"""Kernels in the manner of Triton's tutorials. The tests put `autotune` on them."""

import triton
import triton.language as tl

import rudatune.triton


@triton.jit
def matmul(a, b, c, M, N, K, BLOCK: tl.constexpr, BLOCK_K: tl.constexpr):
    """Right only if `BLOCK_K` divides `K`."""
    rows = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)[:, None]
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    total = tl.zeros((BLOCK, BLOCK), tl.float32)
    for step in range(K // BLOCK_K):
        depth = step * BLOCK_K + tl.arange(0, BLOCK_K)
        left = tl.load(a + rows * K + depth[None, :], rows < M, 0)
        right = tl.load(b + depth[:, None] * N + columns, columns < N, 0)
        total = tl.dot(left, right, total, input_precision="ieee")
    tl.store(c + rows * N + columns, total, (rows < M) & (columns < N))


@triton.jit
def softmax(x, y, height, width, ROWS: tl.constexpr, WIDTH: tl.constexpr):
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.arange(0, WIDTH)[None, :]
    values = tl.load(x + rows * width + columns, (rows < height) & (columns < width), -1e30)
    powers = tl.exp(values - tl.max(values, 1)[:, None])
    result = powers / tl.sum(powers, 1)[:, None]
    tl.store(y + rows * width + columns, result, (rows < height) & (columns < width))


@triton.jit
def total(x, out, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.atomic_add(out, tl.sum(tl.load(x + at, at < n, 0)))


@triton.jit
def total_in_parts(x, out, parts, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    part = tl.sum(tl.load(x + at, at < n, 0))
    tl.store(parts + tl.program_id(0), part)
    tl.atomic_add(out, part)


@triton.jit
def increment(x, n, BLOCK: tl.constexpr, STEP: tl.constexpr = 1, KIND: tl.constexpr = None):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(x + at, tl.load(x + at, at < n) + STEP, at < n)


@triton.jit
def copy_tiles(source, target, BLOCK: tl.constexpr):
    start = tl.program_id(0) * BLOCK
    target.store([start], source.load([start]))


@rudatune.triton.autotune([triton.Config({"STRIDE": s}) for s in (1, 1 << 40)], [], isolate=True)
@triton.jit
def far_reader(x, y, STRIDE: tl.constexpr):
    at = tl.arange(0, 8)
    tl.store(y + at, tl.load(x + at.to(tl.int64) * STRIDE))


@triton.jit
def partial_sums(x, parts, n, BLOCK: tl.constexpr, ADD: tl.constexpr = False):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    part = tl.sum(tl.load(x + at, at < n, 0))
    if ADD:
        tl.atomic_add(parts + tl.program_id(0), part)
    else:
        tl.store(parts + tl.program_id(0), part)


@triton.jit
def scale_backward(x, dx, dw, height, BLOCK: tl.constexpr):
    """As a norm's backward pass: a full output, and a row of partial sums for each block."""
    rows = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)[:, None]
    columns = tl.arange(0, 8)
    values = tl.load(x + rows * 8 + columns[None, :], rows < height, 0)
    tl.store(dx + rows * 8 + columns[None, :], 2 * values, rows < height)
    tl.store(dw + tl.program_id(0) * 8 + columns, tl.sum(values, 0))


@triton.jit
def double(x, y, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(y + at, 2 * tl.load(x + at, at < n), at < n)


@triton.jit
def add_to_both_halves(first, distance, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(first + at, tl.load(first + at) + 1)
    tl.store(first + distance + at, tl.load(first + distance + at) + 2)


@triton.jit
def _pointer_at(table):
    return tl.load(table + tl.program_id(0)).to(tl.pointer_type(tl.float32))


@triton.jit
def increment_through(table, BLOCK: tl.constexpr):
    at = _pointer_at(table) + tl.arange(0, BLOCK)
    tl.store(at, tl.load(at, tl.arange(0, BLOCK) < 8) + 1, tl.arange(0, BLOCK) < 8)


@triton.jit
def increment_at(address, like, BLOCK: tl.constexpr):
    tl.atomic_add(address.to(like.dtype), 1.0)


@triton.jit
def increment_bits(x, BLOCK: tl.constexpr):
    tl.atomic_add(x.to(tl.pointer_type(tl.int32)), 1)


@triton.jit
def rounded_product(a, b, c, BLOCK: tl.constexpr):
    """Each configuration rounds differently, by as much as tf32 does on a GPU."""
    at = tl.arange(0, 16)[:, None] * 16 + tl.arange(0, 16)[None, :]
    tl.store(c + at, tl.dot(tl.load(a + at), tl.load(b + at)) * (1 + BLOCK * 2e-5))


@triton.jit
def precise_product(a, b, c, BLOCK: tl.constexpr):
    at = tl.arange(0, 16)[:, None] * 16 + tl.arange(0, 16)[None, :]
    product = tl.dot(tl.load(a + at), tl.load(b + at), input_precision="ieee")
    tl.store(c + at, product * (1 + BLOCK * 2e-5))
