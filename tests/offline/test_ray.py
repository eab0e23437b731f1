"""`tune --ray`, on real clusters that stay on loopback."""

import contextlib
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
    finish,
    python,
    record_toy_misses,
    start,
    tuned_keys,
    tunings,
    wait_until,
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


@contextlib.contextmanager
def running_nodes(count, variables):
    with subprocess.Popen(
        [sys.executable, "-m", "tests.offline.ray_nodes", str(count)],
        env=os.environ | variables,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    ) as cluster:
        line = next(line for line in cluster.stdout if line.startswith("address "))
        yield cluster, line.split()[1]


@pytest.fixture
def two_nodes(variables):
    with running_nodes(2, variables) as (_, address):
        yield address


@contextlib.contextmanager
def client_server(address, variables):
    """What `ray start --head` runs for `ray://`, in the one-process form. Yields its address."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    options = f"--address={address}", "--host=127.0.0.1", f"--port={port}", "--mode=legacy"
    loopback = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}
    server = start("-m", "ray.util.client.server", *options, **variables, **loopback)

    def is_listening():
        assert server.poll() is None, server.stderr.read()
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    try:
        wait_until(is_listening)
        yield f"ray://127.0.0.1:{port}"
    finally:
        server.kill()
        server.wait()


@pytest.mark.slow
def test_through_ray_client_a_node_that_joins_later_gets_work(variables):
    pytest.importorskip("grpc", reason="ray[client] is not installed")
    command = "-m", "rudatune", "tune", record_toy_misses([1, 2, 3]), *TOYLIB, "--json", "--ray"
    Path("hold_1").touch()
    with (
        running_nodes(1, variables) as (cluster, address),
        client_server(address, variables) as url,
    ):
        tuning = start(*command, url, **variables, RUDATUNE_CACHE_DIR="")
        try:
            wait_until(lambda: tunings() or tuning.poll() is not None)
            print(Path("late").absolute(), file=cluster.stdin, flush=True)
            wait_until(lambda: tuned_keys() == [1, 2, 3] or tuning.poll() is not None)
        finally:
            Path("hold_1").unlink()
            ran = finish(tuning)
    assert ran.json["tunings"] == 3 and len({pid for _, pid in tunings()}) == 2


@pytest.mark.slow
def test_an_address_that_needs_a_node_on_this_host_says_what_to_do(variables):
    program = "from rudatune.offline.fleet.cluster import stay_on_loopback; stay_on_loopback(); "
    program += "from ray._private import services; services.find_node_ids = set; "
    program += "from rudatune.cli import main; raise SystemExit(main())"
    with socket.create_server(("127.0.0.1", 0)) as head:
        address = f"127.0.0.1:{head.getsockname()[1]}"
        ran = python("-c", program, "tune", "resnet50", "--ray", address, **variables)
    assert "needs a Ray node on this host" in ran.refusal


@pytest.mark.slow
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


@pytest.mark.slow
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
