import pickle

import numpy as np
import pytest

from rudatune import Device, get_device


def test_the_cpu_is_one_device_however_it_is_asked_for():
    cpu = get_device("cpu")
    assert isinstance(cpu, Device)
    assert cpu is get_device(np.zeros(1)) is get_device(cpu) is pickle.loads(pickle.dumps(cpu))
    assert (cpu.kind, cpu.index, str(cpu)) == ("cpu", 0, "cpu")
    assert cpu.name
    assert cpu.arch
    assert cpu.properties["cores"] >= 1


@pytest.mark.parametrize(
    ("what", "error"), [("tpu", ValueError), ("cuda:-1", ValueError), ([1.0], TypeError)]
)
def test_anything_else_is_refused_with_the_choices(what, error):
    with pytest.raises(error, match="'cpu', 'cuda'"):
        get_device(what)


def test_without_cuda_the_tuner_works_and_asking_for_it_says_why(scripts):
    source = """
        import sys
        sys.modules["numba_cuda"] = sys.modules["numba.cuda"] = None
        from rudatune import LocalTuner, Tunable, TunableSet, get_device

        assert LocalTuner("t").execute("cpu", TunableSet(int).with_(Tunable("a", abs)), (-1,)) == 1
        try:
            get_device("cuda")
        except RuntimeError as error:
            print(error)
    """
    assert scripts.run(source).startswith("CUDA is not available: importing numba_cuda failed")
