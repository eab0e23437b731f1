"""The command itself: when it refuses, and what it does about checks that go wrong."""

import importlib.util
import json
import os
import subprocess
import sys
import time

import pytest

from rudatune import emulator
from tests.gpu_check.report import PARTS, summary_lines, tally
from tests.gpu_check.running import ROOT, run_pytest

pytestmark = pytest.mark.skipif(
    sys.platform != "linux" or not all(map(importlib.util.find_spec, ["numba_cuda", "xdist"])),
    reason="the GPU check needs Linux, and the extras cuda and test",
)

MISHAPS = """
import time
import pytest
from cuda.bindings import driver
from rudatune.devices.cuda_driver import checked, primary_context

def test_fails():
    assert 1 == 2, "the planted failure"

def test_faults():
    with primary_context(0):
        module = driver.cuModuleLoadData(b".target sm_75\\n.entry stop() {\\ntrap;\\n}\\0")[1]
        driver.cuLaunchKernel(driver.cuModuleGetFunction(module, b"stop")[1], *[1] * 6, 0, 0, 0, 0)
        checked(driver.cuCtxSynchronize())

def test_finds_a_working_device(record_property):
    with primary_context(0):
        checked(driver.cuCtxSynchronize())
    record_property("operation", "dgrad")
    record_property("ratio", 0.5)

def test_hangs():
    time.sleep(600)

def test_skips():
    pytest.skip("the planted reason")
"""


def gpu_check(tmp_path, *arguments, **variables):
    command = [sys.executable, "-m", "tests.gpu_check", "--output", tmp_path / "report.json"]
    environment = {name: os.environ[name] for name in os.environ if name != "_RUDATUNE_EMULATOR"}
    return subprocess.run(
        [*command, *arguments],
        cwd=ROOT,
        env=environment | variables,
        capture_output=True,
        text=True,
    )


def run_source(folder, files, seconds, **variables):
    for name, source in files.items():
        (folder / name).write_text(source)
    environment = os.environ | emulator.child_environment() | variables
    parts, options = {"planted": [str(folder / name) for name in files]}, [f"--rootdir={folder}"]
    checks, _ = run_pytest(parts, options, environment, 1, time.monotonic() + seconds)
    return {check["name"].rpartition("::")[2]: check for check in checks}


@pytest.mark.parametrize(
    ("variables", "words"),
    [
        ({"CUDA_VISIBLE_DEVICES": ""}, "no GPU can be used"),
        (emulator.child_environment(), "this process is emulated"),
    ],
    ids=["no GPU", "emulated"],
)
@pytest.mark.slow
def test_it_never_falls_back_on_the_emulator(tmp_path, variables, words):
    finished = gpu_check(tmp_path, **variables)
    assert finished.returncode == 2
    assert words in finished.stderr
    assert "--rehearse" in finished.stderr
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_a_failure_a_fault_a_hang_and_a_broken_file_stop_nothing_else(tmp_path):
    files = {"broken.py": "import absent_module", "mishaps.py": MISHAPS}
    limits = {"RUDATUNE_TEST_SECONDS": "20", "RUDATUNE_TEST_REHEARSAL": "1"}
    checks = run_source(tmp_path, files, 550, **limits)
    assert {name: check["outcome"] for name, check in checks.items()} == {
        "broken.py": "failed",
        "test_fails": "failed",
        "test_faults": "failed",
        "test_finds_a_working_device": "passed",
        "test_hangs": "failed",
        "test_skips": "skipped",
    }
    assert "the planted failure" in checks["test_fails"]["message"]
    assert "trap" in checks["test_faults"]["message"]
    assert checks["test_skips"]["message"] == "the planted reason"
    report = tally(checks.values())
    assert not report["passed"]
    assert report["ratios"] == {"dgrad": {"problems": 1, "geometric_mean": 0.5, "minimum": 0.5}}
    versions = {"device": {"name": "a GPU"}, "toolchain": ""}
    lines = list(summary_lines(report | {"versions": versions, "rehearsal": False}))
    assert "planted: 1 passed, 4 failed, 1 skipped" in lines


@pytest.mark.slow
def test_a_check_that_finds_itself_emulated_fails(tmp_path):
    checks = run_source(tmp_path, {"quiet.py": "def test_nothing(): pass"}, 550)
    assert checks["test_nothing"]["outcome"] == "failed"
    assert "fell back on the emulator" in checks["test_nothing"]["message"]


def test_a_part_that_runs_out_of_time_is_stopped_and_fails(tmp_path):
    checks = run_source(tmp_path, {"mishaps.py": MISHAPS}, 0)
    assert checks["pytest"]["message"] == "it ran out of time"
    assert not tally(checks.values())["passed"]


def test_every_check_and_every_cuda_test_is_in_one_part():
    paths = [path for paths in PARTS.values() for path in paths]
    for file in *ROOT.glob("tests/cuda/**/test_*.py"), *ROOT.glob("tests/gpu_check/check_*.py"):
        assert sum(file.is_relative_to(ROOT / path) for path in paths) == 1, file


@pytest.mark.slow
def test_a_rehearsal_runs_each_part_and_claims_no_speed(tmp_path):
    pytest.importorskip("torch")
    pytest.importorskip("triton")
    one_of_each = [
        "float16-matmul-simple_tma_mma and not bfloat16",
        "side_stream and numba and matmul",
        "check_triton",
        "check_sanitizer and matmul",
        "check_ratios and matmul",
        "a_device_agrees_with_numba",
        "a_kernel_can_print",
        "updates_in_place_once and numba",
    ]
    keywords = " or ".join(f"({each})" for each in one_of_each)
    finished = gpu_check(tmp_path, "--rehearse", "--jobs", "1", "-k", keywords)
    assert finished.returncode == 0, finished.stdout + finished.stderr
    assert "says nothing about a GPU" in finished.stdout
    report = json.loads((tmp_path / "report.json").read_text())
    assert (report["rehearsal"], report["finished"], report["ratios"]) == (True, True, {})
    assert report["versions"]["toolchain"].startswith("driver 13.0, numba-cuda")
    passed = {name for name, part in report["parts"].items() if "passed" in part["counts"]}
    assert passed == {*PARTS} - {"backend"}  # which needs PyTorch on a GPU
