"""A call that is recorded into a CUDA graph must neither tune nor break the capture."""

import contextlib
import threading

import pytest
from cuda.bindings import driver
from numba import cuda

from rudatune import LocalTuner, TuningError
from rudatune.devices.cuda_driver import checked, primary_context
from tests.cuda.devices.kernels import adder, operands, set_of, times_added


@contextlib.contextmanager
def capturing(handle):
    """Yields a function that replays the graph once the block has ended."""

    def replay():
        checked(driver.cuGraphLaunch(checked(driver.cuGraphInstantiate(ended[1], 0)), handle))

    strictest = driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_GLOBAL
    with cuda.defer_cleanup():  # Numba may free old arrays at any moment
        checked(driver.cuStreamBeginCapture(handle, strictest))
        try:
            yield replay
        finally:
            ended = driver.cuStreamEndCapture(handle)
    checked(ended)


@pytest.fixture
def stream():
    adder()(*operands())  # Numba cannot load a kernel during a capture
    return cuda.stream()


def recording(ran, name, **options):
    return lambda x, y: ran.append(name) or adder(**options)(x, y)


@pytest.mark.parametrize("is_stream_given", [True, False])
def test_a_cold_key_runs_the_untuned_choice_and_stores_nothing(
    tuner, stream, cache_dir, is_stream_given
):
    ran, (x, y) = [], operands(stream=stream)
    tunables = set_of(slow=recording(ran, "slow", naps=5), quick=recording(ran, "quick"))
    tunables = tunables.with_reset(list)
    with capturing(int(stream.handle)) as replay:
        tuner.execute("cuda", tunables, (x, y), stream=stream if is_stream_given else None)
    assert ran == ["slow"]
    assert times_added(y) == 0
    replay()
    replay()
    assert times_added(y) == 2
    assert not list(cache_dir.rglob("*.json"))

    tuner.execute("cuda", tunables, (x, y))
    assert (tuner.stats.tunings, ran[-1]) == (1, "quick")


def test_a_tuned_key_captures_its_winner(tuner, stream):
    ran, (x, y) = [], operands(stream=stream)
    tunables = set_of(slow=recording(ran, "slow", naps=5), quick=recording(ran, "quick"))
    tuner.tune("cuda", tunables, (x, y))
    ran.clear()
    with capturing(int(stream.handle)) as replay:
        tuner.execute("cuda", tunables, (x, y))
    replay()
    assert (ran, times_added(y)) == (["quick"], 1)


def test_asking_to_tune_during_a_capture_is_an_error_that_spares_the_capture(tuner, stream):
    inputs = operands(stream=stream)
    with capturing(int(stream.handle)), pytest.raises(TuningError, match="captured into a graph"):
        tuner.tune("cuda", set_of(a=adder(), b=adder()), inputs)


def test_another_thread_may_tune_during_a_capture(tuner, stream):
    def tune():
        with primary_context(0):
            decisions.append(tuner.tune("cuda", set_of(a=adder(), b=adder()), inputs))

    captured = checked(driver.cuStreamCreate(driver.CUstream_flags.CU_STREAM_NON_BLOCKING))
    decisions, inputs, thread = [], operands(stream=stream), threading.Thread(target=tune)
    with capturing(captured):
        thread.start()
        thread.join()
    checked(driver.cuStreamDestroy(captured))
    assert [trial.status for trial in decisions[0].trials] == ["ok", "ok"]


def test_adaptive_times_calls_with_events_and_leaves_a_capture_whole(stream):
    ran, (x, y) = [], operands(stream=stream)
    tunables = set_of(slow=recording(ran, "slow", naps=5), quick=recording(ran, "quick"))
    tuner = LocalTuner("adapting", mode="adaptive", overhead=1e9)
    tuner.execute("cuda", tunables, (x, y))
    with capturing(int(stream.handle)) as replay:
        for _ in range(3):
            tuner.execute("cuda", tunables, (x, y))
    replay()
    assert (ran, times_added(y)) == (["slow"] * 4, 4)
    assert tuner._misses._modes["adaptive"].budget.credit <= 0  # no event has been read yet
    stream.synchronize()
    tuner.execute("cuda", tunables, (x, y))
    assert tuner._misses._modes["adaptive"].budget.credit > 0
