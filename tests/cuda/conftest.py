"""The tests in this folder run on a GPU if there is one, and on the emulator if not.

With no GPU that is two sm_90 devices, unless the run is already emulated, as in
`rudatune emulate --arch sm_80 -m pytest tests/cuda`.
"""

import importlib.util
import os
import subprocess
import sys
import textwrap
from pathlib import Path
from unittest import mock

import pytest

from rudatune import emulator

ROOT = Path(__file__).parents[2]

# Asked in a child, because a process that has loaded the real driver cannot be emulated.
COUNT_DEVICES = """
import ctypes
driver, count = ctypes.CDLL("libcuda.so.1"), ctypes.c_int()
failed = driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count))
raise SystemExit(failed or not count.value)
"""


def has_gpu():
    probe = subprocess.run([sys.executable, "-S", "-c", COUNT_DEVICES], capture_output=True)
    return probe.returncode == 0


def provide_device():
    """Returns why these tests cannot run, if so, and the variables that their children need."""
    if importlib.util.find_spec("numba_cuda") is None:
        return "the cuda extra is not installed", {}
    if emulator.is_installed() or has_gpu():
        return None, {}
    if sys.platform != "linux":
        return "there is no GPU, and the emulator needs Linux", {}
    with mock.patch.dict(os.environ):  # the children of other tests are not to be emulated
        emulator.install("sm_90", devices=2)
    return None, emulator.child_environment("sm_90", devices=2)


SKIP_REASON, CHILD_VARIABLES = provide_device()


class SkippedModule(pytest.Module):
    def collect(self):
        pytest.skip(SKIP_REASON)


def pytest_pycollect_makemodule(module_path, parent):
    return SkippedModule.from_parent(parent, path=module_path) if SKIP_REASON else None


@pytest.fixture(autouse=True, scope="module")
def children_see_the_same_devices():
    with pytest.MonkeyPatch.context() as patch:
        for name, value in CHILD_VARIABLES.items():
            patch.setenv(name, value)
        yield


@pytest.fixture(autouse=True)
def no_kernel_faults():
    """A fault fails the test that caused it, with the report, and spares the ones after it."""
    yield
    if emulator.is_installed() and (faults := emulator.recover()):
        pytest.fail("\n".join(map(str, faults)), pytrace=False)


@pytest.fixture
def emulated():
    """`rudatune.emulator`, for a test of what only it can tell. Skips on a real GPU."""
    if not emulator.is_installed():
        pytest.skip("this test reads the emulator's own reports")
    return emulator


@pytest.fixture
def run_emulated(tmp_path):
    """Runs source text as a script in a new emulated process, even where there is a GPU."""

    def run(source, *arguments, arch="sm_90", devices=1, driver=None, env=None, check=True):
        script = tmp_path / "emulated_script.py"
        script.write_text(textwrap.dedent(source))
        options = ["--arch", arch, "--devices", str(devices)]
        options += ["--driver", driver] if driver else []
        search_path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(ROOT)]))
        finished = subprocess.run(
            [sys.executable, "-m", "rudatune.emulator", *options, script, *map(str, arguments)],
            cwd=ROOT,
            env=os.environ | {"PYTHONPATH": search_path} | (env or {}),
            capture_output=True,
            text=True,
            timeout=600,
        )
        assert not check or finished.returncode == 0, finished.stdout + finished.stderr
        return finished

    return run
