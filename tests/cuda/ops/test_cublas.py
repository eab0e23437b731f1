"""What is asked of PyTorch and CuPy. With no GPU, host arrays take the same route."""

import sys
from types import SimpleNamespace

import numpy as np
import pytest

from rudatune import Unsupported, ops
from rudatune.kernels.tasks import MatmulTask, dense
from rudatune.ops.cuda.cublas import fuse_in_torch, multiply_in_cupy, multiply_in_torch
from rudatune.testing import each_candidate
from tests.answers import EPILOGUES, assert_close, finished, random

A, B = random((2, 5, 7), "float32"), random((7, 3), "float32")
WANT = A.astype(float) @ B.astype(float)


def task(dtype="float32", tf32=False):
    return SimpleNamespace(dtype=dtype, tf32=tf32)


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


def tensors(torch, dtype="float32"):
    arrays = A, B, np.full(WANT.shape, np.nan)
    return [torch.from_numpy(array.astype(dtype)) for array in arrays]


def test_pytorch_fills_out_and_records_no_graph(torch):
    a, b, out = tensors(torch)
    multiply_in_torch(a.requires_grad_(), b, out, task())
    assert_close(out.numpy(), WANT, "float32")
    assert out.grad_fn is None


def test_strict_float32_is_refused_while_pytorch_would_round_it(torch, request):
    request.addfinalizer(lambda: setattr(torch.backends.cuda.matmul, "allow_tf32", False))
    torch.backends.cuda.matmul.allow_tf32 = True
    a, b, out = tensors(torch)
    with pytest.raises(Unsupported, match="tf32=False"):
        multiply_in_torch(a, b, out, task())
    assert out.isnan().all()
    multiply_in_torch(a, b, out, task(tf32=True))
    assert_close(out.numpy(), WANT, "tf32")


@pytest.mark.parametrize("earlier", ["none", "ieee"])
def test_tf32_reaches_pytorch_and_its_flags_are_put_back(torch, monkeypatch, request, earlier):
    flags, seen = torch.backends.cuda.matmul, []
    request.addfinalizer(lambda: setattr(flags, "fp32_precision", "none"))
    flags.fp32_precision = earlier

    def note_the_flags(a, b, out):
        seen.append((flags.fp32_precision, flags.allow_tf32))
        if len(seen) == 3:
            raise MemoryError

    monkeypatch.setattr(torch, "matmul", note_the_flags)
    multiply_in_torch(*tensors(torch), task(tf32=True))
    multiply_in_torch(*tensors(torch), task())
    with pytest.raises(MemoryError):
        multiply_in_torch(*tensors(torch), task(tf32=True))
    assert seen == [("tf32", True), (earlier, False), ("tf32", True)]
    assert (flags.fp32_precision, torch.get_float32_matmul_precision()) == (earlier, "highest")


@pytest.mark.parametrize(("own", "later"), [("none", "tf32"), ("ieee", "ieee")])
def test_a_tf32_product_leaves_the_flag_inheriting_or_not(torch, request, own, later):
    flags = torch.backends.cuda.matmul
    request.addfinalizer(lambda: setattr(flags, "fp32_precision", "none"))
    flags.fp32_precision = own
    with torch.backends.flags(fp32_precision="ieee"):
        multiply_in_torch(*tensors(torch), task(tf32=True))
        assert flags.fp32_precision == "ieee"
    with torch.backends.flags(fp32_precision="tf32"):
        assert flags.fp32_precision == later


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_the_epilogue_follows_pytorchs_product_and_rounds_once(torch, dtype):
    a, b, bias, addend = (random(shape, dtype) for shape in [(5, 7), (7, 6), (6,), (5, 6)])
    layout = dense((5, 6), a.itemsize)
    for has_bias, residual, activation in EPILOGUES:
        sizes = {"batch": (), "m": 5, "n": 6, "k": 7, "a": layout, "b": layout, "out": layout}
        fused = MatmulTask(
            **sizes, dtype=dtype, tf32=False, activation=activation, in_place=residual == "in place"
        )
        out = torch.tensor(addend)
        given = {None: None, "apart": torch.tensor(addend), "in place": out}[residual]
        fuse_in_torch(
            torch.tensor(a),
            torch.tensor(b),
            (torch.tensor(bias) if has_bias else None, given),
            out,
            fused,
        )
        sums = a.astype(float) @ b.astype(float)
        want = finished(sums, bias if has_bias else None, addend if residual else None, activation)
        np.testing.assert_allclose(out.numpy(), want, np.finfo(dtype).eps / 2, 1e-5)


def test_a_split_sum_of_float16_is_added_in_float32_and_the_flag_is_put_back(torch, monkeypatch):
    flags, seen = torch.backends.cuda.matmul, []

    def note_the_flag(a, b, out):
        seen.append(flags.allow_fp16_reduced_precision_reduction)

    monkeypatch.setattr(torch, "matmul", note_the_flag)
    multiply_in_torch(*tensors(torch, "float16"), task("float16"))
    assert seen == [False]
    assert flags.allow_fp16_reduced_precision_reduction


@pytest.fixture
def cupy(monkeypatch):
    """The parts of CuPy that are used, on NumPy's arrays."""
    stream = SimpleNamespace(is_capturing=lambda: False)
    device = SimpleNamespace(compute_capability="90")
    cuda = SimpleNamespace(get_current_stream=lambda: stream, Device=lambda: device)
    monkeypatch.setitem(sys.modules, "cupy", SimpleNamespace(matmul=np.matmul, cuda=cuda))
    monkeypatch.delitem(sys.modules, "cupy._core._routines_linalg", raising=False)
    monkeypatch.delenv("CUPY_TF32", raising=False)
    return sys.modules["cupy"]


def test_tf32_reaches_cupy_from_sm_80_and_its_compute_type_is_put_back(cupy, monkeypatch):
    types, seen = {"float32": "default"}, []
    linalg = SimpleNamespace(
        get_compute_type=types.get, set_compute_type=types.__setitem__, COMPUTE_TYPE_TF32="tf32"
    )
    monkeypatch.setitem(sys.modules, "cupy._core._routines_linalg", linalg)
    cupy.matmul = lambda a, b, out: seen.append(types["float32"])
    for capability, tf32 in ("90", True), ("90", False), ("75", True):
        cupy.cuda.Device().compute_capability = capability
        multiply_in_cupy(A, B, None, task(tf32=tf32))
    assert seen == ["tf32", "default", "default"]
    types["float32"] = "tf32"
    with pytest.raises(Unsupported, match="tf32=False"):
        multiply_in_cupy(A, B, None, task())


def test_cupy_takes_bfloat16_matrices_but_no_batch_of_them(cupy):
    out = np.full(WANT.shape, np.nan, np.float32)
    multiply_in_cupy(A[0], B, out[0], task("bfloat16"))
    assert_close(out[0], WANT[0], "float32")
    with pytest.raises(Unsupported, match="two matrices"):
        multiply_in_cupy(A, B, out, task("bfloat16"))


def test_cupy_fills_out_unless_it_would_round_or_spoil_a_capture(cupy, monkeypatch):
    out = np.full(WANT.shape, np.nan, np.float32)
    multiply_in_cupy(A, B, out, task())
    assert_close(out, WANT, "float32")

    monkeypatch.setenv("CUPY_TF32", "1")
    with pytest.raises(Unsupported, match="CUPY_TF32"):
        multiply_in_cupy(A, B, out, task())
    cupy.cuda.get_current_stream().is_capturing = lambda: True
    with pytest.raises(Unsupported, match="captured"):
        multiply_in_cupy(A, B, out, task(tf32=True))


def test_on_a_gpu_cublas_and_every_kernel_take_pytorch_tensors(torch):
    if not torch.cuda.is_available():
        pytest.skip("cuBLAS needs a real GPU, and PyTorch built for it")
    a, b = torch.from_numpy(A).cuda(), torch.from_numpy(B).cuda()
    results = dict(each_candidate(lambda: ops.matmul(a, b)))
    assert "cublas" in results
    for name, got in results.items():
        assert_close(got.cpu().numpy(), WANT, "float32", name)
