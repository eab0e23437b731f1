"""A converted layer that PyTorch has won skips the tuner, for as long as that decision holds."""

import copy

import pytest
import threadpoolctl

import rudatune
from rudatune import ops
from rudatune.kernels.cpu import fallback
from rudatune.ops import torch_candidate
from rudatune.tuning.trial.runner import Runner
from tests.scripted import wait_until

torch = pytest.importorskip("torch")

from rudatune.torch import convert  # noqa: E402


@pytest.fixture
def times(warm_kernels, monkeypatch):
    """By family: the scripted time of a call. The others take a second."""
    seconds = {}

    def scripted(self, tunable, copies):
        return seconds.get(tunable.name.partition("[")[0], 1.0)

    monkeypatch.setattr(Runner, "_time_calls", scripted)
    with rudatune.configure(store="memory"), torch.no_grad():
        ops.TUNER.clear()
        yield seconds


@pytest.fixture
def tuners_calls(monkeypatch):
    calls, execute = [], ops.TUNER.execute

    def noting(*arguments, **options):
        calls.append(arguments)
        return execute(*arguments, **options)

    monkeypatch.setattr(ops.TUNER, "execute", noting)
    return calls


either_kind = pytest.mark.parametrize("kind", [torch.nn.Conv2d, torch.nn.ConvTranspose2d])


def layers(dtype=torch.float32, kind=torch.nn.Conv2d):
    plain = kind(16, 8, 1).to(dtype, memory_format=torch.channels_last)
    x = torch.randn(1, 16, 6, 6).to(dtype, memory_format=torch.channels_last)
    return plain, convert(copy.deepcopy(plain)), x


@either_kind
def test_it_skips_the_tuner_until_the_settings_change(kind, times, tuners_calls):
    times["torch"] = 1e-3
    plain, layer, x = layers(kind=kind)
    assert torch.allclose(layer(x), plain(x), atol=1e-6)
    assert all(torch.equal(layer(x), plain(x)) for _ in range(10))
    assert len(tuners_calls) == 1
    ops.TUNER.clear()
    with rudatune.configure(mode="strict"), pytest.raises(rudatune.NotTuned):
        layer(x)


@either_kind
@pytest.mark.parametrize("ours", [None, "forward", "dgrad", "wgrad"])
def test_in_training_pytorch_must_have_won_every_pass(kind, ours, times, tuners_calls, monkeypatch):
    def scripted(self, tunable, copies):
        is_ours = tuners_calls[-1][2][4].conv_pass == ours
        return 1e-3 if tunable.name.startswith("implicit_gemm" if is_ours else "torch") else 1.0

    monkeypatch.setattr(Runner, "_time_calls", scripted)
    plain, layer, x = layers(kind=kind)

    def gradients(module):
        with torch.enable_grad():
            y = module(x.requires_grad_())
            return torch.autograd.grad(y.square().sum(), [x, module.weight, module.bias])

    for _ in range(4):
        before = len(tuners_calls)
        torch.testing.assert_close(gradients(layer), gradients(plain), atol=1e-4, rtol=1e-4)
    assert len(tuners_calls) - before == (3 if ours else 0)


@either_kind
def test_a_16_bit_type_that_onednn_lacks_is_still_summed_in_float32(
    kind, times, tuners_calls, monkeypatch
):
    monkeypatch.setattr(torch_candidate, "onednn_takes", lambda dtype: False)
    torch_candidate._call_for.cache_clear()
    times["torch"] = 1e-3
    _, layer, x = layers(torch.float16, kind)
    for _ in range(3):
        layer(x)
    torch_candidate._call_for.cache_clear()
    assert len(tuners_calls) == 3


@either_kind
def test_a_close_rival_is_still_raced_again(kind, times, tuners_calls):
    times.update(torch=1e-6, implicit_gemm=2e-6)
    _, layer, x = layers(kind=kind)
    layer(x)
    times["torch"] = 8e-6

    def is_replaced():
        for _ in range(100):
            layer(x)
        return ops.TUNER.lookup(*tuners_calls[0]).winner.startswith("implicit_gemm")

    wait_until(is_replaced)


@either_kind
def test_a_layer_that_our_kernel_won_does_not(kind, times, tuners_calls):
    times["implicit_gemm"] = 1e-3
    plain, layer, x = layers(kind=kind)
    for _ in range(3):
        torch.testing.assert_close(layer(x), plain(x), check_stride=True)
    assert len(tuners_calls) == 3


@pytest.mark.parametrize(("saved", "winner"), [(0.5, "torch"), (2, "implicit_gemm")])
def test_a_16_bit_kernel_must_pay_for_its_conversions(
    saved, winner, times, tuners_calls, monkeypatch
):
    monkeypatch.setattr(torch_candidate, "onednn_takes", lambda dtype: True)
    times.update(torch=1e-3, implicit_gemm=1e-3 - saved * torch_candidate.CONVERSION_SECONDS)
    _, layer, x = layers(torch.bfloat16)
    layer(x)
    assert ops.TUNER.lookup(*tuners_calls[0]).winner.startswith(winner)


def test_beside_pytorchs_threads_blas_gets_one(monkeypatch):
    if torch.get_num_threads() < 2 or "openmp" not in str(threadpoolctl.threadpool_info()):
        pytest.skip("PyTorch runs on one thread here")
    counts, limit = [], fallback.blas_threads
    monkeypatch.setattr(fallback, "blas_threads", lambda n: counts.append(n) or limit(n))
    ops.matmul(torch.ones(4, 4), torch.ones(4, 4), algorithm="fallback")
    assert counts == [1]
