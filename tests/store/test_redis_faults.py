"""Nothing is lost while the Redis server is away, paused, full or a replica."""

import contextlib
import json
import re
import selectors
import signal
import socket
import threading
import time
from pathlib import Path

import pytest

from rudatune import TunableSet, configure
from rudatune.settings import resolve
from rudatune.store import redis_lease, redis_server
from rudatune.store.choose import open_store
from rudatune.store.record import Address
from tests.cli.running import ROOT, python
from tests.scripted import Lab, ramp, wait_until

AILMENTS = pytest.mark.parametrize("ailment", ["away", "paused", "full", "replica"])


class Machine(Lab):
    """A new process with the cache folder `name`. Its tunings choose `b`."""

    def __init__(self, name, **settings):
        super().__init__(cache_dir=name, **settings)
        self.set = self.set_of(TunableSet(len), a=2, b=1)

    def tunes(self, key, **options):
        return self.tune(self.set, ramp(key), **options).source == "tuned"

    def pin(self, key):
        self.tuner.pin(self.device, self.set, (ramp(key),), "a")

    def winners(self, *keys):
        return [(found := self.lookup(self.set, ramp(key))) and found.winner for key in keys]


@pytest.fixture
def impatient(monkeypatch):
    """For a server that is meant to be silent. One that is merely slow is soon probed again."""
    monkeypatch.setattr(redis_server, "TIMEOUT_SECONDS", 0.5)


def fresh_winners(*keys):
    return Machine(f"new{time.monotonic_ns()}").winners(*keys)


@AILMENTS
def test_changes_hold_locally_and_reach_the_server_unasked(server, impatient, ailment):
    assert Machine("a").tunes(1) and Machine("a").tunes(2)
    with getattr(server, ailment)():
        Machine("a").pin(1)
        Machine("a").tuner.clear(key=2)
        assert Machine("a").tunes(3)
        assert Machine("a").winners(1, 2, 3) == ["a", None, "b"]
    wait_until(lambda: fresh_winners(1, 2, 3) == ["a", None, "b"])
    wait_until(lambda: not list(Path("a/redis").glob("*/unsent/*")))


@pytest.mark.parametrize("error", [TimeoutError, ConnectionError, ValueError, KeyboardInterrupt])
def test_a_signal_handlers_error_during_a_read_reaches_the_caller(server, error):
    def handler(*_):
        raise error("from the handler")

    machine = Machine("a")
    assert machine.tunes(1) and Machine("b").tunes(2)
    before = signal.signal(signal.SIGUSR1, handler)
    sender = threading.Timer(0.3, signal.pthread_kill, [threading.get_ident(), signal.SIGUSR1])
    try:
        with server.paused(), pytest.raises(error, match="from the handler"):
            sender.start()
            machine.winners(3)
    finally:
        sender.join()
        signal.signal(signal.SIGUSR1, before)
    assert machine.winners(2, 3) == ["b", None]


def test_the_next_process_sends_what_an_ended_one_could_not(server):
    with server.full():
        program = "from tests.store.test_redis_faults import Machine; Machine('a').pin(1)"
        assert python("-c", program).status == 0
    assert fresh_winners(1) == [None]
    Machine("a").winners(2)
    assert fresh_winners(1) == ["a"]


def test_a_clear_also_reaches_what_only_the_absent_server_had(server):
    assert Machine("b").tunes(1) and Machine("b").tunes(2)
    server.client.save()
    with server.away():
        Machine("a").tuner.clear()
        assert Machine("a").tunes(2)
    wait_until(lambda: fresh_winners(1, 2) == [None, "b"])


def test_a_tuning_that_did_not_know_of_a_pin_loses_and_of_an_older_clear_wins(server):
    Machine("b").pin(1)
    Machine("b").tunes(2)
    Machine("b").tuner.clear(key=2)
    server.client.save()
    with server.away():
        assert Machine("a").tunes(1) and Machine("a").tunes(2)
    wait_until(lambda: Machine("a").winners(1, 2) == fresh_winners(1, 2) == ["a", "b"])
    assert Machine("a").tunes(1, force=True) and Machine("b").winners(1) == ["b"]


def test_an_old_copy_that_refills_the_server_first_undoes_no_pin_or_clear(server):
    assert Machine("a").tunes(1) and Machine("a").tunes(2)
    Machine("b").pin(1)
    Machine("b").tuner.clear(key=2)
    server.client.flushall()
    Machine("a").winners(1, 2)
    assert Machine("b").winners(1, 2) == Machine("a").winners(1, 2) == ["a", None]


def test_a_process_restores_all_that_it_met_once_it_notices_a_restart(server):
    assert Machine("a").tunes(1)
    with server.away():
        pass
    assert Machine("a").tunes(2) and fresh_winners(1, 2) == ["b", "b"]


def test_a_pin_without_a_revision_stands(server):
    Machine("b").pin(1)
    server.client.delete(*server.client.keys("*revision*"))  # as the first release stored it
    with configure(store=None):
        assert Machine("a").tunes(1)
    assert Machine("a").winners(1) == ["a"]


def test_a_machine_with_no_writable_folder_still_pins_forces_and_clears(server):
    Path("file").touch()
    Machine("file/a").pin(1)
    assert fresh_winners(1) == ["a"]
    assert Machine("file/a").tunes(1, force=True) and fresh_winners(1) == ["b"]
    Machine("file/a").tuner.clear()
    assert fresh_winners(1) == [None]


def test_clear_frees_a_full_server(server, cli):
    assert Machine("a").tunes(1) and Machine("a").tunes(2)
    with server.full():
        assert cli("clear").out == "Removed 2 decisions.\n"
        assert server.client.mget(server.client.keys("*decision*")) == [b"cleared"] * 2


def test_a_command_reads_a_replica_and_says_that_its_change_is_postponed(server, cli):
    Machine("a").tunes(1)
    with server.replica():
        assert len(cli("show", "--json").json["decisions"]) == 1
        assert "will send them" in cli("clear").refusal
    wait_until(lambda: fresh_winners(1) == [None])


def test_clearing_one_key_reads_no_other(server):
    assert all(Machine("a").tunes(key) for key in range(1, 21))
    server.client.config_resetstat()
    Machine("b").tuner.clear(key=7)
    assert server.client.info("stats")["keyspace_hits"] < 20
    assert Machine("a").winners(6, 7) == ["b", None]


def test_an_export_raises_and_keeps_its_file_while_the_server_is_away(server):
    Machine("a").tunes(1)
    Machine("b").tuner.export("tuned.json")
    with server.away(), pytest.raises(OSError, match="was not written"):
        Machine("b").tuner.export("tuned.json")
    assert len(json.loads(Path("tuned.json").read_text())["decisions"]) == 1


def test_a_short_pause_costs_nobody_the_lease(server, impatient, monkeypatch):
    monkeypatch.setattr(redis_server, "PAUSE_SECONDS", 1000)
    monkeypatch.setattr(redis_lease, "RENEWALS_PER_LIFE", 100)
    address = Address("tuner", "", "", "model", "1")
    ours, theirs = (open_store(resolve({"cache_dir": Path(n)})).key_lease(address) for n in "ab")
    assert ours.acquire() and not theirs.acquire()
    with server.paused():
        assert not theirs.acquire()
    ours.heartbeat()
    (name,) = server.client.keys("*lease*")
    wait_until(lambda: server.client.get(name).endswith(b":1"), 20)  # it is renewed again
    ours.release()


def test_a_process_that_ends_during_a_pause_still_delivers(server):
    program = f"""
import os, signal, threading
from rudatune.store import redis_server
from tests.store.test_redis_faults import Machine
redis_server.TIMEOUT_SECONDS, redis_server.PAUSE_SECONDS = 0.5, 100
os.kill({server.process.pid}, signal.SIGSTOP)
Machine("a").pin(1)
timer = threading.Timer(0.5, os.kill, [{server.process.pid}, signal.SIGCONT])
timer.daemon = True
timer.start()
"""
    assert python("-c", program).status == 0
    assert fresh_winners(1) == ["a"]


@contextlib.contextmanager
def forwarding(ports):
    """Yields a port whose new connections lead to `ports[0]`, as a primary's name does."""
    with socket.create_server(("127.0.0.1", 0)) as door, selectors.DefaultSelector() as selector:
        selector.register(door, selectors.EVENT_READ)
        done = threading.Event()

        def serve():
            while not done.is_set():
                for key, _ in selector.select(0.05):
                    if key.fileobj is door:
                        ends = door.accept()[0], socket.create_connection(("127.0.0.1", ports[0]))
                        for end, other in ends, ends[::-1]:
                            selector.register(end, selectors.EVENT_READ, other)
                    elif data := key.fileobj.recv(1 << 16):
                        key.data.sendall(data)
                    else:
                        selector.unregister(key.fileobj)

        (thread := threading.Thread(target=serve)).start()
        try:
            yield door.getsockname()[1]
        finally:
            done.set()
            thread.join()


def test_after_a_failover_the_client_reconnects(server, warned):
    primary, ports = type(server)(), [server.port]
    try:
        with (
            forwarding(ports) as port,
            configure(store=server.url.replace(str(server.port), str(port))),
        ):
            assert Machine("a").tunes(1)
            with server.replica():
                ports[0] = primary.port
                assert Machine("a").tunes(2)
        assert len(primary.client.keys("*decision*")) == 2 and not warned()
    finally:
        primary.kill()


@pytest.mark.parametrize("tail", ["0", "3", "3?decode_responses=True"])
def test_the_documented_account_works_on_any_database(server, cli, warned, tail):
    manual = (ROOT / "docs" / "fleets.md").read_text()
    server.client.execute_command(*re.search(r"^ACL SETUSER .*", manual, re.M)[0].split())
    with configure(store=f"redis://rudatune:PASSWORD@127.0.0.1:{server.port}/{tail}"):
        assert Machine("a").tunes(1) and not Machine("b").tunes(1)
        assert cli("clear").out == "Removed 1 decision.\n"
    assert not warned()


@pytest.mark.slow
def test_eight_processes_lose_nothing_through_every_ailment_in_turn(server):
    ran = python(ROOT / "tests" / "benchmarks" / "sick_redis.py")
    assert ran.status == 0, ran.out + ran.err
