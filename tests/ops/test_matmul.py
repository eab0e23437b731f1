"""`matmul` on the CPU, with every candidate against float64."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import rudatune
from rudatune.kernels.cpu.gemm import matmul as kernels
from rudatune.kernels.cpu.parallel import partition
from rudatune.ops import matmul
from rudatune.ops.dispatch import TUNER
from rudatune.testing import each_candidate
from tests.answers import random
from tests.ops.passes import VIEWS, assert_close, fenced


def by_columns(array):
    return fenced(np.ascontiguousarray(array.mT)).mT


def check_every_candidate(a_shape, b_shape, dtype="float32", views=(fenced,) * 3):
    a, b = views[0](random(a_shape, dtype, 1)), views[1](random(b_shape, dtype, 2))
    want = np.einsum("...ik,...kj->...ij", a.astype(np.float64), b.astype(np.float64))

    def call():
        out = views[2](np.full(want.shape, np.nan, a.dtype))
        return matmul(a, b, out=out if out.flags.writeable else None)

    families = set()
    for name, got in each_candidate(call):
        assert_close(got, want, dtype, name)
        families.add(name.partition("[")[0])
    assert {"fallback", "blas", "gemm"} <= families
    return families


ORDERS = st.sampled_from([fenced, by_columns])
SIZES = st.integers(1, 9) | st.integers(1, 100) | st.sampled_from([16, 64, 272, 600])


@settings(max_examples=80)
@given(m=SIZES, n=SIZES, k=SIZES, views=st.tuples(ORDERS, ORDERS, ORDERS))
def test_every_candidate_matches_float64_on_any_shape(m, n, k, views):
    check_every_candidate((m, k), (k, n), views=views)


@pytest.mark.parametrize("dtype", ["float32", "float64", "float16", "bfloat16"])
@pytest.mark.parametrize("order", [fenced, by_columns])
def test_every_candidate_takes_every_dtype(dtype, order):
    families = set()
    for m, n in ((3, 48), (48, 3), (37, 41)):
        families |= check_every_candidate((m, 77), (77, n), dtype, (order,) * 3)
    assert "streamed" in families or "16" in dtype


@pytest.mark.parametrize("view", VIEWS)
def test_every_candidate_takes_any_view(view):
    check_every_candidate((3, 21, 35), (3, 35, 32), views=(VIEWS[view],) * 3)


@pytest.mark.parametrize(
    ("a_batch", "b_batch"), [((5,), ()), ((), (4,)), ((2, 3), (2, 3)), ((2, 1, 3), (4, 1))]
)
@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_leading_axes_broadcast(a_batch, b_batch, dtype):
    check_every_candidate((*a_batch, 7, 20), (*b_batch, 20, 16), dtype)


@pytest.mark.parametrize("count", [2, 3])
@pytest.mark.parametrize("sizes", [(2, 16, 5000), (100, 90, 70), (1, 640, 33), (2000, 3, 9)])
def test_threads_share_rows_columns_or_the_sum(count, sizes, monkeypatch):
    monkeypatch.setattr(partition, "WORK_PER_THREAD", 1)
    m, n, k = sizes
    with rudatune.configure(threads=count):
        check_every_candidate((m, k), (k, n))
        check_every_candidate((2, m, k), (2, k, n), views=(by_columns,) * 3)


def test_large_operands_are_converted_box_by_box(monkeypatch):
    monkeypatch.setattr(kernels, "CHUNK_BYTES", 8192)
    check_every_candidate((3, 150, 40), (3, 40, 130), "float16")


def test_a_long_sum_of_equal_terms_stays_within_the_bound():
    a, b = np.full((2, 500_000), 0.1, np.float32), np.full((500_000, 16), 0.3, np.float32)
    want = a.astype(np.float64) @ b.astype(np.float64)
    for name, got in each_candidate(lambda: matmul(a, b)):
        assert_close(got, want, "float32", name)


def test_a_sum_over_nothing_is_zeros_and_tunes_nothing():
    before, out = TUNER.stats.tunings, np.full((3, 4), np.nan)
    assert matmul(np.ones((3, 0)), np.ones((0, 4)), out=out) is out
    assert not out.any()
    assert matmul(np.ones((0, 2)), np.ones((2, 4))).shape == (0, 4)
    assert TUNER.stats.tunings == before


def test_shapes_that_do_not_fit_are_both_named():
    with pytest.raises(ValueError, match=r"\(2, 3\).*\(4, 5\)"):
        matmul(np.ones((2, 3)), np.ones((4, 5)))
    with pytest.raises(ValueError, match="do not broadcast"):
        matmul(np.ones((2, 2, 3)), np.ones((3, 3, 5)))


def test_a_tuned_call_is_right_cold_and_warm():
    a, b = random((40, 300), "float32"), random((300, 64), "float32")
    before = TUNER.stats.tunings
    cold, warm = matmul(a, b), matmul(a, b)
    assert TUNER.stats.tunings == before + 1
    assert np.array_equal(cold, warm)
    assert_close(warm, a.astype(np.float64) @ b, "float32", "the winner")
