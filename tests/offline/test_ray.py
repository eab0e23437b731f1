"""`tune --ray`, on real clusters that stay on loopback."""

import importlib.util
import json
import os
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from tests.cli import toylib
from tests.cli.running import (
    ROOT,
    TOYLIB,
    python,
    record_toy_misses,
    tuned_keys,
    tunings,
)

pytestmark = pytest.mark.skipif(
    importlib.util.find_spec("ray") is None, reason="the ray extra is not installed"
)

# Loaded by every Python process of the cluster. It stops an attempt, and notes it.
GUARD = """
import os, sys
def guard(event, args):
    if event in ("socket.connect", "socket.bind", "socket.getaddrinfo"):
        address = args if event == "socket.getaddrinfo" else args[1]
        local = ("127.0.0.1", "::1", "localhost", os.uname().nodename)
        if isinstance(address, tuple) and address[0] not in local:
            if event != "socket.bind" or address[1]:
                with open(os.path.join(os.environ["TOYLIB_FOLDER"], "outside.log"), "a") as log:
                    print(event, address, sys.argv[0], file=log)
                raise OSError("only loopback")
sys.addaudithook(guard)
"""


@pytest.fixture
def variables(tmp_path):
    """Ray keeps a token in the home folder, and its sockets' paths must be short."""
    (tmp_path / "sitecustomize.py").write_text(GUARD)
    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as short:
        yield {
            "HOME": short,
            "RAY_TMPDIR": short,
            "TOYLIB_FOLDER": str(tmp_path),
            "PYTHONPATH": os.pathsep.join([str(tmp_path), str(ROOT), *sys.path]),
        }
    assert not Path("outside.log").exists(), Path("outside.log").read_text()


@pytest.fixture
def two_nodes(variables):
    with subprocess.Popen(
        [sys.executable, "-m", "tests.offline.ray_nodes"],
        env=os.environ | variables,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    ) as cluster:
        yield next(line for line in cluster.stdout if line.startswith("address ")).split()[1]


def test_two_nodes_tune_each_key_once_also_when_a_worker_is_killed(two_nodes, variables, cli):
    misses = record_toy_misses(range(1, 13))
    cli("tune", record_toy_misses([12], "done.jsonl"), *TOYLIB)
    Path("kill_at_6").touch()
    command = "-m", "rudatune", "tune", misses, misses, *TOYLIB, "--json", "--ray", two_nodes
    ran = python(*command, **variables)
    assert tuned_keys() == sorted([*range(1, 13), 6])  # the first try at 6 was cut off
    assert (ran.json["tunings"], len(ran.json["results"])) == (11, 24)
    assert "lost a worker" in ran.err
    parents = {path.name for path in Path().glob("parent_*")} - {f"parent_{os.getpid()}"}
    assert len(parents) == 2
    assert len({pid for _, pid in tunings()} - {os.getpid()}) >= 2
    assert [toylib.winner(length) for length in range(1, 13)] == ["scaling", "adding"] * 6


def test_with_no_address_it_starts_a_cluster_and_gives_up_only_a_deadly_job(variables):
    Path("always_kill_at_2").touch()
    command = "-m", "rudatune", "tune", record_toy_misses([1, 2, 3]), *TOYLIB, "--json", "--ray"
    ran = python(*command, **variables, RAY_ADDRESS="127.0.0.1:1")
    assert ran.status == 1 and "3 workers died on it" in ran.err
    winners = [row.get("winner") for row in json.loads(ran.out)["results"]]
    assert winners == ["scaling", None, "scaling"] == [toylib.winner(n) for n in (1, 2, 3)]


def test_an_address_where_nothing_listens_fails_at_once(cli):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unused.getsockname()[1]}"
        assert "no Ray cluster answers" in cli("tune", "resnet50", "--ray", address).refusal
