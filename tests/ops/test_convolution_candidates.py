"""Every CPU candidate of every pass, against float64."""

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import rudatune
from rudatune.kernels.cpu import staging
from rudatune.kernels.cpu.depthwise import multiplier
from rudatune.kernels.cpu.few_channels import lines
from rudatune.kernels.cpu.gemm import product
from rudatune.kernels.cpu.parallel import partition
from rudatune.kernels.cpu.winograd import plans
from rudatune.ops.cpu import candidates
from rudatune.testing import each_candidate
from tests.answers import SCENARIOS, VOLUMES, operand_shapes, problem, random
from tests.ops.passes import PASSES, VIEWS, check_every_candidate, run_pass

pytestmark = pytest.mark.parametrize("conv_pass", PASSES)

PROBLEMS = {
    **SCENARIOS,
    **VOLUMES,
    "winograd, ragged channels": problem((9, 14), (83, 69), 3, padding=((0, 1), (2, 1))),
    "winograd, many tiles": problem((30, 30), (16, 32), 3, padding=1, batch=3),
    "winograd, deep": problem((5, 5), (272, 144), 3, padding=1),
    "winograd, stride 2": problem((13, 12), (32, 16), 3, stride=2, padding=1),
    "winograd, 5 by 1": problem((9, 9), (16, 16), (5, 1), padding=(2, 0)),
    "winograd, groups": problem((6, 7), (32, 64), 3, padding=1, groups=2),
    "pointwise, deep": problem((5, 3), (1100, 300), 1),
    "pointwise, strided": problem((9, 8), (24, 40), 1, stride=2),
    "many pixels": problem((50, 41), (5, 7), 3, padding=1),
    "wide depthwise": problem((9, 12), (75, 75), 3, padding=1, groups=75),
    "wide depthwise, strided": problem((11, 21), (40, 40), 3, stride=2, padding=1, groups=40),
    "depthwise 5": problem((9, 17), (48, 48), 5, padding=2, groups=48),
    "groups of 2": problem((6, 7), (22, 22), 3, stride=2, padding=1, groups=11),
    "groups of 4": problem((6, 7), (36, 36), 3, padding=1, groups=9),
    "groups of 8": problem((6, 7), (24, 24), 3, stride=2, padding=1, groups=3),
    "few channels out": problem((7, 9), (20, 3), 3, stride=(2, 1), padding=1),
    "long depthwise row": problem((2, 900), (9, 9), 3, stride=(1, 2), padding=1, groups=9),
    "depthwise times 2": problem((7, 9), (20, 40), 3, padding=1, groups=20, batch=3),
    "depthwise times 3": problem((7, 9), (9, 27), 3, stride=2, padding=1, groups=9),
    # Where a name promises a family, its channels are whole vectors of every width.
    "narrow input": problem((9, 14), (1, 48), 3, padding=((0, 2), (1, 1))),
    "one channel into ragged vectors": problem((9, 14), (1, 42), 3, padding=1),
    "narrow input, long line": problem((900,), (2, 512), 10, stride=5, batch=1),
    "narrow input, volume": problem((4, 5, 7), (3, 16), 3, (2, 1, 2), 1, (1, 2, 1)),
    "narrow output": problem((9, 14), (48, 3), (3, 2), padding=((3, 0), (0, 1)), dilation=(1, 2)),
    "narrow output, pointwise": problem((9, 7), (64, 2), 1),
    "one long dot product": problem((5, 4), (470, 1), 3, padding=1),
    "winograd, volume": problem((4, 7, 6), (16, 32), 3, padding=1),
    "winograd, strided planes": problem((8, 5, 6), (16, 16), 3, (3, 1, 1), (3, 1, 1), (2, 1, 1)),
    "winograd, along planes": problem((7, 3, 2), (16, 16), (3, 1, 1), padding=(1, 0, 0)),
    "patches": problem((8, 12), (3, 20), 4, stride=4),
}
ONE_OF_EACH = ["ragged tiles", "winograd, stride 2", "stem", "wide depthwise, strided"]
ONE_OF_EACH += ["depthwise times 3", "narrow output", "winograd, volume"]


@st.composite
def problems(draw):
    axes = draw(st.integers(1, 3))

    def per_axis(values):
        return tuple(draw(values) for _ in range(axes))

    groups = draw(st.sampled_from([1, 1, 2, 3, 19]))
    widths = st.integers(1, 4 if groups > 3 else 37)
    c_in = draw(widths)
    c_out = draw(st.just(c_in) | widths)
    conv = problem(
        per_axis(st.integers(1, [40, 12, 6][axes - 1])),
        (groups * c_in, groups * c_out),
        kernel=per_axis(st.integers(1, 4)),
        stride=per_axis(st.integers(1, 3)),
        padding=per_axis(st.tuples(st.integers(0, 3), st.integers(0, 3))),
        dilation=per_axis(st.sampled_from([1, 1, 1, 2, 3])),
        groups=groups,
        batch=draw(st.integers(1, 3)),
    )
    assume(min(conv.out_spatial) >= 1)
    return conv


@pytest.mark.parametrize("name", PROBLEMS)
def test_every_candidate_matches_float64(conv_pass, name):
    families = {each.partition("[")[0] for each in check_every_candidate(conv_pass, PROBLEMS[name])}
    assert "implicit_gemm" in families
    if name.startswith("winograd") and (conv_pass != "wgrad" or "ragged" not in name):
        assert "winograd" in families
    if "depthwise" in name or name in ("groups of 2", "groups of 4"):
        assert "depthwise" in families
    if name.startswith("narrow") and conv_pass != ("dgrad" if "input" in name else "forward"):
        assert "few_channels" in families
    if conv_pass == "forward" and ("narrow output" in name or "dot product" in name):
        assert "dot_products" in families
    if conv_pass == "dgrad":
        assert {"gemm_col2im", "blas_col2im"} <= families


@settings(max_examples=40)
@given(conv=problems())
def test_every_candidate_matches_float64_on_any_shape(conv_pass, conv):
    assert len(check_every_candidate(conv_pass, conv)) > 1


@pytest.mark.parametrize("dtype", ["float64", "float16", "bfloat16"])
@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_every_candidate_takes_every_dtype(conv_pass, name, dtype):
    assert len(check_every_candidate(conv_pass, PROBLEMS[name], dtype)) > 1


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_every_candidate_takes_any_view(conv_pass, name, view):
    assert len(check_every_candidate(conv_pass, PROBLEMS[name], view=VIEWS[view])) > 1


@pytest.mark.parametrize("count", [2, 3, 8])
def test_threads_share_any_problem(conv_pass, count, monkeypatch):
    monkeypatch.setattr(partition, "WORK_PER_THREAD", 1)
    with rudatune.configure(threads=count):
        for conv in PROBLEMS.values():
            assert len(check_every_candidate(conv_pass, conv)) > 1


@pytest.mark.parametrize("vector_bytes", [16, 32, 64])
@pytest.mark.slow
def test_every_candidate_is_right_with_other_processors_vectors(
    conv_pass, vector_bytes, monkeypatch
):
    if vector_bytes == candidates.vector_unit()[0]:
        pytest.skip("the other tests run with this width")
    # LLVM splits or narrows them to what this processor has.
    host = candidates.current_host()._replace(vector_bytes=vector_bytes, registers=32)
    monkeypatch.setattr(candidates, "current_host", lambda: host)
    for name in (
        "winograd, groups",
        "ragged tiles",
        "stem",
        "wide depthwise",
        "groups of 4",
        *ONE_OF_EACH[4:],
    ):
        assert len(check_every_candidate(conv_pass, PROBLEMS[name])) > 1


def test_long_sums_and_large_batches_go_in_parts(conv_pass, monkeypatch):
    monkeypatch.setattr(staging, "CHUNK_BYTES", 20_000)
    monkeypatch.setattr(product, "MAX_CHAIN", 1)
    monkeypatch.setattr(plans, "MAX_CHAIN", 1)
    monkeypatch.setattr(lines, "MAX_CHAIN", 1)
    monkeypatch.setattr(multiplier, "MAX_BUFFER_BYTES", 5000)
    assert "depthwise" in check_every_candidate(
        conv_pass, problem((5, 6), (8, 16), 3, groups=8, batch=5)
    )
    assert len(check_every_candidate(conv_pass, problem((6, 6), (1, 16), 3))) > 1
    for dtype, size in (("float16", 8), ("float32", 26)):
        conv = problem((size, size), (16, 16), 3, padding=1, batch=5)
        assert len(check_every_candidate(conv_pass, conv, dtype)) > 1
    assert len(check_every_candidate(conv_pass, conv, view=VIEWS["transposed"])) > 1


def test_every_candidate_gives_the_same_bits_on_every_run(conv_pass):
    for groups in (1, 32):
        conv = problem((40, 40), (32, 32), 3, padding=1, groups=groups, batch=8)
        a, b = (random(shape, "float32") for shape in operand_shapes(conv_pass, conv)[:2])
        with rudatune.configure(threads=4):
            runs = [
                dict(each_candidate(lambda c=conv, a=a, b=b: run_pass(conv_pass, c, a, b)))
                for _ in range(3)
            ]
        for name, first in runs[0].items():
            assert all(np.array_equal(first, run[name]) for run in runs), name
