"""Runs pytest until a deadline, and collects what `plugin.py` wrote down while it ran."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).parents[2]
_SEVERITY = ["not run", "passed", "skipped", "failed"]  # of a test's setup, call and teardown
_LOG_TAIL = 4000


def run_pytest(parts, options, environment, jobs, deadline):
    """`parts` maps names to paths. Returns a result for each test, and the end of the output."""
    with tempfile.TemporaryDirectory() as folder:
        events, log = Path(folder, "events.jsonl"), Path(folder, "log")
        events.touch()
        command = [sys.executable, "-m", "pytest", "-p", "tests.gpu_check.plugin", "-q", "-rN"]
        command += ["--tb=short", "--continue-on-collection-errors", "-p", "no:cacheprovider"]
        command += [f"-n{jobs}", "--maxschedchunk=2", "--max-worker-restart=1000"]
        command += [f"--basetemp={folder}/temp", *options]
        command += [path for paths in parts.values() for path in paths]
        variables = {"RUDATUNE_TEST_EVENTS": str(events)}
        if jobs > 1:  # the processes fill the cores already
            variables |= {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
        # An outer pytest's variables would make this one take itself for a worker.
        environment = {k: v for k, v in environment.items() if not k.startswith("PYTEST_XDIST")}
        with log.open("wb") as output:
            status = _run_until(deadline, command, environment | variables, output)
        checks = _read_events(events.read_text(encoding="utf-8"), parts)
        tail = log.read_text(encoding="utf-8", errors="replace")[-_LOG_TAIL:]
    # pytest gives 1 for failed tests, and 5 if `-k` left none.
    if status not in (0, 1, 5) or (status == 1 and not checks):
        problem = "it ran out of time" if status is None else f"it ended with status {status}"
        check = {"name": "pytest", "outcome": "failed", "message": problem}
        unfinished = {each["part"] for each in checks if each["outcome"] == "not run"}
        checks += [check | {"part": part} for part in unfinished or parts]
    return checks, tail


def _run_until(deadline, command, environment, output):
    """The exit status, or `None` at the deadline. No process that it started is left."""
    process = subprocess.Popen(
        command, cwd=ROOT, env=environment, stdout=output, stderr=output, start_new_session=True
    )
    try:
        return process.wait(max(0, deadline - time.monotonic()))
    except subprocess.TimeoutExpired:
        return None
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def _read_events(text, parts):
    checks = {}
    for line in text.split("\n")[:-1]:  # the last is empty, or was cut short by the kill
        event = json.loads(line)
        earlier = checks.setdefault(event["name"], event)
        if _SEVERITY.index(event["outcome"]) > _SEVERITY.index(earlier["outcome"]):
            checks[event["name"]] = earlier | event
    owners = {path: part for part, paths in parts.items() for path in paths}
    for name, check in checks.items():
        own = (part for path, part in owners.items() if name.startswith(path))
        check["part"] = next(own, next(iter(parts)))
    return list(checks.values())
