"""Whole programs in processes of their own: the examples, and older devices."""

import os
import pickle
import re
import subprocess
import sys
from pathlib import Path

import pytest

from rudatune import get_device
from rudatune.ops.cuda import conv_tunables
from rudatune.ops.keys import key_of_conv
from tests.answers import SCENARIOS
from tests.cuda.kernels.running import conv_task

EXAMPLES = Path(__file__).parents[3] / "examples"

COUNT_COMPILES = """
import logging

import numpy as np
from numba import cuda

from rudatune import ops
from rudatune.ops.dispatch import TUNER

logging.basicConfig()
logging.getLogger("rudatune").setLevel(logging.DEBUG)
out_grad, weights = (cuda.to_device(np.ones(s, np.float32)) for s in [(2, 5, 8), (8, 3, 1)])
in_grad = ops.conv_dgrad(out_grad, weights, (2, 7, 8), ops.ConvOptions(groups=8))
assert in_grad.copy_to_host()[1, :, 7].tolist() == [1, 2, 3, 3, 3, 2, 1]
print(TUNER.stats.tunings)
"""


def example(name, *arguments):
    command = [sys.executable, EXAMPLES / name, *arguments]
    finished = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert finished.returncode == 0, finished.stdout + finished.stderr
    return finished.stdout


def statuses(output):
    return dict(re.findall(r"^  (fallback|simple_\w+) +(\w+)", output, re.MULTILINE))


@pytest.mark.parametrize(
    ("arch", "too_new", "reason"),
    [
        ("sm_90", (), "(tuned)"),
        ("sm_80", ("tma",), "TMA needs sm_90, and the device is sm_80"),
        ("sm_75", ("tma", "async"), "cp.async needs sm_80, and the device is sm_75"),
    ],
)
@pytest.mark.slow
def test_the_dgrad_example_runs_what_each_device_can(run_emulated, arch, too_new, reason):
    output = run_emulated((EXAMPLES / "dgrad.py").read_text(), arch=arch).stdout
    assert len(statuses(output)) == 8
    for name, status in statuses(output).items():
        assert status == ("unsupported" if any(word in name for word in too_new) else "ok"), name
    assert reason in output
    assert "matches float64" in output


@pytest.mark.slow
def test_the_dgrad_example_keeps_float32_off_the_tensor_cores():
    output = example("dgrad.py", "--dtype", "float32", "--stride", "2")
    assert all(("mma" not in name) for name, status in statuses(output).items() if status == "ok")
    assert "the call has tf32=False" in output


@pytest.mark.slow
def test_the_heuristics_example_prints_the_pool_and_what_each_strategy_loses():
    output = example("heuristics.py", "--dtype", "float16", "--sizes", "24x40x16")
    assert len(re.findall(r"^simple_\S+ +(compute|balanced|memory|latency)", output, re.M)) >= 20
    rows = re.findall(r"^  (\w+) +simple_\S+ +correct .* loses +-?\d+%$", output, re.MULTILINE)
    assert rows == ["size", "compute", "memory", "latency"]


@pytest.mark.slow
def test_a_second_process_tunes_nothing_and_compiles_nothing(run_emulated, tmp_path):
    env = {"RUDATUNE_CACHE_DIR": str(tmp_path / "cache"), "RUDATUNE_WORKERS": "1"}
    first, second = (run_emulated(COUNT_COMPILES, env=env) for _ in range(2))
    assert (first.stdout.strip(), first.stderr.count(":compiling ")) == ("1", 4)  # with a repack
    assert (second.stdout.strip(), second.stderr.count(":compiling ")) == ("0", 0)


@pytest.mark.slow
def test_prepare_compiles_in_a_process_that_has_no_device(tmp_path):
    prepare = conv_tunables(get_device("cuda"), "dgrad")._spec.find("depthwise[strip=2]").prepare
    key = key_of_conv(conv_task("dgrad", SCENARIOS["depthwise"], "float16"))
    env = {name: value for name, value in os.environ.items() if "EMULATOR" not in name}
    subprocess.run(
        [
            sys.executable,
            "-c",
            "import pickle, sys; f, key = pickle.load(sys.stdin.buffer); f(key)",
        ],
        input=pickle.dumps((prepare, key)),
        cwd=EXAMPLES.parent,
        env=env | {"RUDATUNE_CACHE_DIR": str(tmp_path), "CUDA_VISIBLE_DEVICES": ""},
        check=True,
    )
    assert len(list(tmp_path.rglob("*.cubin"))) == 1
