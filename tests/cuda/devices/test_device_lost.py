"""A kernel that faults costs the context. Each scenario has a process of its own to lose."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.cuda.devices.kernels import adder, operands, set_of, statuses

PROGRAM = """
import sys, warnings
from rudatune import DeviceLost, LocalTuner
from tests.cuda.devices.kernels import *

def faults_later(x, y):
    runs.append(None)
    (adder() if len(runs) < 2 else add_far_away)(x, y)

warnings.simplefilter("ignore")
scenario, runs, tuner, (x, y) = sys.argv[1], [], LocalTuner("lost"), operands()
candidates = {"slow": adder(naps=5), "stray": add_far_away, "quick": adder()}
if scenario == "the reference":
    candidates = {"stray": add_far_away} | candidates
elif scenario == "while timed":
    candidates["stray"] = faults_later
elif scenario == "the caller":
    add_far_away(x, y)
try:
    tuner.execute("cuda", set_of(**candidates), (x, y))
except Exception as error:
    print(type(error).__name__, error)
else:
    decision = tuner.lookup("cuda", set_of(**candidates), (x, y))
    print(decision.winner, times_added(y), sorted(statuses(decision).items()))
"""


@pytest.fixture
def run(tmp_path):
    script = tmp_path / "program.py"
    script.write_text(PROGRAM)
    starter = "import runpy, sys; runpy.run_path(sys.argv.pop(1))"  # with the root on the path

    def run(scenario):
        command = [sys.executable, "-c", starter, script, scenario]
        root = Path(__file__).parents[3]
        finished = subprocess.run(command, cwd=root, capture_output=True, text=True, timeout=300)
        assert finished.stdout, finished.stderr
        return finished.stdout

    return run


@pytest.mark.parametrize("scenario", ["a candidate", "the reference", "while timed"])
@pytest.mark.slow
def test_the_candidate_is_named_and_the_next_process_skips_it(run, scenario):
    first = run(scenario)
    assert first.startswith("DeviceLost")
    assert "stray" in first
    assert "CUDA_ERROR_ILLEGAL_ADDRESS" in first
    assert "slow" not in first
    assert "quick" not in first
    assert run(scenario) == "quick 1.0 [('quick', 'ok'), ('slow', 'ok'), ('stray', 'failed')]\n"


@pytest.mark.slow
def test_a_fault_in_the_callers_earlier_work_is_blamed_on_no_candidate(run, cache_dir):
    output = run("the caller")
    assert "CUDA_ERROR_ILLEGAL_ADDRESS" in output
    assert "DeviceLost" not in output
    assert not list(cache_dir.rglob("*.json"))


def test_a_launch_that_the_driver_refuses_costs_only_that_candidate(tuner):
    def too_many_blocks(x, y):
        adder(extra=1 << 37)(x, y)

    tunables = set_of(slow=adder(naps=5), refused=too_many_blocks, quick=adder())
    decision = tuner.tune("cuda", tunables, operands())
    assert statuses(decision) == {"slow": "ok", "refused": "failed", "quick": "ok"}
