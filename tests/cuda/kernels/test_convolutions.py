import numpy as np
import pytest

from rudatune.errors import Unsupported
from rudatune.kernels.cuda.gemm.catalog import TILES
from tests.answers import (
    SCENARIOS,
    VOLUMES,
    assert_close,
    conv_operands,
    convolve,
    operand_shapes,
    problem,
)
from tests.cuda.kernels.machine_code import gpu
from tests.cuda.kernels.running import (
    EXHAUSTIVE,
    PASSES,
    conv_task,
    launcher,
    plan_for,
    require_arch,
    run_conv,
    slow_unless,
    variants,
    views_of,
)

NAMES = ("fallback", *TILES, "depthwise")
QUICK = ("fallback", "simple_async_mma", "simple_tma_wgmma")


def usual_precision(name):
    return "float16" if name.endswith("mma") else "float32"


def other_precisions():
    """Each pass takes its turn, so that every name meets every precision at a third of the cost."""
    seen = {(name, precision) for name, _, precision in variants(NAMES)}
    others = sorted(pair for pair in seen if pair[1] != usual_precision(pair[0]))
    for index, (name, precision) in enumerate(others):
        yield name, PASSES[index % 3], precision


CANDIDATES = [(name, conv_pass) for name in NAMES for conv_pass in PASSES]


# The quick tests run each method in dgrad, and one method in the other passes.
ONE_PASS_EACH = [
    slow_unless(conv_pass == "dgrad" or name in QUICK, name, conv_pass)
    for name, conv_pass in CANDIDATES
]


def suited(name, conv):
    """The direct kernels meet each scenario with one input channel in each group."""
    if name != "depthwise" or conv.groups == conv.in_channels:
        return conv
    channels = conv.in_channels, conv.in_channels
    options = conv.kernel, conv.stride, conv.padding, conv.dilation
    return problem(conv.in_spatial, channels, *options, groups=conv.in_channels, batch=conv.batch)


def may_refuse(name, conv_pass, conv):

    return "tma" in name and conv_pass != "wgrad" and conv.groups > 1 and conv.in_channels < 128


def check(name, conv_pass, precision, scenarios, **plan):
    require_arch(name, precision)
    for label, scenario in scenarios.items():
        conv = suited(name, scenario)
        given = conv_operands(conv_pass, conv, precision)
        if may_refuse(name, conv_pass, conv):
            with pytest.raises(Unsupported, match="next group"):
                run_conv(name, conv_pass, conv, precision, *given, **plan)
            continue
        got = run_conv(name, conv_pass, conv, precision, *given, **plan)
        want = convolve(conv_pass, conv, *given)
        assert_close(got, want, precision, label)
        assert not got[want == 0].any(), f"{label}: a position that no tap reaches is not zero"


def some(*labels):
    return {label: SCENARIOS[label] for label in labels}


@pytest.mark.parametrize(("name", "conv_pass"), ONE_PASS_EACH)
def test_every_candidate_matches_float64_in_every_scenario(name, conv_pass):
    check(name, conv_pass, usual_precision(name), SCENARIOS)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "conv_pass", "precision"), list(other_precisions()))
def test_every_candidate_matches_float64_in_its_other_precisions(name, conv_pass, precision):
    check(name, conv_pass, precision, some("dilated, uneven", "stem"))


@pytest.mark.parametrize(
    ("name", "conv_pass"),
    [
        (name, conv_pass)
        for name, conv_pass in CANDIDATES
        if EXHAUSTIVE or name in (*QUICK, "simple_tma_mma", "depthwise")
    ],
)
@pytest.mark.slow
def test_three_spatial_axes_match_float64(name, conv_pass):
    check(name, conv_pass, usual_precision(name), VOLUMES)


@pytest.mark.parametrize(("name", "conv_pass"), ONE_PASS_EACH)
def test_views_match_their_contiguous_copies(name, conv_pass):
    precision = usual_precision(name)
    require_arch(name, precision)
    conv = suited(name, problem((4, 3), (8, 16), 2, padding=1))
    a, b, bias = conv_operands(conv_pass, conv, precision)
    want = run_conv(name, conv_pass, conv, precision, a, b, bias)
    outs = views_of(np.full_like(want, np.nan))
    for label, out in outs.items():
        own_bias = None if bias is None else views_of(bias[None])[label][0]
        views = views_of(a)[label], views_of(b)[label], own_bias
        got = run_conv(name, conv_pass, conv, precision, *views, out=out)
        np.testing.assert_array_equal(got, want, label)

    a, b = np.broadcast_to(a[:1, :1], a.shape), np.broadcast_to(b[..., :1], b.shape)
    got = run_conv(name, conv_pass, conv, precision, a, b)
    assert_close(got, convolve(conv_pass, conv, a, b), precision, "broadcast")


@pytest.mark.parametrize("name", [slow_unless(name == "simple_async_mma", name) for name in NAMES])
def test_the_three_passes_are_adjoint(name):
    precision = usual_precision(name)
    require_arch(name, precision)
    conv, rng = suited(name, SCENARIOS["mixed strides"]), np.random.default_rng(0)
    x, weights, dy = (  # small whole numbers, so that the identity is exact
        rng.integers(-2, 3, shape).astype(precision) for shape in operand_shapes("forward", conv)
    )
    products = [
        np.vdot(run_conv(name, conv_pass, conv, precision, a, b).astype(float), other)
        for conv_pass, a, b, other in (
            ("forward", x, weights, dy),
            ("dgrad", dy, weights, x),
            ("wgrad", x, dy, weights),
        )
    ]
    assert products[0] == products[1] == products[2] != 0


@pytest.mark.parametrize(
    "name", [slow_unless(False, "simple_sync_fma"), "simple_sync_mma", "depthwise"]
)
def test_wgrad_sums_a_long_sum_in_parts_and_gives_the_same_bits_each_time(name):
    precision = usual_precision(name)
    conv = suited(name, problem((24, 24), (8, 8), 2, padding=1, batch=3))
    launches = plan_for(name, conv_task("wgrad", conv, precision)).launches
    assert launches[-1].variant.source().name == "unpack"
    x, dy, _ = conv_operands("wgrad", conv, precision)
    first, second = (run_conv(name, "wgrad", conv, precision, x, dy) for _ in range(2))
    assert_close(first, convolve("wgrad", conv, x, dy), precision)
    np.testing.assert_array_equal(first, second)


@pytest.mark.parametrize(
    ("name", "conv_pass"),
    [
        slow_unless(name in QUICK, name, conv_pass)
        for name in ("simple_sync_fma", "simple_async_mma", "simple_tma_mma", "simple_tma_wgmma")
        for conv_pass in ("forward", "dgrad")
    ],
)
def test_a_small_image_of_many_channels_splits_its_sum_and_adds_its_bias_once(name, conv_pass):
    precision = usual_precision(name)
    require_arch(name, precision)
    large = gpu(launcher().gpu.arch, multiprocessors=132)
    # The strided dgrad's phases have sums of different lengths.
    channels = (1024, 8) if conv_pass == "forward" else (8, 1024)
    conv = problem((4, 5), channels, 3, stride=2, padding=1, batch=1)
    launches = plan_for(name, conv_task(conv_pass, conv, precision), large).launches
    assert launches[-1].variant.source().name == "unpack"
    check(name, conv_pass, precision, {"split": conv}, gpu=large)


@pytest.mark.parametrize("name", ["simple_tma_wgmma", slow_unless(False, "simple_tma_mma")])
def test_in_wgrad_a_tma_copy_that_runs_into_the_next_group_leaks_nothing(name):
    require_arch(name, "float16")
    conv = SCENARIOS["two groups"]
    x, out_grad, _ = conv_operands("wgrad", conv, "float16")
    want = convolve("wgrad", conv, x, out_grad)
    x[..., 6:] = out_grad[..., 10:] = np.nan
    assert_close(run_conv(name, "wgrad", conv, "float16", x, out_grad)[:10], want[:10], "float16")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["simple_sync_mma", "simple_tma_mma", "simple_tma_wgmma"])
def test_a_nan_reaches_only_the_pixels_and_the_group_that_see_it(name):
    require_arch(name, "float16")
    conv = SCENARIOS["two wide groups"]
    x, weights, _ = conv_operands("forward", conv, "float16")
    x[1, 0, 0, 64] = np.nan
    got = run_conv(name, "forward", conv, "float16", x, weights)
    np.testing.assert_array_equal(np.isnan(got), np.isnan(convolve("forward", conv, x, weights)))
