"""What a GPU is called, which GPUs share results, and what happens without one."""

import pickle
import subprocess
import sys

import numpy as np
import pytest
from cuda.bindings import driver
from numba import cuda

from rudatune import LocalTuner, get_device, tuned
from rudatune.devices.cuda_driver import checked
from tests.cuda.devices.kernels import adder, operands, set_of, times_added

TUNE = """
    import warnings
    from rudatune import LocalTuner
    from tests.cuda.devices.kernels import adder, operands, set_of

    warnings.simplefilter("ignore")
    tunables = set_of(slow=adder(naps=5), quick=adder())
    print(LocalTuner("shared").tune("cuda", tunables, operands()).source)
"""
WORK_ON_THE_CPU = """
import numpy as np
from rudatune import LocalTuner, Tunable, TunableSet, get_device
tunables = TunableSet(len).with_(Tunable("sum", np.sum))
print(LocalTuner("cpu").execute(get_device(np.ones(3)), tunables, (np.ones(3),)))
try:
    get_device("cuda")
except RuntimeError as error:
    print(error)
"""


@pytest.fixture
def two_alike():
    if len(cuda.gpus) < 2 or get_device("cuda:0").name != get_device("cuda:1").name:
        pytest.skip("this needs two GPUs of one model")


def test_a_device_agrees_with_numba():
    device, theirs = get_device("cuda"), cuda.gpus[0]
    assert (device.kind, device.index, str(device)) == ("cuda", 0, "cuda:0")
    assert device.name == (theirs.name.decode() if isinstance(theirs.name, bytes) else theirs.name)
    assert device.arch == "sm_{}{}".format(*theirs.compute_capability)
    assert device.properties["multiprocessors"] == theirs.MULTIPROCESSOR_COUNT
    assert device.properties["warp_size"] == 32


def test_a_model_has_one_identity_through_the_driver_and_through_pytorch(monkeypatch):
    pytest.importorskip("torch")
    from rudatune.devices.torch_gpu import open_torch_gpu
    from tests.devices.simulated_gpu import SimulatedGpu

    ours, simulated = get_device("cuda"), SimulatedGpu("cuda")
    theirs = simulated.properties
    theirs.name, theirs.multi_processor_count = ours.name, ours.properties["multiprocessors"]
    theirs.major, theirs.minor = ours.properties["compute_capability"]
    theirs.uuid = cuda.gpus[0].uuid.removeprefix("GPU-")
    simulated.install(monkeypatch)
    backend = open_torch_gpu("cuda", 0)._backend
    assert (backend.hardware(1), backend.unit) == (ours._backend.hardware(1), ours._backend.unit)


def test_under_the_emulator_the_cpus_results_are_kept_apart_too(emulated):
    """A candidate on host arrays may launch kernels."""
    assert get_device("cpu")._backend.hardware(1).startswith("Emulated ")


def test_a_name_an_array_and_a_pickle_give_the_same_device():
    device = get_device("cuda:0")
    assert get_device("cuda") is device
    assert get_device(cuda.device_array(3)) is device
    assert get_device(cuda.device_array(0)) is device
    assert pickle.loads(pickle.dumps(device)) is device


def test_a_numpy_scalar_before_a_gpu_array_does_not_make_the_call_the_cpus():
    function = tuned(lambda scale, x: None)
    function.tune(np.float32(2), x := cuda.device_array(3))
    assert function.tuner.lookup("cuda", function.tunables, (np.float32(2), x))


def test_an_absent_device_is_named_with_the_count():
    with pytest.raises(ValueError, match=f"no cuda:99: this machine has {len(cuda.gpus)} "):
        get_device("cuda:99")


def test_an_emulated_device_says_so_in_the_model_that_results_belong_to(emulated):
    assert get_device("cuda")._backend.hardware(1).startswith("Emulated GPU")


def test_the_toolchain_names_the_driver_and_the_compiler():
    major = checked(driver.cuDriverGetVersion()) // 1000
    toolchain = get_device("cuda")._backend.toolchain
    assert toolchain.startswith(f"driver {major}.")
    assert "numba-cuda " in toolchain


def test_two_devices_of_one_model_share_a_tuning(two_alike, tuner):
    tunables = set_of(slow=adder(naps=5), quick=adder())
    for index in (1, 0):
        with cuda.gpus[index]:
            x, y = operands()
            assert get_device(y).index == index
            tuner.execute(get_device(y), tunables, (x, y))
            assert times_added(y) == 1
    assert tuner.stats.tunings == 1
    assert LocalTuner(tuner.name).lookup("cuda:0", tunables, (x, y)).winner == "quick"
    assert get_device("cuda:0")._backend.unit != get_device("cuda:1")._backend.unit


def test_tuning_on_another_device_leaves_the_threads_context_alone(two_alike, tuner):
    def on_second(x, y):
        with cuda.gpus[1]:
            adder()(x, y)

    with cuda.gpus[1]:
        inputs = operands()
    with cuda.gpus[0]:
        before = int(checked(driver.cuCtxGetCurrent()))
        decision = tuner.tune("cuda:1", set_of(first=on_second, second=on_second), inputs)
        assert int(checked(driver.cuCtxGetCurrent())) == before
    assert [trial.status for trial in decision.trials] == ["ok", "ok"]


@pytest.mark.slow
def test_results_are_found_by_a_new_process_only_on_the_same_model(run_emulated):
    sources = [run_emulated(TUNE, arch=arch).stdout for arch in ("sm_80", "sm_75", "sm_80")]
    assert sources == ["tuned\n", "tuned\n", "stored\n"]


@pytest.mark.parametrize(
    ("sabotage", "reason"),
    [
        ("sys.modules['numba_cuda'] = None", "importing numba_cuda failed"),
        ("sys.path.insert(0, sys.argv[1])", "OSError: libnvvm.so is damaged"),
    ],
    ids=["missing", "broken"],
)
def test_without_numba_cuda_the_cpu_works_and_cuda_says_why(sabotage, reason, tmp_path):
    (tmp_path / "numba_cuda.py").write_text("raise OSError('libnvvm.so is damaged')")
    command = [sys.executable, "-c", f"import sys; {sabotage}" + WORK_ON_THE_CPU, tmp_path]
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert output.startswith(f"{np.float64(3)}\nCUDA is not available")
    assert reason in output
    assert "rudatune[cuda]" in output


@pytest.mark.slow
def test_without_a_driver_cuda_points_to_the_emulator(monkeypatch):
    monkeypatch.delenv("_RUDATUNE_EMULATOR", raising=False)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    command = [sys.executable, "-c", WORK_ON_THE_CPU]
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert output.startswith("3.0\nCUDA is not available")
    assert "rudatune emulate" in output
