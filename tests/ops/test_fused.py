"""The epilogue and packed weights on the CPU, with every candidate against float64."""

import copy
import functools
import pickle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import rudatune
from rudatune import ops
from rudatune.kernels.cpu import staging
from rudatune.kernels.cpu.parallel import launch, partition
from rudatune.ops.convolution import conv_call
from rudatune.ops.matrix_product import matmul_call
from rudatune.testing import each_candidate
from tests.answers import EPILOGUES, FEW_EPILOGUES, convolve, finished, problem, random
from tests.ops.passes import BOUNDS, VIEWS, fenced, options_of
from tests.ops.test_convolution_candidates import PROBLEMS, problems

FORWARD = [
    *("ragged tiles", "stem", "two groups", "pointwise, deep", "winograd, ragged channels"),
    *("winograd, deep", "winograd, groups", "winograd, many tiles", "winograd, volume"),
    *("winograd, along planes", "wide depthwise", "groups of 4", "depthwise times 3"),
    *("one channel into ragged vectors", "narrow output"),
]


def check(run, a, b, sums, epilogues, view=fenced, residual_view=None):
    """`run` takes the operands, the epilogue and `out`. Returns the families that ran."""
    dtype, families = a.dtype.name, set()
    addend = (residual_view or view)(random(sums.shape, dtype, 4))
    for (has_bias, residual, activation), weights in (
        (e, w) for e in epilogues for w in (b, ops.pack(b))
    ):
        bias = view(random(sums.shape[-1:], dtype, 3)) if has_bias else None
        want = finished(sums, bias, addend if residual else None, activation)

        def call(weights=weights, residual=residual, bias=bias, activation=activation):
            out = view(np.full(sums.shape, np.nan, a.dtype))
            if residual == "in place":
                out[...] = addend
            given = {None: None, "apart": addend, "in place": out}[residual]
            return run(a, weights, bias=bias, residual=given, activation=activation, out=out)

        # Rounded once, a 16-bit result is off by its own rounding step and by float32's errors.
        own, shared = (BOUNDS[dtype], BOUNDS["float32"]) if "16" in dtype else (0, BOUNDS[dtype])
        allowed = own * np.abs(want) + shared * max(np.abs(sums).max(), 1)
        for name, got in each_candidate(call):
            is_close = np.abs(got.astype(np.float64) - want) <= allowed
            assert is_close.all(), (name, has_bias, residual, activation, weights is not b)
            families.add(name.partition("[")[0])
    return families


def check_conv(conv, epilogues, dtype="float32", view=fenced, **views):
    x = view(random(conv.input_shape, dtype, 1))
    scale = 4 / np.sqrt(np.prod(conv.weight_shape[1:]))  # so that sums lie around both clamps
    weights = view((random(conv.weight_shape, "float64", 2) * scale).astype(x.dtype))
    run = functools.partial(ops.conv_forward, options=options_of(conv))
    return check(run, x, weights, convolve("forward", conv, x, weights), epilogues, view, **views)


def check_matmul(a_shape, b_shape, epilogues, dtype="float32", view=fenced, **views):
    a = view(random(a_shape, dtype, 1))
    b = view((random(b_shape, "float64", 2) * 4 / np.sqrt(b_shape[-2])).astype(a.dtype))
    return check(ops.matmul, a, b, a.astype(float) @ b.astype(float), epilogues, view, **views)


def test_every_convolution_candidate_takes_every_epilogue():
    families = set()
    for name in (
        "winograd, groups",
        "stem",
        "one channel into ragged vectors",
        "wide depthwise",
        "narrow output",
    ):
        families |= check_conv(PROBLEMS[name], EPILOGUES)
    pointwise = problem((3, 7), (5, 9), 1)
    families |= check_conv(pointwise, EPILOGUES, view=channels_first)
    assert families == set(ops.algorithms("forward", "cpu")) - {"torch"}


def channels_first(array):
    return np.moveaxis(
        fenced(np.moveaxis(array, -1, min(array.ndim - 1, 1))), min(array.ndim - 1, 1), -1
    )


@pytest.mark.parametrize("name", FORWARD)
def test_every_convolution_candidate_fuses_on_several_threads(name, monkeypatch):
    monkeypatch.setattr(partition, "WORK_PER_THREAD", 1)
    with rudatune.configure(threads=3):
        assert len(check_conv(PROBLEMS[name], FEW_EPILOGUES)) > 1


@settings(max_examples=25)
@given(problems(), st.sampled_from(EPILOGUES), st.sampled_from([fenced, channels_first]))
def test_every_convolution_candidate_fuses_on_any_shape(conv, epilogue, view):
    assert len(check_conv(conv, [epilogue], view=view)) > 1


@pytest.mark.parametrize("dtype", ["float64", "float16", "bfloat16"])
def test_every_candidate_rounds_once_in_every_dtype(dtype, monkeypatch):
    monkeypatch.setattr(staging, "CHUNK_BYTES", 1)  # an image at a time
    for name in "winograd, stride 2", "wide depthwise, strided", "stem", "narrow output":
        assert len(check_conv(PROBLEMS[name], FEW_EPILOGUES, dtype)) > 1
    assert "gemm" in check_matmul((3, 77), (77, 48), FEW_EPILOGUES, dtype)


@pytest.mark.parametrize("view", ["transposed", "sliced", "reversed", "odd offset"])
def test_the_residual_and_the_result_may_have_any_strides(view):
    for views in {"view": VIEWS[view]}, {"residual_view": VIEWS[view]}:
        assert "winograd" in check_conv(problem((5, 6), (16, 19), 3), FEW_EPILOGUES[:2], **views)
        assert "gemm" in check_matmul((2, 5, 19), (19, 32), FEW_EPILOGUES[:2], **views)


def test_every_matmul_candidate_takes_every_epilogue():
    assert check_matmul((3, 70), (70, 80), EPILOGUES) == set(ops.algorithms("matmul", "cpu"))
    for shapes in [(80, 1200), (1200, 3)], [(2, 1, 7, 20), (3, 20, 16)], [(4, 7, 20), (20, 100)]:
        assert "gemm" in check_matmul(*shapes, FEW_EPILOGUES)


def test_a_split_sum_gets_its_epilogue_once(monkeypatch):
    splits, add = [], launch.PartialSums.__call__
    monkeypatch.setattr(launch.PartialSums, "__call__", lambda *a: (splits.append(1), add(*a)))
    monkeypatch.setattr(partition, "WORK_PER_THREAD", 1)
    with rudatune.configure(threads=3):
        assert "streamed" in check_matmul((2, 5000), (5000, 16), FEW_EPILOGUES)
    assert splits


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("activation", ["relu", "relu6", "silu"])
def test_activations_are_right_at_the_extremes(activation, dtype):
    values = [np.nan, np.inf, 1e30, -1e30, 800, -800, 88.5, -88.5, 30, -30, 6.5, 0, 1e-20, -0.3]
    a = np.array(values, dtype)[:, None]
    with np.errstate(over="ignore"):
        want = (
            a / (1 + np.exp(-a.astype(float)))
            if activation == "silu"
            else finished(a, None, None, activation)
        )
    for name, got in each_candidate(
        lambda: ops.matmul(a, np.ones((1, 1), dtype), activation=activation)
    ):
        np.testing.assert_allclose(got, want, 8 * np.finfo(dtype).eps, 1e-36, err_msg=name)


def test_a_sum_over_nothing_still_has_its_epilogue():
    got = ops.matmul(np.ones((2, 0)), np.ones((0, 2)), bias=np.array([-1.0, 7]), activation="relu6")
    assert got.tolist() == [[0, 6]] * 2


def test_bad_epilogues_are_named():
    a, memory = np.ones((4, 4)), np.zeros((5, 4))
    for run in ops.matmul, lambda a, b, **more: ops.conv_forward(a[:, None], b[:, None], **more):
        shape = run(a, a, algorithm="fallback").shape
        out, shifted = memory[:4].reshape(shape), memory[1:].reshape(shape)
        for arguments, cause in [
            ({"residual": np.ones(4)}, r"residual has shape \(4,\)"),
            ({"residual": shifted, "out": out}, "out overlaps residual"),
            ({"residual": out.swapaxes(0, -1), "out": out}, "out overlaps residual"),
            ({"bias": np.ones(3)}, r"bias has shape \(3,\)"),
            ({"activation": "gelu"}, "'relu', 'relu6', 'silu', not 'gelu'"),
            ({"activation": ["relu"]}, "activation must be"),
        ]:
            with pytest.raises(ValueError, match=cause):
                run(a, a, **arguments)
        with pytest.raises(TypeError, match="residual is float32"):
            run(a, a, residual=np.ones(shape, np.float32))


def test_only_calls_with_the_new_arguments_have_new_keys():
    def key(call):
        return call.tunables._spec.key_fn(*call.inputs)

    x, a = np.ones((1, 4, 4)), np.ones((4, 4))
    plain = key(conv_call("forward", x, x, bias=x[0, 0, :1])), key(matmul_call(a, a))
    assert list(map(len, plain)) == [15, 12]
    fused = [
        matmul_call(a, ops.pack(a)),
        matmul_call(a, a, activation="relu"),
        matmul_call(a, a, residual=a),
    ]
    assert len({plain[1], *map(key, fused)}) == 4


def test_packed_weights_are_a_snapshot_that_can_be_copied():
    a, b = random((5, 40), "float32"), random((24, 40), "float32").T
    want, packed = a @ b, ops.pack(b)
    b[...] = 0
    assert (packed.shape, packed.dtype, ops.pack(packed)) == ((40, 24), np.float32, packed)
    for algorithm in (
        "gemm[rows=8,vectors=1,swap=False]",
        "blas",
        "gemm",
    ):  # each makes its form from the last one's
        for each in packed, copy.deepcopy(packed), pickle.loads(pickle.dumps(packed)):
            assert np.allclose(ops.matmul(a, each, algorithm=algorithm), want, atol=1e-4)
    with pytest.raises(TypeError, match="a must be an array"):
        ops.matmul(packed, a)


def test_packed_weights_serve_dgrad_too():
    grad, weights = random((1, 5, 4), "float32"), random((4, 3, 2), "float32")
    got, want = (
        ops.conv_dgrad(grad, each, (1, 7, 2), algorithm="fallback")
        for each in (ops.pack(weights), weights)
    )
    assert np.array_equal(got, want)


def test_after_tuning_only_the_winners_form_is_kept_and_no_call_packs_again(monkeypatch):
    conv = problem((8, 8), (32, 64), 3, batch=1)
    x, weights = random(conv.input_shape, "float32"), random(conv.weight_shape, "float32")
    packed = ops.pack(weights)
    with rudatune.configure(workers=1):
        first = ops.conv_forward(x, packed, activation="relu")
        assert sum(array.nbytes for array, _ in packed._forms.values()) == weights.nbytes
        monkeypatch.setattr(type(packed), "_add", None)
        assert np.array_equal(ops.conv_forward(x, packed, activation="relu"), first)
    assert np.allclose(first, convolve("forward", conv, x, weights).clip(0), atol=1e-3)


def test_a_tuned_call_in_place_adds_its_residual_once():
    a, b, out = (random((40, 40), "float32", seed) for seed in range(3))
    want = a @ b + out
    with rudatune.configure(workers=1):
        assert ops.matmul(a, b, residual=out, out=out) is out
    assert np.allclose(out, want, atol=1e-4)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_candidate_torch_takes_every_epilogue(dtype):
    torch = pytest.importorskip("torch")

    def tensor(array):
        return (
            None
            if array is None
            else torch.tensor(array.astype(np.float32)).to(getattr(torch, dtype))
        )

    def run(x, weights, bias, residual, activation, out):
        given = (
            tensor(weights)
            if isinstance(weights, np.ndarray)
            else ops.pack(tensor(weights.plain()))
        )
        result = tensor(out) if residual is out else None
        addend = result if residual is out else tensor(residual)
        got = ops.conv_forward(
            tensor(x), given, bias=tensor(bias), residual=addend, activation=activation, out=result
        )
        return got.float().numpy()

    conv = problem((4, 5), (8, 8), 2)
    x, weights = random(conv.input_shape, dtype), random(conv.weight_shape, dtype)
    assert "torch" in check(run, x, weights, convolve("forward", conv, x, weights), EPILOGUES)
