"""The Redis store, against a real server on loopback."""

import json
import logging
import signal
import sys
import time
from pathlib import Path

import numpy as np
import pytest

import rudatune
from rudatune import LocalTuner
from rudatune.settings import resolve
from rudatune.store import redis_lease, redis_server
from rudatune.store.choose import open_store
from rudatune.store.record import Address
from tests.cli import toylib
from tests.cli.running import (
    TOYLIB,
    finish,
    record_toy_misses,
    start,
    tuned_keys,
    tunings,
    wait_until,
)

PASSWORD = "hunter2"
RANK = """
import json, sys, numpy as np
from rudatune.store import redis_lease
from tests.cli import toylib
redis_lease.LIFE_SECONDS, *lengths = map(int, sys.argv[1:])
for length in lengths:
    assert list(toylib.double(np.ones(length))) == [2] * length
print(json.dumps([toylib.winner(length) for length in lengths]))
"""


@pytest.fixture
def rank():
    """Starts a process with a cache folder of its own, as on another machine."""
    started = []

    def start_rank(*words):
        number = len(started)
        started.append(start(*words, RUDATUNE_CACHE_DIR=f"machine{number}", BIAS=number))
        return started[-1]

    yield start_rank
    for process in started:
        process.kill()
        process.wait()


def machine(name):
    return LocalTuner("toylib", "v1", cache_dir=name)


def tune(tuner, length):
    return tuner.tune(toylib.DEVICE, toylib.tunables(), (np.ones(length),))


def lookup(tuner, length):
    return tuner.lookup(toylib.DEVICE, toylib.tunables(), (np.ones(length),))


def test_eight_machines_make_20_tunings_for_20_keys_and_agree(server, rank):
    Path("hold_1").touch()
    ranks = [rank("-c", RANK, 10, *range(1, 21)) for _ in range(8)]
    wait_until(lambda: server.client.info("clients")["connected_clients"] > 8)
    Path("hold_1").unlink()
    answers = [finish(each) for each in ranks]
    assert tuned_keys() == list(range(1, 21))
    assert all(answer.json == answers[0].json and not answer.err for answer in answers)
    assert None not in answers[0].json and server.client.keys("*lease*") == []


def test_ranks_with_one_list_skip_what_is_taken(server, rank):
    command = "-m", "rudatune", "tune", record_toy_misses([1, 2, 3, 4]), *TOYLIB, "--json"
    Path("hold_1").touch()
    first = rank(*command)
    wait_until(tunings)
    second = rank(*command)
    wait_until(lambda: len(server.client.keys("*decision*")) == 3)
    Path("hold_1").unlink()
    results = [finish(first).json, finish(second).json]
    assert tunings() == [(1, first.pid), (2, second.pid), (3, second.pid), (4, second.pid)]
    assert [result["tunings"] for result in results] == [1, 3]
    assert len({tuple(row["winner"] for row in result["results"]) for result in results}) == 1


def test_killing_the_holder_hangs_nobody_and_loses_no_finished_decision(server, rank):
    Path("kill_at_2").touch()
    assert finish(rank("-c", RANK, 2, 1, 2)).status == -signal.SIGKILL
    assert server.client.keys("*lease*")
    assert [tune(machine("b"), length).source for length in (1, 2)] == ["stored", "tuned"]
    assert tuned_keys() == [1, 2, 2]


def test_a_lease_outlives_its_term_while_its_holder_does(server, monkeypatch):
    monkeypatch.setattr(redis_lease, "LIFE_SECONDS", 1.0)
    address = Address("tuner", "", "", "model", "1")
    ours, theirs = (
        open_store(resolve({"cache_dir": Path(name)})).key_lease(address) for name in "ab"
    )
    assert ours.acquire() and not theirs.acquire()
    before = theirs.progress()
    ours.heartbeat()
    time.sleep(1.5)
    theirs.release()  # not its own to free
    assert not theirs.acquire() and theirs.progress() != before
    ours.release()
    assert theirs.acquire()
    theirs.release()


def test_killing_the_server_is_one_warning_and_loses_no_finished_decision(server, rank):
    Path("hold_2").touch()
    holder = rank("-c", RANK, 10, 1, 2, 3)
    wait_until(lambda: tuned_keys() == [1, 2])
    waiter = rank("-c", RANK, 10, 1, 2, 3)
    wait_until(lambda: list(Path("machine1").rglob("*.json")))
    server.kill()
    Path("hold_2").unlink()
    for answer in finish(holder), finish(waiter):
        assert answer.json[0] == "scaling" and None not in answer.json
        assert len(answer.err.splitlines()) == 1 and PASSWORD not in answer.err
    assert tuned_keys().count(1) == 1

    server.start()  # empty: a machine's copies refill it
    assert lookup(machine("machine0"), 3).winner == lookup(machine("new"), 3).winner == "scaling"


@pytest.mark.skipif(sys.platform == "win32", reason="needs signals")
def test_a_server_that_stops_answering_is_waited_for_once(server, caplog, monkeypatch):
    monkeypatch.setattr(redis_server, "TIMEOUT_SECONDS", 0.2)
    server.process.send_signal(signal.SIGSTOP)
    assert [tune(machine("a"), length).winner for length in (1, 2)] == ["scaling", "adding"]
    assert len(caplog.messages) == 1 and "Timeout" in caplog.text


def test_a_server_that_comes_back_is_used_again(server, monkeypatch):
    monkeypatch.setattr(redis_server, "RETRY_SECONDS", 0)
    server.kill()
    tune(machine("a"), 1)
    server.start()
    tune(machine("a"), 2)
    assert lookup(machine("b"), 2).source == "stored"


def test_a_full_server_is_still_read(server, caplog):
    tune(machine("a"), 1)
    server.client.config_set("maxmemory", 1)
    assert [tune(machine("b"), length).source for length in (2, 1)] == ["tuned", "stored"]
    assert len(caplog.messages) == 1 and lookup(machine("b"), 2)


def test_the_servers_decision_beats_a_machines_own(server, monkeypatch):
    with rudatune.configure(store=None):
        assert tune(machine("a"), 1).winner == "scaling"
    monkeypatch.setenv("BIAS", "1")
    assert tune(machine("b"), 1).winner == tune(machine("a"), 1).winner == "adding"


def test_a_cleared_decision_is_not_restored_from_a_copy(server, cli):
    tune(machine("a"), 1)
    tune(LocalTuner("other*", cache_dir="a"), 1)
    assert len(json.loads(cli("export").out)["decisions"]) == 2
    machine("b").clear()
    assert lookup(machine("a"), 1) is None
    assert cli("clear", "--cache-dir", "a").out == "Removed 1 decision.\n"


@pytest.mark.parametrize(("text", "is_mended"), [(b"\xff", True), (b'{"format": 2}', False)])
def test_a_damaged_entry_is_mended_and_a_later_format_left_alone(server, caplog, text, is_mended):
    tune(machine("a"), 1)
    (name,) = server.client.keys("*decision*")
    server.client.set(name, text)
    assert tune(machine("b"), 1).source == "tuned"
    assert len(caplog.messages) == 1 and (server.client.get(name) != text) == is_mended


@pytest.mark.parametrize(
    "url",
    [
        "redis://:s3cret@127.0.0.1:{port}",
        "redis://me:s3cret%2Fs3cret@127.0.0.1:{port}/0",
        "redis://127.0.0.1:{port}?password=s3cret",
        "redis://127.0.0.1:{port}?pasword=s3cret",
        "redis://:s3cret/s3cret@127.0.0.1:{port}",
        "redis://127.0.0.1:{port}/s3cret@127.0.0.1",
        "redis://:s3cret#@127.0.0.1:{port}",
        "redis://:[s3cret@127.0.0.1:{port}",
        "redis://127.0.0.1:s3cret",
    ],
)
def test_no_password_shows_in_a_log_or_an_error(server, cli, caplog, url):
    caplog.set_level(logging.DEBUG)
    url = url.format(port=server.port)
    with rudatune.configure(store=url):
        assert tune(machine("a"), 1).winner == "scaling"
    assert caplog.text.count("Carrying on with the local store") == 1
    assert "s3cret" not in caplog.text + cli("show", "--store", url).refusal


def test_without_redis_py_calls_work_and_the_warning_says_what_to_install(
    server, caplog, monkeypatch
):
    monkeypatch.setitem(sys.modules, "redis", None)
    assert tune(machine("a"), 1).winner == "scaling"
    assert "`redis` extra" in caplog.text
