"""The CUDA software is checked when a device opens, and named in its toolchain."""

import re
import tomllib
from pathlib import Path

import cuda.bindings
import cuda.core
import pytest
from numba.cuda import compile_ptx

from rudatune import LocalTuner, NotTuned, configure, get_device
from rudatune.devices import cuda_extra
from rudatune.devices.cuda import open_cuda, versions
from tests.cuda.devices.kernels import adder, operands, set_of


@pytest.fixture
def reopen():
    """Opens the device as a new process would."""

    def open_again():
        versions.toolchain.cache_clear()
        return open_cuda(0)

    yield open_again
    versions.toolchain.cache_clear()


@pytest.mark.parametrize("version", ["0.5.1", "0.6.0.dev3"])
def test_an_old_cuda_core_is_refused_with_the_remedy(monkeypatch, reopen, version):
    monkeypatch.setattr(cuda.core, "__version__", version)
    with pytest.raises(RuntimeError, match=rf"cuda-core {version} is too old.*'cuda-core>=0.7'"):
        reopen()


@pytest.mark.parametrize("version", ["0.7.0", "0.10.1", "1.0.0rc1"])
def test_a_newer_cuda_core_is_accepted(monkeypatch, reopen, version):
    monkeypatch.setattr(cuda.core, "__version__", version)
    assert f"cuda-core {version}," in reopen()._backend.toolchain


def test_the_versions_that_are_checked_are_the_declared_floors():
    project = tomllib.loads((Path(__file__).parents[3] / "pyproject.toml").read_text())["project"]
    extra = " ".join(project["optional-dependencies"]["cuda"])
    assert set(re.findall(r"([\w-]+)(?:\[\w+\])?>=([\d.]+)", extra)) >= cuda_extra.OLDEST.items()


def test_the_toolchain_names_the_bindings_and_the_nvvm_that_compiles():
    toolchain = get_device("cuda")._backend.toolchain
    (release,) = re.findall(r"release [\d.]+, V([\d.]+)", compile_ptx(lambda: None, ())[0])
    assert f"cuda-bindings {cuda.bindings.__version__}, nvvm {release}, nvjitlink " in toolchain


def test_after_an_upgrade_a_result_still_answers_in_strict_and_is_tuned_again(monkeypatch, reopen):
    tunables, inputs = set_of(slow=adder(naps=5), quick=adder()), operands()
    with configure(mode="strict"), pytest.raises(NotTuned):
        LocalTuner("upgrade").execute(reopen(), tunables, inputs)
    LocalTuner("upgrade").tune(reopen(), tunables, inputs)
    monkeypatch.setattr(cuda.core, "__version__", "99.0.0")
    for mode, tunings in ("strict", 0), ("frozen", 0), ("tune", 1):
        tuner = LocalTuner("upgrade")
        with configure(mode=mode):
            tuner.execute(reopen(), tunables, inputs)
            assert tuner.stats.tunings == tunings


@pytest.mark.parametrize(
    ("compiler", "linker", "words"),
    [
        ("12.9.86", "12.4", "nvJitLink 12.4 cannot read the code of NVVM 12.9.86"),
        ("99.0.1", "99.0", "Upgrade the driver"),
        ("12.0.76", "12.0", None),
    ],
)
def test_parts_that_do_not_fit_are_named(monkeypatch, reopen, warned, compiler, linker, words):
    monkeypatch.setattr(versions, "nvvm_version", lambda: compiler)
    monkeypatch.setattr(versions, "_nvjitlink_version", lambda: linker)
    reopen()
    assert [words in warning for warning in warned()] == ([True] if words else [])


def test_without_nvvm_the_device_opens_for_other_compilers(monkeypatch, reopen, warned):
    monkeypatch.setattr("numba.cuda.cudadrv.nvvm._nvvm", None)
    assert "nvvm" not in reopen()._backend.toolchain
    (warning,) = warned()
    assert "libNVVM is not available" in warning
