"""Winograd refuses the values that it would spread, and whoever answers gets them right."""

import numpy as np
import pytest

import rudatune
from rudatune import Unsupported, ops
from rudatune.kernels.cpu import staging
from rudatune.kernels.cpu.parallel import partition
from rudatune.ops.convolution import conv_call
from tests.answers import conv_operands, convolve, problem
from tests.ops.passes import PASSES, VIEWS, options_of, run_pass

CONV = problem((9, 10), (32, 32), 3, padding=1)


@pytest.mark.parametrize("value", [np.nan, np.inf, -1e20, -9999])
@pytest.mark.parametrize("conv_pass", PASSES)
def test_one_odd_value_is_found_wherever_it_lies(conv_pass, value, monkeypatch):
    monkeypatch.setattr(partition, "WORK_PER_THREAD", 1)
    for view in np.copy, VIEWS["sliced"], VIEWS["reversed pixels"]:
        for place in (0, 0, 0, 0), (1, 4, 5, 17), (-1, -1, -1, -1):
            a, b, _ = conv_operands(conv_pass, CONV, "float32")
            a = view(a)
            a[place] = value
            with rudatune.configure(threads=3), pytest.raises(Unsupported, match="a tile"):
                run_pass(conv_pass, CONV, a, b, algorithm="winograd")


@pytest.mark.parametrize("dtype", ["float32", "float64", "bfloat16"])
def test_a_fill_value_is_found_however_much_it_covers(dtype):
    x, weights, _ = conv_operands("forward", CONV, dtype)
    x[:, 1:] = -1e6
    with pytest.raises(Unsupported, match="far larger"):
        run_pass("forward", CONV, x, weights, algorithm="winograd")


def test_zeros_small_channels_and_a_wide_range_are_taken():
    x, weights, _ = conv_operands("forward", CONV, "float32")
    x = x.clip(0) * 4.0 ** -np.arange(10, dtype=np.float32)[:, None]
    x[:, 2:4] = 0
    x[..., 3] *= 1e-20
    for each in weights, np.zeros_like(weights):
        got = run_pass("forward", CONV, x, each, algorithm="winograd")
        assert np.allclose(got, convolve("forward", CONV, x, each), atol=1e-3)


@pytest.mark.parametrize("form", [np.asarray, ops.pack])
@pytest.mark.parametrize("sign", [1, -1])
def test_weights_of_one_sign_are_refused(sign, form):
    x, weights, _ = conv_operands("forward", CONV, "float32")
    weights = sign * weights.clip(0)
    with pytest.raises(Unsupported, match="one sign"):
        run_pass("forward", CONV, x, form(weights), algorithm="winograd")
    weights[-1, -1, -1, -1] = -sign
    assert run_pass("forward", CONV, x, form(weights), algorithm="winograd").any()


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_after_a_refusal_the_next_candidate_still_has_the_residual(dtype, monkeypatch):
    monkeypatch.setattr(staging, "CHUNK_BYTES", 1)  # so that the first image is done by then
    x, weights, _ = conv_operands("forward", CONV, dtype)
    x[1, 4, 4, 0], out = np.nan, np.ones(CONV.output_shape, dtype)
    arguments = {"options": options_of(CONV), "residual": out, "out": out}
    ops.TUNER.pin(*conv_call("forward", x, weights, **arguments), "winograd[tile=4]")
    ops.conv_forward(x, weights, **arguments)
    np.testing.assert_allclose(out, convolve("forward", CONV, x, weights) + 1, atol=0.05)


@pytest.mark.parametrize(("dtype", "form"), [("float32", ops.pack), ("bfloat16", np.asarray)])
def test_a_first_call_with_refused_values_does_not_rule_winograd_out(dtype, form):
    x, weights, _ = conv_operands("forward", CONV, dtype)
    x, weights = VIEWS["reversed pixels"](x), np.abs(weights)
    x[1, 4, 4, 0] = np.inf
    arguments = x, form(weights), options_of(CONV)
    with rudatune.configure(workers=1, preset="fast"), np.errstate(invalid="ignore"):
        got = ops.conv_forward(*arguments).astype(float)
        np.testing.assert_allclose(got, convolve("forward", CONV, x, weights), 0.01, 0.001)
    trials = ops.TUNER.lookup(*conv_call("forward", *arguments[:2], (), arguments[2])).trials
    assert {each.status for each in trials if each.name.startswith("winograd")} == {"ok"}
