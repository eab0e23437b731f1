"""Running the command and the toy library, here and in other processes."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np

import rudatune
from tests.cli import toylib

ROOT = Path(__file__).parents[2]
FIXTURES = Path(__file__).parent / "fixtures"
TOYLIB = ("--sets", "tests.cli.toylib")


class Ran(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def json(self):
        assert self.status == 0, self.err
        return json.loads(self.out)

    @property
    def refusal(self):
        """The one line of a command that was given bad input."""
        assert (self.status, self.out) == (2, "")
        (line,) = self.err.splitlines()
        return line


def start(*words, **variables):
    """Python with these arguments, in a new process."""
    path = os.pathsep.join(filter(None, [variables.pop("PYTHONPATH", ""), str(ROOT)]))
    return subprocess.Popen(
        [sys.executable, *map(str, words)],
        env=os.environ | {name: str(v) for name, v in variables.items()} | {"PYTHONPATH": path},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def finish(process):
    try:
        out, err = process.communicate(timeout=300)
    finally:
        process.kill()
    return Ran(process.returncode, out, err)


def python(*words, **variables):
    return finish(start(*words, **variables))


def record_toy_misses(lengths, path="misses.jsonl"):
    with rudatune.configure(mode="off", record=path):
        for length in lengths:
            toylib.double(np.ones(length))
    return path


def tunings():
    """The key and the process of each tuning that the toy library has begun."""
    log = Path("tunings.log")
    lines = log.read_text().splitlines() if log.exists() else []
    return [tuple(map(int, line.split())) for line in lines]


def tuned_keys():
    return sorted(key for key, _ in tunings())


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)
