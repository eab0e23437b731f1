"""Every family on small problems, under compute-sanitizer, which runs this file as a program."""

import contextlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from rudatune import Unsupported
from tests.gpu_check.cases import IS_REHEARSAL, OPERATIONS, Case, own_families, problems_of
from tests.gpu_check.running import ROOT

pytestmark = pytest.mark.usefixtures("warm_kernels")


def run_every_family(operation):
    for family in own_families(operation):
        for sizes in problems_of(operation, large=False).values():
            with contextlib.suppress(Unsupported):
                case = Case(operation, sizes, "float16")
                case.check(case.run(*case.upload(), algorithm=family))
                print("ran", family, flush=True)
                break


def sanitizer(tool):
    toolkit = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "bin")
    program = shutil.which("compute-sanitizer") or shutil.which("compute-sanitizer", path=toolkit)
    if program is None:
        pytest.skip("compute-sanitizer is not installed")
    # The bindings ask the driver for calls that it may lack, which would count as errors.
    return [program, "--tool", tool, "--error-exitcode", "1", "--report-api-errors", "no"]


@pytest.mark.parametrize("tool", ["emulator"] if IS_REHEARSAL else ["memcheck", "racecheck"])
@pytest.mark.parametrize("operation", OPERATIONS)
def test_no_family_has_a_bad_access_or_a_race(operation, tool, record_property):
    command = [] if IS_REHEARSAL else sanitizer(tool)
    command += [sys.executable, "-m", "tests.gpu_check.check_sanitizer", operation]
    child = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, errors="replace")
    if "Device not supported" in child.stdout:
        pytest.skip("compute-sanitizer does not support this device")
    assert child.returncode == 0, child.stderr[-1000:] + child.stdout[:1500]
    families = [line[4:] for line in child.stdout.splitlines() if line.startswith("ran ")]
    assert "fallback" in families
    record_property("families", families)


if __name__ == "__main__":
    run_every_family(sys.argv[1])
