"""The PyTorch backend, as if the extra `cuda` were missing. A rehearsal skips all of it."""

import pytest

from rudatune import LocalTuner, Tunable, TunableSet, get_device
from tests.gpu_check.cases import gpu_library


@pytest.fixture
def torch(monkeypatch):
    module = gpu_library("torch")
    from rudatune.devices.arrays import torch_arrays

    monkeypatch.setattr(torch_arrays, "_cuda_adapter", lambda: torch_arrays.TORCH_GPU)
    return module


@pytest.fixture
def device(torch):
    from rudatune.devices.torch_gpu import open_torch_gpu

    return open_torch_gpu("cuda", 0)


def set_of(**candidates):
    tunables = TunableSet(len)
    for name, fn in candidates.items():
        tunables = tunables.with_(Tunable(name, fn))
    return tunables


def in_one_step(x):
    x.add_(8)


def in_eight_steps(x):
    for _ in range(8):
        x.add_(1)


def seconds_on(device, x, **candidates):
    decision = LocalTuner("gpu_check.backend", store="memory").tune(
        device, set_of(**candidates), (x,)
    )
    return {trial.name: trial.seconds for trial in decision.trials}


def test_it_gives_the_drivers_identity(device):
    ours, theirs = get_device("cuda:0"), device._backend
    assert (theirs.hardware(1), theirs.unit) == (ours._backend.hardware(1), ours._backend.unit)
    assert device.properties.items() <= ours.properties.items()


def test_the_fastest_right_candidate_runs_once_on_a_view(torch, device):
    whole, tuner = torch.arange(1 << 22, device="cuda"), LocalTuner("gpu_check.backend")
    tunables = set_of(slow=in_eight_steps, wrong=lambda x: x.add_(7), quick=in_one_step)
    tuner.execute(device, tunables, (whole[1::2],))
    assert whole[:4].tolist() == [0, 9, 2, 11]
    assert tuner.lookup(device, tunables, (whole[1::2],)).winner == "quick"


def test_its_times_are_close_to_the_drivers(torch, device, record_property):
    x, candidates = torch.rand(1 << 22, device="cuda"), {"a": in_eight_steps, "b": in_one_step}
    ours, theirs = (seconds_on(each, x, **candidates) for each in (device, get_device("cuda")))
    record_property("seconds", [ours, theirs])
    assert ours == pytest.approx(theirs, rel=0.3)


def test_more_work_on_another_stream_does_not_win(torch, device):
    side = torch.cuda.Stream()

    def elsewhere(x):
        with torch.cuda.stream(side):
            in_eight_steps(x)

    x = torch.rand(1 << 22, device="cuda")
    seconds = seconds_on(device, x, here=in_one_step, elsewhere=elsewhere)
    assert seconds["here"] < seconds["elsewhere"]


def test_a_cold_key_leaves_a_graph_capture_whole(torch, device):
    x, graph, tuner = torch.zeros(8, device="cuda"), torch.cuda.CUDAGraph(), LocalTuner("graph")
    with torch.cuda.graph(graph):
        tuner.execute(device, set_of(a=in_eight_steps, b=in_one_step), (x,))
    graph.replay()
    assert (x[0].item(), tuner.stats.tunings) == (8, 0)


def test_trials_get_pinned_copies_of_pinned_tensors(torch, device):
    pinned = set()
    note = lambda x: pinned.add(x.is_pinned())  # noqa: E731
    seconds_on(device, torch.rand(64).pin_memory(), a=note, b=note)
    assert pinned == {True}
