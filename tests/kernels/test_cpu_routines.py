"""The SIMD routines on other processors, and the parts of the planner that are pure."""

import math
import re

import numba
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rudatune.kernels.cpu.codegen.compiler import assembly
from rudatune.kernels.cpu.gemm.implicit_gemm import product_tile
from rudatune.kernels.cpu.gemm.prefetch import next_rows_prefetch
from rudatune.kernels.cpu.gemm.register_tile import UNROLL
from rudatune.kernels.cpu.host import Host, Target, register_tiles
from rudatune.kernels.cpu.parallel.partition import Dimension, split_work
from rudatune.kernels.cpu.views import boxes, store_rounded, widened
from rudatune.kernels.cpu.winograd.matrices import forward_matrices

X86 = "x86_64-unknown-linux-gnu"
TARGETS = {
    "AVX2": (Target(X86, "haswell", "+avx,+avx2,+fma"), r"vfmadd\d+p[sd].*%ymm"),
    "AVX-512": (Target(X86, "icelake-server", "+avx,+avx512f"), r"vfmadd\d+p[sd].*%zmm"),
    "NEON": (Target("aarch64-unknown-linux-gnu", "neoverse-n1", "+neon"), r"fmla\s+v\d+\.(4s|2d)"),
}
VECTOR_ON_THE_STACK = r"\(%rsp\).*%[yz]mm|%[yz]mm.*\(%rsp\)|\bq\d+, \[sp"


@pytest.mark.parametrize(
    "name", ["AVX2", *(pytest.param(name, marks=pytest.mark.slow) for name in ("AVX-512", "NEON"))]
)
@pytest.mark.parametrize("itemsize", [4, 8])
def test_the_register_tile_is_vector_fmas_with_no_spills(name, itemsize):
    target, fma = TARGETS[name]
    host = Host(1, None, target.vector_bytes, target.registers, 1 << 20)
    rows, vectors = register_tiles(host.registers)[0]
    text = assembly(product_tile(itemsize, host, rows, vectors), target)
    inner_loop = max(re.split(r"\n\.LBB", text), key=lambda block: len(re.findall(fma, block)))
    assert len(re.findall(fma, inner_loop)) == 4 * rows * vectors
    assert not re.search(VECTOR_ON_THE_STACK, inner_loop)


@pytest.mark.parametrize(
    ("tile", "kernel", "stride", "products"),
    [(2, 3, 1, 4), (4, 3, 1, 6), (4, 3, 2, 9), (2, 5, 1, 6)],
)
def test_a_winograd_algorithm_correlates_with_fewer_products(tile, kernel, stride, products):
    algorithm = forward_matrices(tile, kernel, stride, 0)
    generator = np.random.default_rng(0)
    window, taps = generator.random((tile - 1) * stride + kernel), generator.random(kernel)
    terms = (algorithm.filter @ taps)[list(algorithm.filter_of)] * (algorithm.data @ window)
    assert len(terms) == products < tile * kernel
    assert np.allclose(algorithm.result @ terms, np.correlate(window, taps)[::stride])


@given(
    threads=st.integers(1, 64),
    extents=st.lists(st.tuples(st.integers(1, 5000), st.integers(1, 64)), min_size=1, max_size=4),
)
def test_shares_cover_each_extent_once(threads, extents):
    shares = split_work(threads, *(Dimension(length, step, cost=8) for length, step in extents))
    for spans, (length, step) in zip(shares, extents, strict=True):
        assert [i for first, count in spans for i in range(first, first + count)] == [
            *range(length)
        ]
        assert all(first % step == 0 and count > 0 for first, count in spans)


def test_threads_get_equal_shares_of_the_cheapest_cut():
    rows, columns = split_work(3, Dimension(600, 6, cost=8), Dimension(32, 16, cost=8))
    assert (len(rows), len(columns)) == (3, 1)


@given(shape=st.lists(st.integers(1, 6), max_size=4), most=st.integers(1, 100))
def test_boxes_cover_a_shape_once_within_their_size(shape, most):
    covered = np.zeros(shape, int)
    for box in boxes(shape, most):
        covered[box] += 1
        assert math.prod(span.stop - span.start for span in box) <= most
    assert (covered == 1).all()


@pytest.mark.parametrize("panels", [1, 2, 3])
def test_however_few_the_panels_they_prefetch_all_of_the_next_rows(panels):
    depth, tables = 256, np.zeros((2, 6), np.int64)
    tables[0] = (1 << 20) + np.arange(6) * depth * 4
    rows, spare = (each.ctypes.data for each in tables)
    plan = numba.njit(lambda *arguments: next_rows_prefetch(*arguments))
    table, last, step = plan(rows, 6, 4, depth, panels, spare)
    starts = tables[int(table == spare), np.arange(2 * panels).clip(max=last)]
    lines = np.add.outer(starts, np.arange(depth // UNROLL) * step) // 64
    assert set(lines.flat) == set(range(tables[0, 0] // 64, (tables[0, -1] + depth * 4) // 64))


def test_bfloat16_rounds_to_nearest_even():
    bfloat16 = pytest.importorskip("ml_dtypes").bfloat16
    bits = np.random.default_rng(0).integers(2**32, size=100_000, dtype=np.uint32)
    bits[::2] &= 0xFFFF8000  # ties
    values, rounded = bits.view(np.float32), np.empty(len(bits), np.uint16)
    store_rounded(rounded, values.copy())
    with np.errstate(invalid="ignore"):
        want = values.astype(bfloat16).astype(np.float32)
        assert np.array_equal(widened(rounded, np.float32), want, equal_nan=True)
