"""The operations as a program calls them: tuned or untuned, on streams, in graphs."""

import logging

import numpy as np
import pytest
from cuda.bindings import driver
from numba import cuda

from rudatune import TuningError, Unsupported, configure, ops
from rudatune.devices.cuda_driver import checked
from rudatune.ops.convolution import conv_call
from rudatune.ops.cuda import candidates
from rudatune.ops.dispatch import TUNER
from rudatune.ops.matrix_product import matmul_call
from tests.answers import (
    SCENARIOS,
    assert_close,
    conv_operands,
    convolve,
    operand_shapes,
    problem,
    random,
)
from tests.cuda.kernels.running import PASSES, views_of
from tests.cuda.ops.arrays import (
    arch,
    nans,
    options_of,
    run_pass,
    to_device,
    to_host,
)

PRECISION = {"dgrad": "float16", "forward": "bfloat16", "wgrad": "float32"}
SMALL = problem((4, 3), (16, 64), (2, 1), padding=(1, 0), batch=1)
STEM = SCENARIOS["stem"]  # its three channels are repacked, so it needs a workspace


def dgrad_operands(conv):
    host = conv_operands("dgrad", conv, "float16")[:2]
    return [to_device(operand) for operand in host], convolve("dgrad", conv, *host)


def decision_for(conv, operands):
    return TUNER.lookup(*conv_call("dgrad", *operands, conv.input_shape, options_of(conv)))


@pytest.mark.slow
@pytest.mark.parametrize("conv_pass", PASSES)
def test_an_untuned_call_is_right_in_every_scenario(conv_pass):
    precision = PRECISION[conv_pass]
    with configure(mode="off"):
        for label, conv in SCENARIOS.items():
            operands = conv_operands(conv_pass, conv, precision)
            got = to_host(run_pass(conv_pass, conv, *map(to_device, operands)))
            assert_close(got, convolve(conv_pass, conv, *operands), precision, label)


def test_views_match_their_contiguous_copies():
    out_grad, weights, _ = conv_operands("dgrad", SMALL, "float16")
    with configure(mode="off"):
        want = to_host(run_pass("dgrad", SMALL, to_device(out_grad), to_device(weights)))
        for label, view in views_of(out_grad).items():
            got = run_pass("dgrad", SMALL, to_device(view), to_device(views_of(weights)[label]))
            np.testing.assert_array_equal(to_host(got), want, label)


def test_a_first_tuning_tries_eight_candidates_and_none_is_wrong(caplog):
    operands, want = dgrad_operands(SMALL)
    with caplog.at_level(logging.WARNING, "rudatune"):
        assert_close(to_host(run_pass("dgrad", SMALL, *operands)), want, "float16")
    decision = decision_for(SMALL, operands)
    assert [trial.status for trial in decision.trials] == ["ok"] * 8
    assert decision.winner != "fallback"
    assert not caplog.records


@pytest.mark.slow
def test_tensor_cores_pass_the_check_when_tf32_is_allowed():
    if arch() < 80:
        pytest.skip("tf32 needs sm_80")
    x, out_grad, _ = map(to_device, conv_operands("wgrad", SMALL, "tf32"))
    call = conv_call("wgrad", x, out_grad, SMALL.weight_shape, options_of(SMALL), tf32=True)
    trials = TUNER.tune(*call).trials
    assert {trial.status for trial in trials} == {"ok"}
    assert all("mma[" in trial.name for trial in trials if trial.name != "fallback")


@pytest.mark.slow
def test_a_tuned_matmul_is_right_and_says_why_cublas_stayed_out():
    a, b = random((4, 72), "float16"), random((72, 40), "float16")
    operands = to_device(a), to_device(b)
    assert_close(to_host(ops.matmul(*operands)), a.astype(float) @ b.astype(float), "float16")
    trials = {trial.name: trial for trial in TUNER.lookup(*matmul_call(*operands)).trials}
    assert "cublas" not in trials  # so it is still raced when a tensor comes
    with pytest.raises(Unsupported, match="numba does not offer cuBLAS"):
        ops.matmul(*operands, algorithm="cublas")
    assert "skinny[rows=4]" in trials
    assert {trial.status for trial in trials.values()} == {"ok"}


def test_an_empty_batch_and_an_empty_sum_tune_nothing():
    tunings, empty = TUNER.stats.tunings, problem((4, 4), (8, 8), 3, batch=0)
    x, weights, y = (cuda.device_array(s, np.float32) for s in operand_shapes("forward", empty))
    assert run_pass("forward", empty, x, weights).shape == y.shape
    assert run_pass("dgrad", empty, y, weights).shape == x.shape
    assert not to_host(run_pass("wgrad", empty, x, y, out=nans(weights.shape, np.float32))).any()
    a, b = cuda.device_array((3, 0), np.float32), cuda.device_array((0, 5), np.float32)
    assert not to_host(ops.matmul(a, b, out=nans((3, 5), np.float32))).any()
    assert TUNER.stats.tunings == tunings


def test_elements_at_odd_addresses_are_refused_before_a_kernel_could_fault():
    records = np.zeros((4, 4), [("tag", np.uint8), ("value", np.float32)])
    with configure(mode="off"), pytest.raises(TuningError, match="only at multiples of 4 bytes"):
        ops.matmul(to_device(records["value"]), to_device(np.ones((4, 4), np.float32)))


def test_a_warm_call_only_enqueues(emulated):
    operands, _ = dgrad_operands(STEM)
    out = nans(STEM.input_shape, np.float16)
    with configure(mode="off"):
        run_pass("dgrad", STEM, *operands, out=out)
        with emulated.counting() as counters:
            run_pass("dgrad", STEM, *operands, out=out)
    calls = counters.driver_calls
    assert counters.launches > 0
    assert not [name for name in calls if "Synchronize" in name or "Memcpy" in name]
    assert "cuMemAlloc" not in calls
    assert calls["cuMemAllocFromPoolAsync"] == calls["cuMemFreeAsync"] == 1


def test_a_device_with_no_memory_pools_takes_its_workspace_from_the_array_library(monkeypatch):
    monkeypatch.setitem(vars(candidates._launcher(0)), "_pool", None)
    conv = problem((5, 6), (3, 10), 3)  # a shape of its own, since plans are remembered
    operands, want = dgrad_operands(conv)
    with configure(mode="off"):
        assert_close(to_host(run_pass("dgrad", conv, *operands)), want, "float16")


def test_a_cold_key_in_a_graph_capture_runs_untuned_on_the_callers_stream():
    operands, want = dgrad_operands(STEM)
    out, stream = nans(STEM.input_shape, np.float16), cuda.stream()
    handle = int(stream.handle)
    mode = driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_GLOBAL
    checked(driver.cuStreamBeginCapture(handle, mode))
    try:
        run_pass("dgrad", STEM, *operands, out=out, stream=stream)
    finally:
        graph = checked(driver.cuStreamEndCapture(handle))
    assert np.isnan(to_host(out)).all()
    assert decision_for(STEM, operands) is None

    checked(driver.cuGraphLaunch(checked(driver.cuGraphInstantiate(graph, 0)), handle))
    assert_close(to_host(out), want, "float16")


def test_two_devices_of_one_model_share_a_tuning():
    if len(cuda.gpus) < 2 or cuda.gpus[0].name != cuda.gpus[1].name:
        pytest.skip("it needs two devices of one model")
    tunings = TUNER.stats.tunings
    for index in (0, 1):
        with cuda.gpus[index]:
            operands, want = dgrad_operands(SMALL)
        out = run_pass("dgrad", SMALL, *operands)  # with the first device's context current
        with cuda.gpus[index]:
            assert_close(to_host(out), want, "float16")
    assert TUNER.stats.tunings == tunings + 1
