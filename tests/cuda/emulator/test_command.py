"""The `emulate` command, and the processes that its program starts."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from rudatune import emulator

ROOT = Path(__file__).parents[3]
DESCRIBE = """
from cuda.bindings import driver
driver.cuInit(0)
print(driver.cuDeviceGetCount()[1], driver.cuDeviceGetName(19, 0)[1].rstrip(b"\\0").decode())
"""


def emulate(*arguments):
    command = [sys.executable, "-m", "rudatune.emulator", *arguments]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=120)


def test_a_script_gets_its_arguments_its_devices_and_its_exit_status(run_emulated):
    source = DESCRIBE + "import sys; print(__name__, sys.argv[1:]); sys.exit(7)"
    finished = run_emulated(source, "--arch", "x", "-m", arch="sm_75", devices=3, check=False)
    assert finished.stdout == "3 Emulated GPU sm_75\n__main__ ['--arch', 'x', '-m']\n"
    assert finished.returncode == 7


def test_a_module_runs_with_its_own_options():
    finished = emulate("--counters", "-m", "json.tool", "--help")
    assert "json" in finished.stdout
    assert "bank conflicts" in finished.stderr


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ((), "give a script"),
        (("absent.py",), "no script absent.py"),
        (("-m", "absent.module"), "no module absent.module"),
        (("--devices", "0", "-m", "this"), "from 1 to 8"),
        (("--driver", "580", "-m", "this"), "a CUDA version from '12.0'"),
    ],
)
def test_bad_usage_is_named(arguments, words):
    finished = emulate(*arguments)
    assert finished.returncode == 2
    assert words in finished.stderr


def test_children_are_emulated_lazily_and_keep_their_own_sitecustomize(run_emulated, tmp_path):
    (tmp_path / "site").mkdir()
    (tmp_path / "site" / "sitecustomize.py").write_text("MARK = 'kept'")
    child = "import sys, sitecustomize; print(sitecustomize.MARK, 'numpy' in sys.modules)"
    source = f"""
        import subprocess, sys
        subprocess.run([sys.executable, "-c", {child + DESCRIBE!r}], cwd="/", check=True)
    """
    path = os.pathsep.join([str(tmp_path / "site"), os.environ.get("PYTHONPATH", "")])
    finished = run_emulated(source, arch="sm_80", devices=2, env={"PYTHONPATH": path})
    assert finished.stdout == "kept False\n2 Emulated GPU sm_80\n"


def test_a_fault_fails_the_command_even_if_the_program_never_looks(run_emulated):
    source = """
        from cuda.bindings import driver
        driver.cuInit(0)
        driver.cuCtxSetCurrent(driver.cuDevicePrimaryCtxRetain(0)[1])
        module = driver.cuModuleLoadData(b".target sm_75\\n.entry stop() {\\ntrap;\\n}\\0")[1]
        driver.cuLaunchKernel(driver.cuModuleGetFunction(module, b"stop")[1], *[1] * 6, 0, 0, 0, 0)
    """
    finished = run_emulated(source, check=False)
    assert finished.returncode == 1
    assert "at PTX line 3: trap" in finished.stderr


def test_a_process_has_one_architecture(emulated):
    with pytest.raises(RuntimeError, match="process of its own"):
        emulator.install("sm_80", devices=7)
    with pytest.raises(ValueError, match="sm_75, sm_80, sm_90"):
        emulator.install("sm_60")


@pytest.mark.slow
def test_a_plain_numba_program_runs_though_numpy_has_no_row_stack(run_emulated):
    source = """
        import numpy as np
        vars(np).pop("row_stack", None)
        np.__all__ = [name for name in np.__all__ if name != "row_stack"]
        from numba import cuda
        from cuda.core import Device

        @cuda.jit
        def double(x):
            x[cuda.grid(1)] *= 2

        x = cuda.to_device(np.ones(256))
        double[256, 1](x)
        print(x.copy_to_host().sum(), "row_stack" in vars(np))
        kept_to_the_end = cuda.stream(), Device().create_stream()
    """
    finished = run_emulated(source)
    assert (finished.stdout, finished.stderr) == ("512.0 False\n", "")
