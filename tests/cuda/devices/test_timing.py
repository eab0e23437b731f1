"""Events on the caller's stream, with the host's time kept out and the cache cold."""

import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
from cuda.bindings import driver
from cuda.core import Program, ProgramOptions
from numba import cuda

from rudatune import get_device
from rudatune.devices import gpu_stopwatch
from rudatune.devices.cuda import delay, stopwatch
from rudatune.devices.cuda_driver import checked, primary_context
from tests.cuda.devices.kernels import adder, operands, set_of, times_added


@pytest.fixture
def independent_stream():
    """One that does not take turns with the default stream."""
    cuda.current_context()
    handle = checked(driver.cuStreamCreate(driver.CUstream_flags.CU_STREAM_NON_BLOCKING))
    yield cuda.external_stream(int(handle))
    cuda.synchronize()
    checked(driver.cuStreamDestroy(handle))


@pytest.fixture
def enqueued(monkeypatch):
    """What a stopwatch puts on streams, in order, as `(what, stream, amount)`."""
    log = []

    def spy(owner, name, entry):
        real = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *args: log.append(entry(*args)) or real(*args))

    spy(stopwatch, "delay", lambda _, stream, seconds: ("delay", stream, seconds))
    spy(driver, "cuEventRecord", lambda _, stream: ("event", stream, None))
    spy(driver, "cuMemsetD8Async", lambda _, __, size, stream: ("flush", stream, size))
    return log


def open_stopwatch(stream=None, cold_cache=None):
    return get_device("cuda")._backend.stopwatch(stream, (), cold_cache)


def test_the_faster_kernel_wins_though_its_launch_takes_the_host_longer(emulated, tuner):
    def slow_to_launch(x, y):
        time.sleep(0.001)
        adder()(x, y)

    decision = tuner.tune("cuda", set_of(napping=adder(naps=10), quick=slow_to_launch), operands())
    seconds = {trial.name: trial.seconds for trial in decision.trials}
    assert decision.winner == "quick"
    assert seconds["napping"] - seconds["quick"] == pytest.approx(200e-6, rel=0.05)


@pytest.mark.parametrize("given_as", ["object", "handle", "the arrays' own"])
def test_the_clock_is_on_the_callers_stream(tuner, independent_stream, enqueued, given_as):
    stream, handle = independent_stream, int(independent_stream.handle)
    x, y = operands(stream=stream if given_as == "the arrays' own" else 0)
    tunables = set_of(slow=adder(naps=20, stream=stream), quick=adder(stream=stream))
    argument = {"object": stream, "handle": handle}.get(given_as)
    tuner.execute("cuda", tunables, (x, y), stream=argument)
    assert {on for _, on, _ in enqueued} == {handle}
    assert tuner.lookup("cuda", tunables, (x, y)).winner == "quick"
    assert times_added(y) == 1


@pytest.mark.parametrize("synchronises", [False, True])
@pytest.mark.parametrize("side", ["blocking", "independent", "new", "blocking, from a thread"])
def test_work_on_another_stream_is_timed(emulated, tuner, independent_stream, side, synchronises):
    kept = independent_stream if side == "independent" else cuda.stream()

    def elsewhere(x, y):
        stream = cuda.stream() if side == "new" else kept
        adder(naps=5, stream=stream)(x, y)
        if synchronises:
            stream.synchronize()

    def tune():
        tunables = set_of(here=adder(naps=2), elsewhere=elsewhere)
        return tuner.tune("cuda", tunables, operands(stream=cuda.stream()), preset="fast")

    with ThreadPoolExecutor(1) as pool:
        decision = pool.submit(tune).result() if "thread" in side else tune()
    seconds = {trial.name: trial.seconds for trial in decision.trials}
    assert seconds["elsewhere"] - seconds["here"] == pytest.approx(60e-6, rel=0.05)


def test_earlier_work_on_another_stream_is_not_charged_to_the_call(emulated, independent_stream):
    x, y = operands()
    with open_stopwatch() as watch:
        alone = watch.time(lambda: adder()(x, y))
        with primary_context(0):
            delay.delay(0, int(independent_stream.handle), 0.1)
        assert watch.time(lambda: adder()(x, y)) == pytest.approx(alone, rel=0.01)


def test_the_flush_buffer_is_pytorchs_once_that_holds_memory(emulated, monkeypatch, enqueued):
    torch = pytest.importorskip("torch")
    held, asked = cuda.device_array(1 << 20, "u1"), []
    pointer = held.__cuda_array_interface__["data"][0]

    def empty(size, device, **options):
        asked.append((size, device))
        return SimpleNamespace(device=device, is_cpu=False, data_ptr=lambda: pointer)

    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch, "empty", empty)
    monkeypatch.setattr(
        "rudatune.devices.arrays.torch_arrays.TORCH_CUDA.current_stream", lambda _: 0
    )
    with emulated.counting() as counted, open_stopwatch() as watch:
        watch.time(lambda: None)
    (flushed,) = [size for what, _, size in enqueued if what == "flush"]
    assert asked[-1] == (flushed, "cuda:0")
    assert not counted.driver_calls["cuMemAlloc"]


def test_something_that_is_no_stream_is_refused(tuner):
    with pytest.raises(TypeError, match="__cuda_stream__, not str"):
        tuner.execute("cuda", set_of(a=adder(), b=adder()), operands(), stream="default")


def test_a_sample_is_a_flush_a_delay_and_the_call_between_two_events(enqueued):
    with open_stopwatch() as watch:
        watch.time(lambda: enqueued.append(("call", 0, None)))
    assert [what for what, _, _ in enqueued] == [
        "delay",
        "flush",
        "delay",
        "event",
        "call",
        "event",
        "event",  # after the other streams have been joined
    ]
    assert enqueued[0][2] == gpu_stopwatch.WARM_UP_SECONDS
    assert enqueued[1][2] >= get_device("cuda").properties["last_level_cache_bytes"]


def test_a_busy_gpu_is_warmed_up_once_and_an_idle_one_again(enqueued, monkeypatch):
    with open_stopwatch() as watch:
        for idle_after, warm_ups in (1e6, 1), (1e6, 1), (-1, 2):
            monkeypatch.setattr(gpu_stopwatch, "IDLE_SECONDS", idle_after)
            watch.time(lambda: None)
            assert enqueued.count(("delay", 0, gpu_stopwatch.WARM_UP_SECONDS)) == warm_ups


def test_the_delay_grows_to_cover_a_slow_launch_but_is_bounded(enqueued):
    with open_stopwatch() as watch:
        watch.time(lambda: time.sleep(2 * gpu_stopwatch.LONGEST_DELAY_SECONDS))
        assert watch.calls_per_sample(1.0) == 2  # that time may have held the host's
        watch.time(lambda: None)
        assert watch.calls_per_sample(1.0) == 1
    delays = [seconds for what, _, seconds in enqueued if what == "delay"]
    assert delays[1] == gpu_stopwatch.SHORTEST_DELAY_SECONDS
    assert delays[-1] == gpu_stopwatch.LONGEST_DELAY_SECONDS


@pytest.mark.parametrize("settings", [{}, {"cold_cache": False}], ids=str)
def test_the_cache_is_flushed_unless_the_settings_say_no(tuner, enqueued, settings):
    tuner.tune("cuda", set_of(a=adder(), b=adder()), operands(), **settings)
    assert any(what == "flush" for what, _, _ in enqueued) == (not settings)


def test_a_candidate_may_synchronise(tuner):
    def waits(x, y):
        adder()(x, y)
        cuda.synchronize()

    decision = tuner.tune("cuda", set_of(plain=adder(), waits=waits), operands())
    assert [trial.status for trial in decision.trials] == ["ok", "ok"]


def test_a_stopwatch_gives_back_what_it_took(emulated):
    with emulated.counting() as counted, pytest.raises(KeyboardInterrupt), open_stopwatch():
        raise KeyboardInterrupt
    calls = counted.driver_calls
    assert calls["cuMemAlloc"] == calls["cuMemFree"] == 1
    assert calls["cuEventCreate"] == calls["cuEventDestroy"] == 4
    assert calls["cuCtxPushCurrent"] == calls["cuCtxPopCurrent"]


def test_a_hit_calls_the_driver_no_more_than_the_winner_does(emulated, tuner):
    winner, inputs = adder(), operands()
    tunables = set_of(slow=adder(naps=5), quick=winner)
    tuner.execute("cuda", tunables, inputs)
    with emulated.counting() as direct:
        winner(*inputs)
    with emulated.counting() as through_the_tuner:
        tuner.execute("cuda", tunables, inputs)
    assert through_the_tuner == direct


@pytest.mark.parametrize("arch", ["sm_75", "sm_90", "sm_120"])
def test_nvidias_assembler_accepts_the_delay_kernel(arch):
    program = Program(delay.PTX.rstrip(b"\0").decode(), "ptx", ProgramOptions(arch=arch))
    assert b".text.delay" in bytes(program.compile("cubin").code)
