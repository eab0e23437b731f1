"""GPUs that are reached through PyTorch alone. None of this has run on one."""

import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

torch = pytest.importorskip("torch")

from rudatune import DeviceLost, LocalTuner, Tunable, TunableSet, devices, get_device  # noqa: E402
from rudatune.devices import cuda, torch_gpu  # noqa: E402
from rudatune.devices.arrays import torch_arrays  # noqa: E402
from tests.devices.simulated_gpu import PROPERTIES, UUID, SimulatedGpu  # noqa: E402

every_kind = pytest.mark.parametrize("gpu", ["cuda", "rocm", "xpu", "mps"], indirect=True)


@pytest.fixture
def gpu(request, monkeypatch):
    name = getattr(request, "param", "cuda")
    simulated = SimulatedGpu("cuda" if name == "rocm" else name)
    simulated.install(monkeypatch)
    monkeypatch.setattr(devices, "_devices", {})
    monkeypatch.setattr(torch_arrays, "TORCH_CPU", torch_arrays.TORCH_GPU)
    monkeypatch.setattr(torch.version, "hip", "7.0" if name == "rocm" else None)
    if name == "cuda":
        monkeypatch.setattr(cuda, "why_unusable", lambda: "the extra is missing")
    simulated.device = get_device(torch.device(simulated.kind))
    with simulated:
        yield simulated


def adding(gpu, seconds, amount=1, **options):
    return lambda x: gpu.launch(seconds, lambda: x.add_(amount), **options)


def set_of(**candidates):
    tunables = TunableSet(len).with_reset(lambda: None)  # the simulation's clock is outside state
    for name, fn in candidates.items():
        tunables = tunables.with_(Tunable(name, fn))
    return tunables


def tune(gpu, **candidates):
    decision = LocalTuner("simulated").tune(gpu.device, set_of(**candidates), (torch.rand(9),))
    return decision.winner, {trial.name: trial.seconds for trial in decision.trials}


@every_kind
def test_the_fastest_right_candidate_runs_once_on_the_callers_tensor(gpu):
    tunables = set_of(
        slow=adding(gpu, 9e-5), wrong=adding(gpu, 1e-5, amount=2), quick=adding(gpu, 3e-5)
    )
    whole, tuner = torch.arange(20.0), LocalTuner("simulated")
    tuner.execute(gpu.device, tunables, (whole[3::2],))
    gpu.synchronize()
    assert whole.tolist() == [n + (n >= 3 and n % 2) for n in range(20)]
    decision = tuner.lookup(gpu.device, tunables, (whole[3::2],))
    assert decision.winner == "quick"
    assert {trial.name: trial.status for trial in decision.trials}["wrong"] == "wrong"


@pytest.mark.parametrize("gpu", ["cuda", "xpu"], indirect=True)
def test_the_hosts_time_to_launch_is_not_counted(gpu):
    winner, seconds = tune(gpu, a=adding(gpu, 2e-5), b=adding(gpu, 1e-5, host_seconds=1e-3))
    assert (winner, seconds["b"]) == ("b", pytest.approx(1e-5, rel=0.15))


@pytest.mark.parametrize("form", ["left running", "synchronised", "beside work of its own"])
def test_work_on_another_stream_is_timed(gpu, form):
    def elsewhere(x):
        adding(gpu, 2e-3 if "beside" in form else 1e-4, stream=gpu.side)(x)
        if form == "synchronised":
            gpu.wait_for(gpu.side)
        if "beside" in form:
            gpu.launch(5e-6)

    winner, seconds = tune(gpu, here=adding(gpu, 2e-5), elsewhere=elsewhere)
    assert winner == "here" and seconds["elsewhere"] >= 1e-4


def test_beside_other_threads_the_whole_device_is_not_waited_for(gpu):
    def in_a_thread():
        with gpu:
            return tune(gpu, slow=adding(gpu, 9e-5), quick=adding(gpu, 3e-5))

    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(in_a_thread).result()[0] == "quick"
    assert gpu.device_waits == 0


def test_a_cold_key_neither_tunes_nor_waits_during_a_capture(gpu):
    gpu.is_capturing, tuner = True, LocalTuner("simulated")
    tuner.execute(gpu.device, set_of(a=adding(gpu, 2e-5), b=adding(gpu, 1e-5)), (torch.ones(3),))
    assert (tuner.stats.tunings, gpu.waits, len(gpu.stream.pending)) == (0, 0, 1)


def test_a_candidate_that_loses_the_device_is_named(gpu):
    def faulty(x):
        gpu.fault = "CUDA error: an illegal memory access was encountered\nand advice"

    with pytest.raises(DeviceLost, match=r"faulty: lost the device: CUDA error: [\w ]+$"):
        tune(gpu, good=adding(gpu, 1e-5), faulty=faulty)


def test_the_callers_own_calls_are_timed_without_a_wait(gpu):
    timer, call = gpu.device._backend.timer(), lambda: gpu.launch(1e-3)
    assert [timer.run(call, (), None)[1] for _ in range(2)] == [None, None]
    gpu.host += 1
    assert timer.run(call, (), None)[1] == pytest.approx(1e-3, rel=0.02)
    assert gpu.waits == 0


@pytest.mark.parametrize(
    ("gpu", "model"),
    [
        ("cuda", "sm_90, 132"),
        ("rocm", "gfx942, 132"),
        ("xpu", "xpu-bd5, 64"),
        ("mps", "metal, 10"),
    ],
    indirect=["gpu"],
)
def test_a_model_is_its_name_architecture_and_size(gpu, model):
    assert gpu.device._backend.hardware(1) == f"Simulated, {model} multiprocessors"
    assert "torch 2." in gpu.device._backend.toolchain
    assert get_device(gpu.kind) is gpu.device
    assert gpu.kind == "mps" or gpu.device._backend.unit.endswith(UUID.replace("-", ""))
    with pytest.raises(ValueError, match="this machine has 1 "):
        get_device(f"{gpu.kind}:1")


@pytest.mark.parametrize("kind", ["cuda", "xpu"])
def test_the_simulated_properties_are_those_that_pytorch_declares(kind):
    stubs = (Path(torch.__file__).parent / "_C" / "__init__.pyi").read_text()
    (declared,) = re.findall(rf"class _{kind.title()}DeviceProperties:\n(.*?)\n\n", stubs, re.S)
    assert {"name", "uuid", *PROPERTIES[kind]} <= set(re.findall(r"(\w+):", declared))
    assert PROPERTIES[kind].keys() & torch_gpu._PROPERTIES["multiprocessors"]


def test_memory_is_found_by_address_only_while_its_tensor_lives():
    adapter, x = torch_arrays.TORCH_GPU, torch.zeros(8, dtype=torch.uint8)
    memory, start = adapter.memory(x, None), adapter.address(x[2:])
    memory.write(start, np.array([1, 2], np.uint8))
    memory.copy(start + 2, start, 2)
    memory.fill(start + 5, 9, 1)
    assert x.tolist() == memory.read(start - 2, 8).tolist() == [0, 0, 1, 2, 1, 2, 0, 9]
    del x
    with pytest.raises(RuntimeError, match="no tensor's storage holds"):
        memory.read(start, 1)


def test_the_copy_of_a_pinned_tensor_is_pinned(monkeypatch):
    asked = []
    pinned, pageable = torch.ones(1), torch.ones(1)
    monkeypatch.setattr(torch.Tensor, "is_pinned", lambda tensor: tensor is pinned)
    monkeypatch.setattr(torch, "empty", lambda size, pin_memory, **rest: asked.append(pin_memory))
    for like in pinned, pageable:
        torch_arrays.TORCH_CPU.allocate(like, 8, None)
    assert asked == [True, False]


@pytest.mark.skipif(torch.cuda.is_available(), reason="PyTorch has a GPU")
def test_a_gpu_that_pytorch_only_names_runs_untuned(monkeypatch, warned):
    monkeypatch.setattr(devices, "_devices", {})
    monkeypatch.setattr(cuda, "why_unusable", lambda: "the extra is missing")
    tunables = TunableSet(abs).with_(Tunable("a", abs)).with_(Tunable("b", abs))
    assert LocalTuner("absent").execute(torch.device("cuda", 0), tunables, (-1,)) == 1
    assert "cannot be timed" in warned()[0]
    with pytest.raises(RuntimeError, match="CUDA is not available: the extra is missing"):
        get_device("cuda")
