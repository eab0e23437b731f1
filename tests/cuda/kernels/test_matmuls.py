import numpy as np
import pytest

from rudatune.errors import Unsupported
from rudatune.kernels.cuda.gemm.catalog import TILES
from tests.answers import assert_close, random
from tests.cuda.kernels.running import (
    EXHAUSTIVE,
    layout_of,
    matmul_task,
    plan_for,
    require_arch,
    run_matmul,
    skip_if_too_large,
    slow_unless,
    variants,
    views_of,
)

NAMES = ("fallback", *TILES, "skinny")
QUICK = ("fallback", "simple_sync_fma", "simple_tma_wgmma", "skinny")


def usual_precision(name):
    return "float16" if name.endswith("mma") else "float32"


def check(name, precision, a, b, out=None, choice=None, gpu=None):
    require_arch(name, precision)
    got = run_matmul(name, precision, a, b, out, choice, gpu)
    assert_close(got, a.astype(float) @ b.astype(float), precision, f"{a.shape} @ {b.shape}")
    return got


def matrices(m, n, k, precision, orders="CC"):
    a, b = random((m, k), precision), random((k, n), precision, seed=1)
    return a.copy(orders[0]), b.copy(orders[1])


@pytest.mark.parametrize("name", [slow_unless(name in QUICK, name) for name in NAMES])
def test_every_candidate_matches_float64_on_ragged_and_batched_shapes(name):
    precision = usual_precision(name)
    for m, n, k in [(72, 80, 136), (3, 67, 5), (1, 9, 70), (1, 2, 1), (5, 8, 1100)]:
        check(name, precision, *matrices(m, n, k, precision))
    for a_batch, b_batch in [
        ((3,), (3,)),
        ((2, 3), ()),
        ((2, 1), (1, 3)),
        ((2, 1, 2, 1), (2, 1, 2)),
    ]:
        a, b = random((*a_batch, 5, 16), precision), random((*b_batch, 16, 32), precision)
        check(name, precision, a, b)


def order_cases():
    if EXHAUSTIVE:
        return [(*variant, orders) for variant in variants(NAMES) for orders in ("CF", "FC")]
    # Between them, "FF" and the usual "CC" read each operand both ways.
    both_ways = [(name, None, usual_precision(name), "FF") for name in NAMES]
    return [
        *both_ways,
        ("simple_async_mma", None, "tf32", "FC"),
        ("simple_async_cmma", None, "bfloat16", "CF"),
        ("simple_sync_fma", None, "float64", "FC"),
        ("skinny", 1, "float16", "CC"),
        ("skinny", 8, "float64", "CF"),
        ("fallback", None, "bfloat16", "CF"),
    ]


@pytest.mark.parametrize(("name", "choice", "precision", "orders"), order_cases(), ids=str)
@pytest.mark.slow
def test_transposed_operands_match_float64(name, choice, precision, orders):
    sizes = (9, 40, 136) if name in ("fallback", "skinny") else (136, 264, 200)
    try:
        check(name, precision, *matrices(*sizes, precision, orders), choice=choice)
    except Unsupported as error:
        skip_if_too_large(error)


@pytest.mark.parametrize("name", [slow_unless(name in QUICK, name) for name in NAMES])
def test_views_match_float64(name):
    precision = usual_precision(name)
    a, b = matrices(8, 16, 24, precision)
    for label, out in views_of(np.full((8, 16), np.nan, a.dtype)).items():
        check(name, precision, views_of(a)[label], views_of(b)[label], out)
    check(name, precision, np.broadcast_to(a[:1], a.shape), np.broadcast_to(b[:1], b.shape))


@pytest.mark.parametrize(("m", "n"), [(37, 1), (40, 3), (1, 1)])
def test_skinny_takes_few_columns_as_well_as_few_rows(m, n):
    for orders in ("CC", "FF"):
        check("skinny", "float32", *matrices(m, n, 150, "float32", orders))


@pytest.mark.parametrize("name", ["simple_sync_fma", "simple_sync_mma", "skinny"])
def test_a_long_k_is_split_and_gives_the_same_bits_each_time(name):
    precision = usual_precision(name)
    a, b = matrices(8, 16, 4096, precision)
    task = matmul_task(layout_of(a), layout_of(b), layout_of(np.empty((8, 16), a.dtype)), precision)
    assert [launch.variant.source().name for launch in plan_for(name, task).launches][1:] == [
        "unpack"
    ]
    np.testing.assert_array_equal(check(name, precision, a, b), check(name, precision, a, b))


@pytest.mark.parametrize("name", ["simple_sync_fma", "simple_async_fma", "skinny"])
def test_strict_float32_keeps_every_bit_of_its_operands(name):
    a = random((8, 16), "float32")
    np.testing.assert_array_equal(check(name, "float32", a, np.eye(16, dtype=np.float32)), a)


def test_the_fallback_sums_in_float64():
    a = np.array([[2.0**30, 1, -(2.0**30)]], np.float32)
    assert run_matmul("fallback", "float32", a, np.ones((3, 1), np.float32)) == 1
