"""The plain GEMM that `cuda_main_loop` compares with. Triton needs its source in a file."""

import triton
import triton.language as tl


@triton.jit
def gemm(a, b, out, m, n, k, TILE_M: tl.constexpr, TILE_N: tl.constexpr, TILE_K: tl.constexpr):
    rows = tl.program_id(0) * TILE_M + tl.arange(0, TILE_M)[:, None]
    columns = tl.program_id(1) * TILE_N + tl.arange(0, TILE_N)[None, :]
    along = tl.arange(0, TILE_K)
    a_tile, b_tile = a + rows * k + along[None, :], b + along[:, None] * n + columns
    sums = tl.zeros((TILE_M, TILE_N), tl.float32)
    for step in range(tl.cdiv(k, TILE_K)):
        left = tl.load(a_tile, (rows < m) & (along[None, :] < k - step * TILE_K), 0.0)
        right = tl.load(b_tile, (along[:, None] < k - step * TILE_K) & (columns < n), 0.0)
        sums = tl.dot(left, right, sums)
        a_tile += TILE_K
        b_tile += TILE_K * n
    tl.store(out + rows * n + columns, sums.to(tl.float16), (rows < m) & (columns < n))
