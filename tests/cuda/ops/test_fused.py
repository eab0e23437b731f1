"""The epilogue and packed weights on CUDA, against float64.

The activation is chosen as a kernel runs, so these need only the variants that other tests compile.
`RUDATUNE_TEST_EXHAUSTIVE=1` runs every tile, in every precision, with every epilogue.
"""

import functools

import numpy as np
import pytest

from rudatune import ops
from rudatune.kernels.cuda.gemm import conv_plans, matmul_plans
from rudatune.ops.cuda import candidates
from rudatune.testing import each_candidate
from tests.answers import (
    BOUNDS,
    DTYPES,
    EPILOGUES,
    FEW_EPILOGUES,
    SCENARIOS,
    convolve,
    finished,
    problem,
    random,
)
from tests.cuda.kernels.running import EXHAUSTIVE, require_arch, usual_tile, views_of
from tests.cuda.ops.arrays import options_of, to_device, to_host

SMALL = problem((5, 4), (16, 24), (2, 1), padding=(1, 0))


def candidate(name):
    if "simple" not in name:
        return name
    tile = usual_tile(name)
    return next(
        each.name
        for each in ops.gemm_pool("cuda")
        if each.name.startswith(f"{name}[")
        and all(
            each.meta[field] == getattr(tile, field) for field in ("m", "n", "k_bytes", "stages")
        )
    )


def check(run, a, b, sums, precision, epilogues, algorithm=None, addend=None):
    """With no `algorithm`, every candidate runs. Returns the families that did."""
    addend, families = random(sums.shape, precision, 4) if addend is None else addend, set()
    forms = to_device(b), ops.pack(to_device(b))
    for number, (has_bias, residual, activation) in enumerate(epilogues):
        bias = random(sums.shape[-1:], precision, 3) if has_bias else None
        want = finished(sums, bias, addend if residual else None, activation)
        named = {"bias": to_device(bias), "activation": activation, "tf32": precision == "tf32"}

        def call(weights, residual=residual, named=named):
            out = to_device(
                addend.copy() if residual == "in place" else np.full(sums.shape, np.nan, a.dtype)
            )
            given = {None: None, "apart": to_device(addend), "in place": out}[residual]
            return run(to_device(a), weights, residual=given, out=out, algorithm=algorithm, **named)

        # Rounded once, a 16-bit result is off by its own rounding step and by float32's errors.
        own, shared = (
            (BOUNDS[precision], BOUNDS["float32"]) if "16" in precision else (0, BOUNDS[precision])
        )
        allowed = own * np.abs(want) + shared * max(np.abs(sums).max(), 1)
        for weights in forms if EXHAUSTIVE else [forms[number % 2]]:
            bound = functools.partial(call, weights)
            for name, out in [(algorithm, bound())] if algorithm else each_candidate(bound):
                is_close = np.abs(to_host(out).astype(np.float64) - want) <= allowed
                assert is_close.all(), (name, has_bias, residual, activation)
                families.add(name.partition("[")[0])
    return families


def scaled(shape, terms, precision):
    """So that the sums lie around both clamps."""
    return (random(shape, "float64", 2) * 4 / np.sqrt(terms)).astype(DTYPES[precision])


def check_conv(conv, precision, *rest, **more):
    x = random(conv.input_shape, precision, 1)
    weights = scaled(conv.weight_shape, np.prod(conv.weight_shape[1:]), precision)
    run = functools.partial(ops.conv_forward, options=options_of(conv))
    return check(run, x, weights, convolve("forward", conv, x, weights), precision, *rest, **more)


def check_matmul(a_shape, b_shape, precision, *rest, **more):
    a, b = random(a_shape, precision, 1), scaled(b_shape, b_shape[-2], precision)
    return check(ops.matmul, a, b, a.astype(float) @ b.astype(float), precision, *rest, **more)


KERNELS = [("fallback", "float32"), ("simple_sync_fma", "float32"), ("simple_tma_wgmma", "float16")]


@pytest.mark.parametrize(("name", "precision"), KERNELS)
def test_each_main_loop_takes_every_epilogue(name, precision):
    require_arch(name, precision)
    check_conv(SMALL, precision, EPILOGUES, candidate(name))
    check_matmul((9, 24), (24, 19), precision, FEW_EPILOGUES, candidate(name))
    check_matmul((2, 1, 2, 5, 16), (3, 1, 16, 8), precision, FEW_EPILOGUES[:1], candidate(name))


def test_the_depthwise_and_skinny_kernels_take_every_epilogue():
    check_conv(problem((3, 5), (8, 8), 2, groups=8), "float32", EPILOGUES, "depthwise[strip=4]")
    check_conv(SCENARIOS["multiplier"], "float16", FEW_EPILOGUES, "depthwise[strip=4]")
    check_matmul((3, 24), (24, 19), "float32", EPILOGUES, "skinny[rows=4]")
    check_matmul((2, 9, 24), (24, 3), "float16", FEW_EPILOGUES, "skinny[rows=4]")  # transposed


@pytest.fixture
def split_sums(monkeypatch):
    for plans in conv_plans, matmul_plans:
        monkeypatch.setattr(plans, "choose_splits", lambda *_: 3)
    candidates._enqueuer.cache_clear()
    yield
    candidates._enqueuer.cache_clear()


def check_split_sums(precision, epilogues, algorithm=None):
    check_conv(problem((3, 3), (64, 20), 2, groups=2), precision, epilogues, algorithm)
    check_matmul((2, 9, 200), (2, 200, 24), precision, epilogues, algorithm)
    check_matmul((3, 4096), (4096, 9), precision, epilogues, "skinny[rows=4]")  # it splits itself


@pytest.mark.parametrize(("name", "precision"), [KERNELS[1], ("simple_sync_mma", "float16")])
def test_a_split_sum_gets_its_epilogue_once(name, precision, split_sums):
    check_split_sums(precision, FEW_EPILOGUES, candidate(name))


@pytest.mark.skipif(not EXHAUSTIVE, reason="it needs RUDATUNE_TEST_EXHAUSTIVE=1")
@pytest.mark.parametrize("precision", ["float32", "float16"])
def test_every_candidate_fuses_after_a_split_sum(precision, split_sums):
    check_split_sums(precision, EPILOGUES)


@pytest.mark.parametrize("name", ["fallback", "simple_sync_fma", "skinny[rows=4]"])
def test_the_residual_may_have_any_strides(name):
    for addend in views_of(random((8, 16), "float32")).values():
        check_matmul((8, 24), (24, 16), "float32", FEW_EPILOGUES[:1], candidate(name), addend)
    for addend in (
        views_of(random(SMALL.output_shape, "float32")).values() if "skinny" not in name else ()
    ):
        check_conv(SMALL, "float32", FEW_EPILOGUES[:1], candidate(name), addend)


@pytest.mark.parametrize("precision", ["float32", "float64"])
def test_activations_are_right_at_the_extremes(precision):
    values = [np.nan, np.inf, 1e30, -1e30, 800, -800, 88.5, -88.5, 30, -30, 6.5, 0, 1e-20, -0.3]
    a, one = np.array(values, precision)[:, None], to_device(np.ones((1, 1), precision))
    with np.errstate(over="ignore"):
        wanted = {
            "silu": a / (1 + np.exp(-a.astype(float))),
            "relu": a.clip(0),
            "relu6": a.clip(0, 6),
        }
    for activation, want in wanted.items():
        got = ops.matmul(to_device(a), one, activation=activation, algorithm="skinny[rows=4]")
        np.testing.assert_allclose(to_host(got), want, 32 * np.finfo(precision).eps, 1e-36)


def test_a_sum_over_nothing_still_has_its_epilogue():
    a, b, bias = (np.ones(shape, np.float32) for shape in [(2, 1), (1, 2), (2,)])
    got = ops.matmul(
        to_device(a[:, :0]), to_device(b[:0]), bias=to_device(7 * bias), activation="relu6"
    )
    assert to_host(got).tolist() == [[6, 6]] * 2


def test_packed_weights_are_a_dense_snapshot():
    a, b = random((3, 8), "float32"), random((8, 16), "float32")
    given = to_device(b.copy("F"))
    packed = ops.pack(given)
    ops.matmul(
        to_device(b), to_device(np.zeros((16, 16), np.float32)), out=given, algorithm="fallback"
    )
    assert np.allclose(
        to_host(ops.matmul(to_device(a), packed, algorithm="fallback")), a @ b, atol=1e-5
    )


def test_a_residual_that_partly_overlaps_out_is_refused():
    a, memory = to_device(np.ones((4, 4), np.float32)), to_device(np.ones((5, 4), np.float32))
    with pytest.raises(ValueError, match="out overlaps residual"):
        ops.matmul(a, a, residual=memory[1:], out=memory[:4])


@pytest.mark.slow
@pytest.mark.parametrize("precision", DTYPES if EXHAUSTIVE else ["bfloat16"])
def test_every_convolution_candidate_fuses(precision):
    epilogues = EPILOGUES if EXHAUSTIVE else FEW_EPILOGUES[:2]
    assert len(check_conv(SMALL, precision, epilogues)) > 1
    assert "depthwise" in check_conv(
        problem((2, 3), (2, 2), 2, groups=2), precision, epilogues[:: 1 if EXHAUSTIVE else 2]
    )


@pytest.mark.slow
@pytest.mark.parametrize("precision", DTYPES if EXHAUSTIVE else ["float16"])
def test_every_matmul_candidate_fuses(precision):
    epilogues = EPILOGUES if EXHAUSTIVE else FEW_EPILOGUES[:2]
    assert "skinny" in check_matmul((9, 24), (24, 19), precision, epilogues)
