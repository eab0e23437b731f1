"""`prepare` and `workers`."""

import os
import signal
import sys
import threading
import time

import pytest

from rudatune import Space, TunableSet, Unsupported, configure
from rudatune.settings import resolve
from rudatune.tuning.processes import workers
from tests.scripted import MS, Lab, double, is_alive, one_key, statuses, trial_of, wait_until

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


@pytest.fixture
def eager(monkeypatch):
    """Any work at all pays for a worker."""
    monkeypatch.setattr(workers, "WORK_PER_WORKER_SECONDS", 0)
    monkeypatch.setattr(workers, "EVIDENCE_SECONDS", 0)


def variants(count, prepare):
    space = Space({"n": range(count)})
    return TunableSet(one_key).with_space("k", space, lambda n: double, prepare=prepare)


def with_a_worker(folder, in_worker=lambda n: None):
    """A `prepare` whose first call waits until another process has begun the last."""
    parent = os.getpid()

    def prepare(key, n):
        (folder / f"{n}.pid").write_text(str(os.getpid()))
        if os.getpid() != parent:
            in_worker(n)
        elif n == 0:
            wait_until((folder / "2.pid").exists)

    return prepare


def test_every_candidate_is_prepared_once_with_its_key_before_any_trial():
    lab = Lab()
    tunables = TunableSet(len)
    for name in "abc":
        prepare = lambda key, name=name: lab.calls.append((name, key))  # noqa: E731
        tunables = tunables.with_(lab.candidate(name, 1, prepare=prepare))
    lab.execute(tunables)
    assert lab.calls[:4] == [("a", 8), ("b", 8), ("c", 8), "a"]
    assert lab.calls.count(("b", 8)) == 1


def test_only_those_that_are_tried_are_prepared():
    prepared = []
    decision = Lab(max_trials=30).tune(variants(500, lambda key, n: prepared.append(f"k[n={n}]")))
    assert sorted(prepared) == sorted(statuses(decision))
    assert len(prepared) == 30


def test_compiling_is_never_timed():
    lab = Lab()
    slow_to_compile = lab.candidate("b", 1, prepare=lambda key: lab.device.spend(60))
    decision = lab.tune(lab.set_of(a=2).with_(slow_to_compile))
    assert (decision.winner, trial_of(decision, "b").seconds) == ("b", 1 * MS)


def test_an_error_in_prepare_costs_one_candidate_even_the_reference(warned):
    def prepare(key, n):
        if n < 2:
            raise (SyntaxError("bad kernel"), Unsupported("needs sm_90"))[n]

    decision = Lab().tune(variants(4, prepare))
    assert [trial.status for trial in decision.trials] == ["failed", "unsupported", "ok", "ok"]
    assert decision.trials[0].reason.startswith("SyntaxError in prepare (test_workers.py, line ")
    assert len(warned()) == 1


def test_a_budget_is_not_all_spent_on_compiles():
    lab = Lab(budget=3.5, workers=2)
    decision = lab.tune(variants(50, lambda key, n: lab.device.spend(1)))
    assert lab.device.now == 4
    assert not decision.finished


def test_quick_compiles_start_no_process(monkeypatch):
    started = []
    monkeypatch.setattr(workers, "Child", lambda: started.append(1))
    monkeypatch.setattr(workers, "EVIDENCE_SECONDS", 60)  # however busy the machine is
    Lab(workers=4).tune(variants(20, lambda key, n: None))
    assert not started


@on_linux
def test_a_closure_runs_in_a_worker_under_the_callers_settings(eager, tmp_path):
    def note_settings(n):
        (tmp_path / "folder").write_text(str(resolve().cache_folder))

    threads = threading.active_count()
    with configure(cache_dir=tmp_path / "elsewhere"):
        decision = Lab(workers=2).tune(variants(3, with_a_worker(tmp_path, note_settings)))
    assert set(statuses(decision).values()) == {"ok"}
    assert (tmp_path / "folder").read_text() == str(tmp_path / "elsewhere")
    worker = int((tmp_path / "1.pid").read_text())
    assert worker != os.getpid()
    assert not is_alive(worker)
    wait_until(lambda: threading.active_count() <= threads)


def test_no_trial_starts_while_a_worker_compiles(eager, tmp_path):
    def slowly(n):
        time.sleep(0.2)
        (tmp_path / f"{n}.done").touch()

    seen = []
    tunables = variants(3, with_a_worker(tmp_path, slowly))
    Lab(workers=2).tune(tunables.with_reset(lambda: seen.append(len([*tmp_path.glob("*.done")]))))
    assert set(seen) == {2}


def test_a_compile_that_crashes_its_worker_fails_one_candidate(eager, tmp_path):
    def crash(n):
        if n == 1:
            os.kill(os.getpid(), signal.SIGSEGV)

    decision = Lab(workers=2).tune(variants(3, with_a_worker(tmp_path, crash)))
    assert [trial.status for trial in decision.trials] == ["ok", "failed", "ok"]
    assert "SIGSEGV" in decision.trials[1].reason


def test_an_error_that_only_a_worker_meets_fails_nobody(eager, tmp_path):
    decision = Lab(workers=2).tune(variants(3, with_a_worker(tmp_path, lambda n: 1 / 0)))
    assert set(statuses(decision).values()) == {"ok"}


def test_what_cannot_be_pickled_is_prepared_here(eager):
    lock, prepared = threading.Lock(), []

    def prepare(key, n):
        with lock:
            time.sleep(0.03)
            prepared.append(n)

    Lab(workers=2).tune(variants(4, prepare))
    assert sorted(prepared) == [0, 1, 2, 3]


UNGUARDED = """
    import multiprocessing, os, sys, time
    from pathlib import Path
    from rudatune import LocalTuner, Space, TunableSet

    print("top level", flush=True)

    def prepare(key, n):
        Path(f"{n}.{os.getpid()}.pid").touch()
        while HANG or (os.getpid() == tuning and not list(Path().glob("1.*"))):
            time.sleep(0.01)

    def tune():
        global tuning
        tuning, space = os.getpid(), Space({"n": range(40)})
        tunables = TunableSet(abs).with_space("k", space, lambda n: abs, prepare=prepare)
        print(LocalTuner("unguarded", workers=2).execute("cpu", tunables, (-7,)), flush=True)

    HANG = sys.argv[1] == "hang"
    if sys.argv[1] == "daemon":
        daemon = multiprocessing.get_context("fork").Process(target=tune, daemon=True)
        daemon.start()
        daemon.join()
    else:
        try:
            tune()
        except KeyboardInterrupt:
            print("interrupted", flush=True)
            sys.stdin.read()
"""


def pids_in(folder):
    return {int(path.name.split(".")[1]) for path in folder.glob("*.pid")}


@on_linux
@pytest.mark.parametrize("how", ["script", "daemon"])
def test_workers_serve_a_script_with_no_main_guard_and_a_daemon(scripts, how):
    assert scripts.run(UNGUARDED, how) == "top level\n7"
    assert len(pids_in(scripts.folder)) == 2


@on_linux
@pytest.mark.parametrize("end", [signal.SIGINT, signal.SIGKILL])
def test_ctrl_c_or_a_kill_stops_the_queue_and_leaves_no_worker(scripts, end):
    process = scripts.start(UNGUARDED, "hang")
    wait_until(lambda: len(pids_in(scripts.folder)) == 2)
    (worker,) = pids_in(scripts.folder) - {process.pid}
    process.send_signal(end)
    if end == signal.SIGINT:
        assert [process.stdout.readline() for _ in range(2)] == ["top level\n", "interrupted\n"]
        assert not is_alive(worker)
    wait_until(lambda: not is_alive(worker))
    assert len([*scripts.folder.glob("*.pid")]) == 2


@pytest.mark.slow
def test_a_worker_fills_numbas_disk_cache_for_a_kernel_of_the_main_script(scripts):
    source = """
        import time
        from pathlib import Path
        from numba import njit
        from rudatune import LocalTuner, Tunable, TunableSet

        @njit(cache=True)
        def kernel(x):
            return x + x

        def wait_for_the_worker(key):
            while not list(Path("numba").rglob("*.nbc")):
                time.sleep(0.02)

        tunables = (
            TunableSet(type)
            .with_(Tunable("python", lambda x: 2 * x, prepare=wait_for_the_worker))
            .with_(Tunable("numba", kernel, prepare=lambda key: kernel(key())))
        )
        LocalTuner("cached", workers=2).tune("cpu", tunables, (1.5,))
        print(len(kernel.stats.cache_hits), len(kernel.stats.cache_misses))
    """
    assert scripts.run(source, env={"NUMBA_CACHE_DIR": str(scripts.folder / "numba")}) == "1 0"


@pytest.mark.slow
def test_a_worker_fills_numbas_disk_cache_for_a_kernel_that_it_makes_itself(scripts):
    source = """
        import time
        from pathlib import Path
        from numba import njit
        from rudatune import LocalTuner, Space, Tunable, TunableSet

        def make(factor):
            def kernel(x):
                return factor * x

            return njit(cache=True)(kernel)

        def prepare(key, factor):
            try:
                make(factor)(key())
                print("in the caller")  # a worker's output goes nowhere
            finally:
                Path("tried").touch()

        def wait_for_the_worker(key):
            while not Path("tried").exists():
                time.sleep(0.02)

        tunables = (
            TunableSet(type)
            .with_(Tunable("python", lambda x: 2 * x, prepare=wait_for_the_worker))
            .with_space("numba", Space({"factor": [2]}), make, prepare=prepare)
        )
        LocalTuner("cached", workers=2).tune("cpu", tunables, (1.5,))
    """
    assert scripts.run(source, env={"NUMBA_CACHE_DIR": str(scripts.folder / "numba")}) == ""
