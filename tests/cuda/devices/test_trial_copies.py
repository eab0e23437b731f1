"""Trials run on copies in device memory, whichever library the arrays come from."""

import gc

import numpy as np
import pytest
from cuda.bindings import driver
from numba import cuda

from rudatune import LocalTuner, Tunable, TunableSet, emulator, get_device, pointer_align
from rudatune.devices.arrays import adapter_for
from rudatune.devices.cuda_driver import checked
from tests.cuda.devices.kernels import adder, operands, set_of, statuses, times_added


def filled(make):
    def upload(values):
        array = make(values.shape, values.dtype)
        array[...] = values
        return array

    return upload


@pytest.fixture(params=["numba", "managed", "mapped", "cupy", "torch"])
def upload(request):
    """Makes a GPU array of one kind from a NumPy array."""
    if request.param in ("cupy", "torch") and emulator.is_installed():
        pytest.skip("CuPy and PyTorch need a real GPU")
    if request.param == "cupy":
        return pytest.importorskip("cupy").asarray
    if request.param == "torch":
        torch = pytest.importorskip("torch")
        if not torch.cuda.is_available():
            pytest.skip("this PyTorch has no CUDA")
        return lambda values: torch.from_numpy(values).cuda()
    shared_with_host = {"managed": cuda.managed_array, "mapped": cuda.mapped_array}
    if request.param in shared_with_host:
        return filled(shared_with_host[request.param])
    return cuda.to_device


def address(array):
    return adapter_for(array).address(array)


def test_a_cold_a_warm_and_a_stored_call_each_add_once(tuner, upload):
    kinds = set()

    def add(x, y):
        kinds.add(type(y))
        adder()(cuda.as_cuda_array(x), cuda.as_cuda_array(y))

    x, y = upload(np.arange(1, 65, dtype=np.float32)), upload(np.full(64, 100, np.float32))
    tunables = TunableSet(lambda x, y: len(y)).with_(Tunable("a", add)).with_(Tunable("b", add))
    for count, each in enumerate([tuner, tuner, LocalTuner(tuner.name)], 1):
        each.execute(get_device(y), tunables, (x, y))
        assert times_added(cuda.as_cuda_array(y)) == count
    assert statuses(tuner.lookup("cuda", tunables, (x, y))) == {"a": "ok", "b": "ok"}
    assert kinds == {type(y)}


def test_copies_keep_strides_alignment_and_overlap(tuner):
    def layout(x, y):
        return x.strides, y.strides, pointer_align(x), pointer_align(y), address(y) - address(x)

    def look(x, y):
        seen.add(layout(x, y))
        addresses.add(address(x))

    seen, addresses, whole = set(), set(), cuda.to_device(np.arange(400, dtype=np.float32))
    x, y = whole[1:200:2], whole[102:300:3]
    tuner.tune("cuda", set_of(a=look, b=look), (x, y))
    assert seen == {layout(x, y)}
    assert address(x) not in addresses


def test_a_read_only_input_is_not_copied(tuner):
    def add(x, y):
        seen.add((address(x), address(y)))
        adder()(x, y)

    seen, (x, y) = set(), operands()
    tunables = TunableSet(lambda x, y: 0, read_only=[0])
    tuner.tune("cuda", tunables.with_(Tunable("a", add)).with_(Tunable("b", add)), (x, y))
    assert {first for first, _ in seen} == {address(x)}
    assert address(y) not in {second for _, second in seen}


@pytest.mark.parametrize(
    ("extra", "reason"), [(1, "wrote past the end of inputs[1]"), (-1, "inputs[1]")]
)
def test_a_kernel_that_writes_one_element_too_many_or_too_few_loses(tuner, extra, reason):
    x, y = operands()
    tunables = set_of(right=adder(naps=5), faster=adder(extra=extra))
    tuner.execute("cuda", tunables, (x, y))
    decision = tuner.lookup("cuda", tunables, (x, y))
    assert statuses(decision) == {"right": "ok", "faster": "wrong"}
    assert reason in decision.trials[-1].reason
    assert times_added(y) == 1


def test_a_kernel_that_does_nothing_wins_on_zeros_only_until_real_data_comes(tuner):
    x, y = (cuda.to_device(np.zeros(64, np.float32)) for _ in range(2))
    tunables = set_of(right=adder(), idle=lambda x, y: None)
    for _ in range(5):
        tuner.execute("cuda", tunables, (x, y))
    assert tuner.lookup("cuda", tunables, (x, y)).winner == "idle"
    x.copy_to_device(np.arange(64, dtype=np.float32))
    tuner.execute("cuda", tunables, (x, y))
    assert y.copy_to_host().tolist() == list(range(64))
    assert statuses(tuner.lookup("cuda", tunables, (x, y))) == {"right": "ok", "idle": "wrong"}


def test_a_result_that_is_left_unwritten_loses(tuner):
    def copy(x, y):
        result = cuda.device_array_like(x)
        result.copy_to_device(x)
        return result

    tunables = set_of(right=copy, unwritten=lambda x, y: cuda.device_array_like(x))
    assert statuses(tuner.tune("cuda", tunables, operands()))["unwritten"] == "wrong"


def test_a_tuning_leaves_no_memory_taken(emulated, tuner):
    def free_bytes():
        cuda.current_context().memory_manager.deallocations.clear()
        return driver.cuMemGetInfo()[1]

    inputs = operands()
    gc.collect()
    adder()(*inputs)
    before = free_bytes()
    tuner.tune("cuda", set_of(a=adder(), b=adder()), inputs)
    assert free_bytes() == before


def test_with_no_room_for_copies_a_call_is_answered_untuned_and_a_later_one_tunes(emulated, tuner):
    x, y = operands()
    tunables = set_of(slow=adder(naps=5), quick=adder())
    adder()(*operands())
    gc.collect()
    cuda.current_context().memory_manager.deallocations.clear()
    everything = checked(driver.cuMemAlloc(driver.cuMemGetInfo()[1]))
    try:
        tuner.execute("cuda", tunables, (x, y))
    finally:
        checked(driver.cuMemFree(everything))
    assert tuner.lookup("cuda", tunables, (x, y)) is None
    tuner.execute("cuda", tunables, (x, y))
    assert tuner.lookup("cuda", tunables, (x, y)).winner == "quick"
    assert times_added(y) == 2


class Wrapper:
    """An array of an unknown library, around one of Numba's."""

    size = 64

    def __init__(self, array):
        self.array = array

    @property
    def __cuda_array_interface__(self):
        return self.array.__cuda_array_interface__


class ByPointer:
    """One that keeps only an address and an owner."""

    size = 64

    def __init__(self, array):
        self.owner, self.__cuda_array_interface__ = lambda: array, array.__cuda_array_interface__


@pytest.mark.parametrize("foreign", [Wrapper, ByPointer])
def test_any_array_with_the_cuda_interface_sees_one_run(tuner, foreign):
    def add(times):
        def run(x, y):
            assert type(y) is foreign
            for _ in range(times):
                adder()(cuda.as_cuda_array(x), cuda.as_cuda_array(y))

        return run

    x, y = (foreign(cuda.to_device(v)) for v in np.float32([np.arange(1, 65), np.full(64, 100)]))
    tunables = set_of(a=add(1), b=add(1), wrong=add(2))
    tuner.execute(get_device(y), tunables, (x, y))
    assert times_added(cuda.as_cuda_array(y)) == 1
    assert statuses(tuner.lookup("cuda", tunables, (x, y))) == {
        "a": "ok",
        "b": "ok",
        "wrong": "wrong",
    }
