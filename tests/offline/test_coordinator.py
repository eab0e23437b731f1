"""The coordinator's policy, on a scripted cluster whose calls end in the order they began."""

from types import SimpleNamespace

import pytest

from rudatune import LocalTuner, Tunable, TunableSet, get_device
from rudatune.devices.cpu_stopwatch import CpuStopwatch
from rudatune.offline.fleet import coordinator
from rudatune.offline.fleet.coordinator import Coordinator, Slot
from rudatune.offline.fleet.worker import Worker
from rudatune.offline.jobs import PreparedJob
from rudatune.offline.tuning import JobResult
from rudatune.store.record import Address, Record

TUNER = LocalTuner("lib")


class Lost(Exception):
    pass


RAY = SimpleNamespace(
    wait=lambda calls, timeout: ([c for c in calls if not getattr(c, "hangs", False)][:1], []),
    get=lambda call: call(),
    kill=lambda worker: None,
    exceptions=SimpleNamespace(RayError=Lost),
)


class Node:
    """Its workers answer at once. After `lives` tunings it is gone for good."""

    def __init__(self, model, lives=100, hangs=False):
        self._model, self._lives, self._hangs = model, lives, hangs
        self.tuned, self._open = [], None

    def slot(self):
        handles = {"model": self._hello, "open": self._open_job, "tune": self._tune}
        worker = SimpleNamespace(**{name: self._remote(fn) for name, fn in handles.items()})
        return Slot("node", lambda: worker)

    def _remote(self, method):
        def remote(*args):
            def call():
                if self._lives <= 0:
                    raise Lost("the node is gone")
                return method(*args)

            call.hangs = self._hangs
            return call

        return SimpleNamespace(remote=remote)

    def _hello(self, job):
        return self._model

    def _open_job(self, job):
        self._open = Address("lib", "", "", self._model, job.name)
        return self._open

    def _tune(self, stored, widen):
        self._lives -= 1
        if not self._lives:
            raise Lost("the node is gone")
        self.tuned.append(self._open.key)
        record = Record(address=self._open, key_text="", arch="", toolchain="", ranking=("a",))
        return JobResult(address=self._open, was_tuned=True), record


def run(keys, *nodes, later=()):
    """`later` lists the nodes that have joined at each further look at the cluster."""
    jobs = [SimpleNamespace(name=key, tuner=lambda: TUNER) for key in keys]
    arrivals = iter([nodes, *later])
    coordinator = Coordinator(RAY, jobs, force=False, widen=False)
    return list(coordinator.run(lambda: [node.slot() for node in next(arrivals, [])]))


def test_each_model_gets_the_whole_list_and_its_devices_share_it(cli):
    first, second, other = Node("big"), Node("big"), Node("small")
    assert len(run("1234", first, second, other)) == 8
    assert (first.tuned, second.tuned, other.tuned) == (["1", "3"], ["2", "4"], list("1234"))
    assert len(cli("show", "--json").json["decisions"]) == 8


def test_nodes_that_join_later_get_work(monkeypatch):
    monkeypatch.setattr(coordinator, "NEW_NODES_SECONDS", 0)
    first, late, other = Node("big"), Node("big"), Node("small")
    assert len(run("123456", first, later=[[], [], [late, other]])) == 12
    assert late.tuned and sorted(first.tuned + late.tuned) == other.tuned == list("123456")


def test_jobs_that_share_a_key_share_its_tuning():
    first, second = Node("big"), Node("big")
    ended = run("11121", first, second)
    assert sorted(first.tuned + second.tuned) == ["1", "2"]
    assert sorted(position for position, _ in ended) == [0, 1, 2, 3, 4]
    assert sum(outcome.was_tuned for _, outcome in ended) == 2


def test_a_lost_nodes_job_and_those_that_waited_for_it_go_to_the_others():
    doomed, other = Node("big", lives=1), Node("big")
    ended = run("112", doomed, other)
    assert sorted(other.tuned) == ["1", "2"]
    assert len(ended) == 3 and not any(outcome.error for _, outcome in ended)


def test_a_model_with_no_worker_left_fails_only_its_own_jobs():
    ended = run("123", Node("big", lives=2), Node("small"))
    assert [o.error for _, o in ended if o.error] == ["no worker is left on big"] * 2
    assert len(ended) == 6


def test_a_device_that_stays_taken_is_not_waited_for_for_ever(monkeypatch):
    monkeypatch.setattr(coordinator, "START_SECONDS", 0)
    with pytest.raises(RuntimeError, match="stayed taken"):
        run("1", Node("big", hangs=True))


def test_a_cluster_without_the_device_says_so():
    with pytest.raises(RuntimeError, match="no such device"):
        run("1")


@pytest.mark.parametrize("force", [False, True])
def test_the_candidate_that_lost_a_device_is_skipped_on_any_other_node(force, monkeypatch):
    ran = []

    def faults(x):
        ran.append(x)
        raise RuntimeError("illegal address")

    def start():
        """Each worker is on a new node, with a store of its own."""
        worker = Worker({})
        methods = {name: getattr(worker, name) for name in ("model", "open", "tune")}
        return SimpleNamespace(**{name: Node("")._remote(fn) for name, fn in methods.items()})

    def prepare():
        return PreparedJob(LocalTuner("lib", store="memory"), device, tunables, (-1,), None)

    device = get_device("cpu")
    tunables = TunableSet(abs).with_(Tunable("good", abs)).with_(Tunable("faults", faults))
    job = SimpleNamespace(name="job", threads=None, prepare=prepare)
    job.tuner, job.target = lambda: TUNER, lambda: device
    monkeypatch.setattr(CpuStopwatch, "why_lost", lambda self: "CUDA_ERROR_ILLEGAL_ADDRESS")
    arrivals = iter([[Slot("node", start)]])
    ended = Coordinator(RAY, [job], force=force, widen=False).run(lambda: next(arrivals, []))
    assert [result.decision.winner for _, result in ended] == ["good"] and len(ran) == 1


def test_a_new_worker_on_the_same_node_skips_it_with_no_word_from_the_coordinator(monkeypatch):
    tunables = TunableSet(abs).with_(Tunable("good", abs)).with_(Tunable("faults", lambda x: x / 0))
    job = SimpleNamespace(threads=None)
    job.prepare = lambda: PreparedJob(LocalTuner("lib"), get_device("cpu"), tunables, (-1,), None)
    monkeypatch.setattr(CpuStopwatch, "why_lost", lambda self: "CUDA_ERROR_ILLEGAL_ADDRESS")
    results = []
    for _ in range(3):
        (worker := Worker({})).open(job)
        results.append(worker.tune(None, False)[0])
    assert [result.is_device_lost for result in results] == [True, False, False]
    assert [result.was_tuned for result in results] == [False, True, True]
