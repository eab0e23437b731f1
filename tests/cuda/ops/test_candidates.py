"""Every candidate of every operation, through the public functions, against float64.

Each meets each operation in one precision; `RUDATUNE_TEST_EXHAUSTIVE=1` runs it in all of them,
and on every scenario.
"""

import contextlib
import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rudatune import Unsupported, ops
from rudatune.kernels.cuda.gemm.catalog import TILES
from rudatune.ops.convolution import conv_call
from rudatune.testing import each_candidate
from tests.answers import (
    DTYPES,
    SCENARIOS,
    VOLUMES,
    assert_close,
    conv_operands,
    convolve,
    operand_shapes,
    problem,
    random,
)
from tests.cuda.kernels.running import EXHAUSTIVE, PASSES
from tests.cuda.ops.arrays import (
    arch,
    nans,
    options_of,
    run_pass,
    to_device,
    to_host,
)

pytestmark = pytest.mark.slow

# More than one tile along m or n, more steps than any ring has stages, and ragged edges.
WIDE = problem((9, 8), (40, 136), (2, 1), padding=(1, 0), batch=2)
CONV_CASES = [("dgrad", "float16"), ("forward", "bfloat16"), ("wgrad", "tf32")]


def methods_that_run(precision):
    def runs(name):
        if name.endswith("wgmma"):
            return arch() == 90 and precision in ("float16", "bfloat16")
        if name.endswith("mma") and precision in ("float32", "float64"):
            return False
        needs_ampere = "async" in name or (name.endswith("mma") and precision != "float16")
        return arch() >= (90 if "tma" in name else 80 if needs_ampere else 75)

    return {"fallback", *filter(runs, TILES)}


def check_each(call, want, precision, label):
    """Returns the names of those that ran."""
    names = []
    for name, out in each_candidate(call):
        got = to_host(out)
        assert_close(got, want, precision, f"{name} on {label}")
        assert not got[want == 0].any(), f"{name} on {label}: an empty sum is not zero"
        names.append(name)
    return names


def check_conv(conv_pass, precision, conv, label):
    operands = conv_operands(conv_pass, conv, precision)
    on_device, shape = list(map(to_device, operands)), operand_shapes(conv_pass, conv)[2]

    def call():
        out = nans(shape, DTYPES[precision])
        return run_pass(conv_pass, conv, *on_device, out=out, tf32=precision == "tf32")

    return check_each(call, convolve(conv_pass, conv, *operands), precision, label)


def methods(names):
    return {name.partition("[")[0] for name in names}


@pytest.mark.parametrize(
    ("conv_pass", "precision"),
    list(itertools.product(PASSES, DTYPES)) if EXHAUSTIVE else CONV_CASES,
)
def test_every_convolution_candidate_matches_float64(conv_pass, precision):
    names = check_conv(conv_pass, precision, WIDE, "a wide layer")
    assert methods(names) == methods_that_run(precision)
    if precision == "float16" and arch() == 90:
        assert len(names) == 1 + sum(map(len, TILES.values()))

    names = check_conv(conv_pass, precision, SCENARIOS["multiplier"], "a strided depthwise layer")
    assert {"depthwise[strip=2]", "depthwise[strip=4]"} < set(names)
    for label, conv in (SCENARIOS | VOLUMES).items() if EXHAUSTIVE else ():
        check_conv(conv_pass, precision, conv, label)


@st.composite
def convolutions(draw):
    axes = []
    for _ in range(draw(st.integers(1, 2))):
        kernel, stride, dilation = (draw(st.integers(1, most)) for most in (4, 3, 3))
        padding = draw(st.tuples(st.integers(0, 4), st.integers(0, 4)))
        size = max(1, dilation * (kernel - 1) + 1 - sum(padding)) + draw(st.integers(0, 6))
        axes.append((size, kernel, stride, padding, dilation))
    size, *options = zip(*axes, strict=True)
    groups = draw(st.sampled_from([1, 1, 2, 3]))
    channels = [groups * draw(st.sampled_from([1, 3, 8, 20, 64])) for _ in range(2)]
    return problem(size, channels, *options, groups=groups, batch=draw(st.integers(1, 3)))


@settings(max_examples=600 if EXHAUSTIVE else 60)
@given(st.sampled_from(CONV_CASES), convolutions(), st.integers(0, 2**16))
def test_any_candidate_matches_float64_on_any_shape(case, conv, seed):
    conv_pass, precision = case
    operands = conv_operands(conv_pass, conv, precision)
    a, b, bias = map(to_device, operands)
    want = convolve(conv_pass, conv, *operands)
    out, shape = nans(want.shape, DTYPES[precision]), () if conv_pass == "forward" else want.shape
    keywords = {"bias": bias, "out": out, "tf32": precision == "tf32"}
    _, tunables, inputs = conv_call(conv_pass, a, b, shape, options_of(conv), **keywords)
    candidates = list(tunables._spec)
    np.random.default_rng(seed).shuffle(candidates)
    for tunable in candidates:
        with contextlib.suppress(Unsupported):
            tunable.fn(*inputs)
            break
    assert_close(to_host(out), want, precision, tunable.name)


@pytest.mark.parametrize("precision", DTYPES if EXHAUSTIVE else ["float16"])
def test_every_matmul_candidate_matches_float64(precision):
    for a_shape, b_shape in [((136, 200), (200, 40)), ((2, 1, 5, 19), (3, 19, 11))]:
        a, b = random(a_shape, precision), random(b_shape, precision, seed=1)
        want, on_device = a.astype(float) @ b.astype(float), (to_device(a), to_device(b))

        def call(on_device=on_device, shape=want.shape):
            out = nans(shape, DTYPES[precision])
            return ops.matmul(*on_device, out=out, tf32=precision == "tf32")

        names = check_each(call, want, precision, f"{a_shape} @ {b_shape}")
        assert methods(names) == methods_that_run(precision) | {"skinny"}
