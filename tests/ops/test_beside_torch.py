"""The operations in a PyTorch program: its odd tensors, its threads, and its own convolution."""

import json
import sys

import numpy as np
import pytest

import rudatune
from rudatune import ops
from rudatune.kernels.cpu.parallel import launch, partition
from rudatune.ops.convolution import conv_call
from tests.answers import SCENARIOS, convolve, operand_shapes, problem, random
from tests.ops.passes import PASSES, assert_close, run_pass

torch = pytest.importorskip("torch")

X, WEIGHTS = random((2, 9, 8, 16), "float32", 1), random((32, 1, 1, 16), "float32", 2)
TENSORS = torch.from_numpy(X), torch.from_numpy(WEIGHTS)


class Tagged(torch.Tensor):
    pass


class Wrapper(torch.Tensor):
    @classmethod
    def __torch_dispatch__(cls, *_, **__):
        raise NotImplementedError


def freed():
    tensor = torch.ones(9, 4)[5:]
    tensor.untyped_storage().resize_(0)
    return tensor


def fake():
    with torch._subclasses.FakeTensorMode():
        return torch.ones(4, 4)


@pytest.fixture
def set_torch_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


def test_lazy_negation_and_plain_subclasses_keep_their_values():
    negated, eye = torch.randn(4, 4, dtype=torch.complex64).conj().imag, torch.eye(4)
    assert negated.is_neg()
    for tensor in negated, negated.as_subclass(Tagged), torch.nn.Parameter(eye):
        assert torch.equal(ops.matmul(tensor, eye, algorithm="blas"), tensor @ eye)
    with pytest.raises(TypeError, match="out is a lazily negated"):
        ops.matmul(eye, eye, out=negated)


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: torch.Tensor._make_wrapper_subclass(Wrapper, (4, 4)), "a Wrapper"),
        (fake, "a FakeTensor"),
        (lambda: torch.ones(4, 4, device="meta"), "a tensor on the device meta"),
        (lambda: torch.eye(4).to_sparse(), "a sparse"),
        (lambda: torch._efficientzerotensor((4, 4)), "a tensor with no memory"),
        (freed, "a tensor with no memory"),
    ],
)
def test_a_tensor_whose_memory_is_not_its_value_is_refused(make, cause):
    eye = torch.eye(4)
    with pytest.raises(TypeError, match=f"b is {cause}"):
        ops.matmul(eye, make())
    with pytest.raises(TypeError, match=f"out is {cause}"):
        ops.matmul(eye, eye, out=make())


@pytest.mark.parametrize("transform", [torch.vmap, torch.func.functionalize])
def test_a_functorch_transform_is_refused(transform):
    with pytest.raises(TypeError, match="inside a functorch transform"):
        transform(lambda a: ops.matmul(a, a))(torch.ones(2, 4, 4))


@pytest.mark.parametrize("algorithm", ["fallback", "torch"])
def test_autograd_notices_a_write_to_out(algorithm):
    out = torch.ones(2, 9, 8, 32)
    address, loss = out.data_ptr(), (torch.ones(32, requires_grad=True) * out).sum()
    assert ops.conv_forward(*TENSORS, out=out, algorithm=algorithm).data_ptr() == address
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("conv_pass", PASSES)
def test_the_candidate_torch_is_right_in_every_scenario_also_under_autocast(conv_pass):
    uneven = problem((9, 14), (8, 6), 3, stride=2, padding=((0, 1), (2, 1)))
    for name, conv in {**SCENARIOS, "uneven": uneven}.items():
        a, b = (random(shape, "float32") for shape in operand_shapes(conv_pass, conv)[:2])
        tensors = [torch.tensor(each, requires_grad=True) for each in (a, b)]
        with torch.autocast("cpu"):
            got = run_pass(conv_pass, conv, *tensors, algorithm="torch")
        assert got.is_contiguous()
        assert_close(got.numpy(), convolve(conv_pass, conv, a, b), "float32", name)


@pytest.mark.parametrize("conv_pass", PASSES)
@pytest.mark.parametrize(
    ("conv", "cause"),
    [
        (problem((7, 1, 1), (8, 4), (2, 2, 1), (1, 1, 2), (0, 2, 1), (3, 1, 3), 2), "padding"),
        (problem((5, 2), (16, 16), 2, padding=1, dilation=3), "padding"),
        (problem((5, 3), (1, 1), 4, stride=(1, 3), padding=(3, 1), dilation=(3, 1)), "one channel"),
    ],
)
def test_the_candidate_torch_refuses_shapes_that_onednn_fails_on(conv_pass, conv, cause):
    tensors = [torch.ones(shape) for shape in operand_shapes(conv_pass, conv)[:2]]
    with pytest.raises(rudatune.Unsupported, match=cause):
        run_pass(conv_pass, conv, *tensors, algorithm="torch")


@pytest.mark.parametrize(("own", "later"), [("none", "ieee"), ("tf32", "tf32"), ("bf16", "bf16")])
def test_the_candidate_torch_leaves_a_precision_flag_inheriting_or_not(own, later, monkeypatch):
    flags, seen, convolution = torch.backends.mkldnn.conv, [], torch.convolution
    monkeypatch.setattr(
        torch, "convolution", lambda *a: (seen.append(flags.fp32_precision), convolution(*a))[1]
    )
    try:
        flags.fp32_precision = own
        with torch.backends.flags(fp32_precision="tf32"):
            ops.conv_forward(*TENSORS, algorithm="torch")
            assert torch.backends.fp32_precision == "tf32"
        with torch.backends.flags(fp32_precision="ieee"):
            assert (seen, flags.fp32_precision) == (["ieee"], later)
    finally:
        flags.fp32_precision = "none"


def test_a_decision_that_could_not_try_torch_stands_only_until_tensors_may_tune():
    def tunings_in(mode, operands):
        before = ops.TUNER.stats.tunings
        with rudatune.configure(mode=mode, threads=1, workers=1):
            ops.conv_forward(*operands)
            trials = ops.TUNER.lookup(*conv_call("forward", *operands)).trials
        return ops.TUNER.stats.tunings - before, "torch" in [trial.name for trial in trials]

    assert tunings_in("tune", (X, WEIGHTS)) == (1, False)
    assert tunings_in("strict", TENSORS) == (0, False)
    assert tunings_in("tune", TENSORS) == (1, True)
    assert tunings_in("tune", (X, WEIGHTS)) == (0, False)
    assert tunings_in("tune", TENSORS) == (0, True)


def test_results_on_tensors_belong_to_the_thread_count_of_pytorch(set_torch_threads, tmp_path):
    for count in 1, 3:
        set_torch_threads(count)
        ops.TUNER.pin(*conv_call("forward", *TENSORS), "fallback")
    with rudatune.configure(threads=5):
        ops.TUNER.pin(*conv_call("forward", *TENSORS), "fallback")
    ops.TUNER.export(tmp_path / "tuned.json")
    text = json.dumps(json.loads((tmp_path / "tuned.json").read_text()))
    assert all(count in text for count in (", 1 thread", ", 3 threads", ", 5 threads"))


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere PyTorch may not use OpenMP")
@pytest.mark.parametrize("count", [2, 5])
def test_kernels_run_on_the_threads_of_pytorch(count, set_torch_threads, monkeypatch):
    launched, run = [], launch.Launch.__call__
    monkeypatch.setattr(partition, "WORK_PER_THREAD", 1)
    monkeypatch.setattr(launch.Launch, "__call__", lambda *a: (launched.append(a[0]), run(*a)))
    set_torch_threads(count)
    got = ops.conv_forward(*TENSORS, algorithm="implicit_gemm")
    assert np.allclose(got, X @ WEIGHTS[:, 0, 0].T, atol=1e-4)
    words = launched[0]._keep_alive[0]
    assert (words[launch.pool.THREADS], words[launch.pool.POOL]) == (count, 0)
    assert words[launch.pool.PARALLEL]


@pytest.mark.slow
def test_a_child_forked_after_pytorch_used_its_threads_still_tunes(scripts):
    source = """
    import os, signal, sys, torch
    from rudatune import configure, ops

    torch.set_num_threads(2)
    configure(workers=1)
    x, weights = torch.ones(4, 40, 40, 64), torch.ones(64, 1, 1, 64)
    ops.conv_forward(x, weights, algorithm="torch")
    print("numba" in sys.modules, flush=True)
    ops.conv_forward(x, weights, algorithm="implicit_gemm")
    if os.fork() == 0:
        signal.alarm(200)
        os._exit(int((ops.conv_forward(x, weights).numpy() != 64).any()))
    print(os.wait()[1])
    """
    assert scripts.run(source).split() == ["False", "0"]
