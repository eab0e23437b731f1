"""What the convolutions promise their caller, whichever candidate answers."""

import gc
import tracemalloc

import numpy as np
import pytest

import rudatune
from rudatune.ops import ConvOptions, conv_dgrad, conv_forward, conv_wgrad
from rudatune.ops.convolution import conv_call
from rudatune.ops.dispatch import TUNER
from rudatune.testing import each_candidate
from tests.answers import convolve, operand_shapes, problem, random
from tests.ops.passes import PASSES, assert_close, options_of, run_pass

CONV = problem((9, 8), (16, 32), 3, stride=2, padding=1)
X, WEIGHTS, GRAD = (random(shape, "float32") for shape in operand_shapes("forward", CONV))


@pytest.mark.parametrize("conv_pass", PASSES)
def test_a_cold_call_tunes_once_and_equals_a_warm_one(conv_pass, warned):
    a, b = (random(shape, "float32") for shape in operand_shapes(conv_pass, CONV)[:2])
    before = TUNER.stats.tunings
    cold, warm = run_pass(conv_pass, CONV, a, b), run_pass(conv_pass, CONV, a, b)
    assert TUNER.stats.tunings == before + 1
    assert np.array_equal(cold, warm)
    assert warm.flags.c_contiguous
    assert warm.dtype == np.float32
    assert_close(warm, convolve(conv_pass, CONV, a, b), "float32", "the winner")
    assert not warned()


def test_the_three_passes_are_adjoint_for_every_candidate():
    def inner(left, right):
        return np.vdot(left.astype(np.float64), right)

    products = [
        inner(result, other)
        for conv_pass, a, b, other in [
            ("forward", X, WEIGHTS, GRAD),
            ("dgrad", GRAD, WEIGHTS, X),
            ("wgrad", X, GRAD, WEIGHTS),
        ]
        for _, result in each_candidate(lambda p=conv_pass, a=a, b=b: run_pass(p, CONV, a, b))
    ]
    assert len(products) > 12
    assert np.ptp(products) < 1e-4 * np.linalg.norm(convolve("forward", CONV, X, WEIGHTS))


@pytest.mark.parametrize("groups", [1, 16])
@pytest.mark.parametrize("kernel", [(1, 1), (1, 3)])
def test_positions_that_no_tap_reaches_are_exactly_zero(groups, kernel):
    conv = problem((8, 8), (16, 16), kernel, stride=2, groups=groups)
    grad, weights = (random(shape, "float32") for shape in operand_shapes("dgrad", conv)[:2])
    unreached = convolve("dgrad", conv, grad, weights) == 0
    assert unreached.any()

    def call():
        out = np.full(conv.input_shape, np.nan, np.float32)
        return run_pass("dgrad", conv, grad, weights, out=out)

    for name, got in each_candidate(call):
        assert not got[unreached].any(), name


def test_an_empty_batch_gives_empty_results_and_a_zero_wgrad_and_tunes_nothing():
    before, options = TUNER.stats.tunings, options_of(CONV)
    assert conv_forward(X[:0], WEIGHTS, options).shape == GRAD[:0].shape
    assert conv_dgrad(GRAD[:0], WEIGHTS, X[:0].shape, options).shape == X[:0].shape
    out = np.full_like(WEIGHTS, np.nan)
    assert not conv_wgrad(X[:0], GRAD[:0], WEIGHTS.shape, options, out=out).any()
    assert TUNER.stats.tunings == before


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: conv_forward(X[..., :5], WEIGHTS), ValueError, r"8, 5\).*\(32, 3, 3, 16\)"),
        (
            lambda: conv_dgrad(GRAD, WEIGHTS, X.shape),
            ValueError,
            r"\(2, 5, 4, 32\).*\(2, 7, 6, 32\)",
        ),
        (lambda: conv_wgrad(X, GRAD[:1], WEIGHTS.shape), ValueError, "do not fit together"),
        (lambda: conv_forward(X[:, :2], WEIGHTS), ValueError, "larger than the padded input"),
        (lambda: conv_forward(X[0, 0], WEIGHTS[0, 0]), ValueError, "one to three spatial axes"),
        (lambda: conv_forward(X, WEIGHTS, bias=X[0, 0, 0]), ValueError, r"bias has shape \(16,\)"),
        (lambda: conv_forward(X, WEIGHTS, out=GRAD), ValueError, "out has shape"),
        (lambda: conv_forward(X, WEIGHTS[:16, :1, :1], out=X), ValueError, "out overlaps x"),
        (lambda: conv_forward(X, WEIGHTS.astype(float)), TypeError, "weights is float64"),
        (lambda: conv_forward(X.astype(int), WEIGHTS.astype(int)), TypeError, "x is int64"),
        (lambda: conv_forward(X.tolist(), WEIGHTS), TypeError, "x must be an array"),
        (lambda: conv_forward(X, WEIGHTS, {"stride": 2}), TypeError, "ConvOptions"),
        (lambda: conv_forward(X, WEIGHTS, ConvOptions((1, 1, 1))), ValueError, "each of the 2"),
        (lambda: ConvOptions(stride=0), ValueError, "stride must be from 1"),
        (lambda: ConvOptions(padding=((1, 2, 3),)), ValueError, r"\(before, after\)"),
        (lambda: ConvOptions(dilation=1.5), TypeError, "whole numbers"),
    ],
)
def test_bad_arguments_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call()


def key_of(x, weights=WEIGHTS):
    call = conv_call("forward", x, weights)
    return call.tunables._key_fn(*call.inputs)


def test_sizes_in_one_bucket_share_a_key_and_layouts_do_not():
    wide = np.zeros((4, 14, 14, 32), np.float32)
    assert key_of(wide[..., :16].copy()) == key_of(np.zeros((3, 12, 10, 16), np.float32))
    assert key_of(wide[..., :16]) != key_of(wide[..., ::2])
    assert key_of(wide[..., :16]) != key_of(wide[..., 1:17])


def test_the_stride_of_an_axis_of_length_one_is_not_in_the_key():
    x = X[:1]
    assert key_of(x) == key_of(np.lib.stride_tricks.as_strided(x, strides=(4, *x.strides[1:])))


@pytest.mark.parametrize("conv_pass", PASSES)
def test_offsets_beyond_32_bits_are_indexed_rightly(conv_pass, tmp_path):
    for groups in (1, 16):
        conv = problem((6, 6), (16, 16), 3, padding=1, groups=groups)
        a, b = (random(shape, "float32") for shape in operand_shapes(conv_pass, conv)[:2])
        sparse = np.memmap(tmp_path / "sparse", np.float32, "w+", shape=(2, 2**31 + 1024))
        far = sparse[:, : a[0].size].reshape(a.shape)
        far[...] = a
        assert far.strides[0] > 2**33
        for name, got in each_candidate(lambda c=conv, a=far, b=b: run_pass(conv_pass, c, a, b)):
            assert_close(got, convolve(conv_pass, conv, a, b), "float32", name)


def test_a_huge_broadcast_operand_is_never_copied_whole():
    x = np.broadcast_to(np.float32(1), (1, 2**20, 2100))
    assert x.size > 2**31

    def call():
        return conv_forward(x, np.ones((2, 1, 2100), np.float32), ConvOptions(stride=2**12))

    tracemalloc.start()
    results = dict(each_candidate(call))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 64e6
    assert (results["fallback"] == 2100).all()


@pytest.mark.slow
def test_a_thousand_shapes_leave_no_growing_cache():
    weights, held = np.ones((8, 3, 8), np.float32), []
    with rudatune.configure(mode="off"):
        conv_forward(np.ones((1, 3, 8), np.float32), weights)
        tracemalloc.start()
        for lengths in (range(3000, 2500, -1), range(2500, 2000, -1)):
            for length in lengths:
                conv_forward(np.ones((1, length, 8), np.float32), weights)
            gc.collect()
            held.append(tracemalloc.get_traced_memory()[0])
        tracemalloc.stop()
    assert held[1] - held[0] < 100_000
