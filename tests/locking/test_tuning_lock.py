"""One tuning per key, across threads and processes."""

import json
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from rudatune import LocalTuner, TunableSet, TuningError
from rudatune.locking import device_lock
from rudatune.tuner import locked_tuning, modes
from tests.scripted import MS, Lab, ramp, stored_files, trial_of, wait_until


def in_threads(count, action):
    """What each returned or raised, all starting at once."""
    barrier = threading.Barrier(count)

    def run(number):
        barrier.wait()
        return action(number)

    with ThreadPoolExecutor(count) as pool:
        futures = [pool.submit(run, number) for number in range(count)]
        return [future.exception(60) or future.result() for future in futures]


def dawdle(x):
    time.sleep(0.002)
    return x * 2


def test_eight_threads_on_one_cold_key_make_one_tuning_and_get_their_own_answers():
    lab = Lab()
    tunables = lab.set_of(a=(2, dawdle), b=(1, dawdle))
    answers = in_threads(8, lambda n: lab.execute(tunables, ramp() + n)[0])
    assert answers == [2 * (1 + n) for n in range(8)]
    assert lab.tuner.stats.tunings == 1


def test_if_the_tuning_thread_raises_the_others_go_on():
    lab, errors = Lab(), [OSError("no inputs")]

    def inputs(key, x):
        time.sleep(0.02)
        if errors:
            raise errors.pop()
        return (x,)

    tunables = lab.set_of(TunableSet(len, inputs), a=2, b=1)
    answers = in_threads(8, lambda n: lab.execute(tunables)[0])
    assert sorted(map(str, answers)) == ["2.0"] * 7 + ["no inputs"]
    assert lab.tuner.stats.tunings == 1


def test_trials_of_different_keys_and_tuners_never_overlap_on_one_device():
    lab, running, most = Lab(), [], []

    def counted(x):
        running.append(x)
        time.sleep(0.002)
        most.append(len(running))
        running.pop()

    tunables = lab.set_of(TunableSet(len), a=(2, counted), b=(1, counted))
    in_threads(6, lambda n: LocalTuner(f"t{n % 2}").tune(lab.device, tunables, (ramp(n + 1),)))
    assert max(most) == 1


@pytest.fixture
def stuck():
    """A lab that has tuned size 1, and whose thread sits in a trial for size 2."""
    lab, entered, release = Lab(), threading.Event(), []

    def sticks(x):
        if threading.current_thread() is thread:
            entered.set()
            wait_until(lambda: release, 100)
        return x * 2

    tunables = lab.set_of(TunableSet(len), a=(2, sticks), b=1)
    thread = threading.Thread(target=lab.execute, args=(tunables, ramp(2)))
    lab.execute(tunables, ramp(1))
    thread.start()
    entered.wait()
    yield lab, tunables
    release.append(True)
    thread.join()


def test_hits_and_loads_go_on_during_a_tuning(stuck):
    lab, tunables = stuck
    assert lab.runs(tunables, ramp(1)) == ["b"]
    assert Lab().lookup(tunables, ramp(1)).winner == "b"


def test_a_wait_is_bounded_and_the_call_is_then_answered_untuned(stuck, monkeypatch, warned):
    for module in (modes, locked_tuning):
        monkeypatch.setattr(module, "STALL_SECONDS", 0.02)
    lab, tunables = stuck
    assert lab.runs(tunables, ramp(2)) == lab.runs(tunables, ramp(3)) == ["a"]
    assert len(warned()) == 1
    with pytest.raises(TuningError, match="stalled"):
        lab.tune(tunables, ramp(2))


@pytest.mark.parametrize("on_a_thread", [False, True])
@pytest.mark.parametrize("same_tuner", [False, True])
def test_a_candidate_may_tune_and_that_is_not_timed(same_tuner, on_a_thread, monkeypatch):
    monkeypatch.setattr(device_lock, "LEND_ANYWAY_SECONDS", 1000)
    lab = Lab()
    inner = lab if same_tuner else Lab("inner", device=lab.device)
    inner_set = inner.set_of(TunableSet(len, name="inner"), slow=500, quick=1)

    def nested(x):
        if not on_a_thread:
            return inner.execute(inner_set, x)
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(inner.execute, inner_set, x).result()

    decision = lab.tune(lab.set_of(a=5, nested=(1, nested)))
    assert (decision.winner, trial_of(decision, "nested").seconds) == ("nested", 2 * MS)
    assert inner.lookup(inner_set).winner == "quick"


def test_a_candidate_that_asks_for_its_own_key_is_answered_untuned():
    lab = Lab()

    def recursive(x):
        return lab.execute(tunables, x[:4]).repeat(2) * 0 + x * 2 if len(x) > 4 else x * 2

    tunables = lab.set_of(a=5, recursive=(1, recursive))
    assert lab.execute(tunables).tolist() == (2 * ramp()).tolist()


FLEET = """
    import json, os, random, sys, time
    from rudatune import LocalTuner, Tunable, TunableSet
    from rudatune.testing import FakeDevice

    device, tuner, ran = FakeDevice(), LocalTuner("fleet"), []

    def candidate(name):
        speeds = {}  # each process would choose winners of its own

        def run(key):
            time.sleep(float(sys.argv[2]))
            device.spend(speeds.setdefault(key, random.uniform(1, 9)))
            ran.append(name)

        return Tunable(name, run)

    tunables = TunableSet(int).with_(candidate("a")).with_(candidate("b")).with_(candidate("c"))
    tunables = tunables.with_reset(list)
    print("ready", flush=True)
    sys.stdin.readline()
    for key in range(int(sys.argv[1])):
        tuner.execute(device, tunables, (key,))
        print(json.dumps([key, ran[-1], tuner.stats.tunings]), flush=True)
    os._exit(0)
"""


def release(processes):
    for process in processes:
        assert process.stdout.readline() == "ready\n"
    for process in processes:
        process.stdin.write("\n")
        process.stdin.flush()


def test_eight_processes_make_twenty_tunings_for_twenty_keys_and_agree(scripts, cache_dir):
    processes = [scripts.start(FLEET, 20, 0.001) for _ in range(8)]
    release(processes)
    reports = [[json.loads(line) for line in scripts.finish(p).splitlines()] for p in processes]
    assert sum(report[-1][2] for report in reports) == 20 == len(stored_files(cache_dir))
    assert len({tuple(winner for _, winner, _ in report) for report in reports}) == 1


def test_a_kill_at_any_moment_loses_no_finished_decision_and_holds_no_lock(scripts, cache_dir):
    finished = {}
    for delay in (0, 0.003, 0.011):
        release([process := scripts.start(FLEET, 100_000, 0)])
        lines = [process.stdout.readline() for _ in range(len(finished) + 5)]
        time.sleep(delay)
        process.kill()
        for key, winner, _ in map(json.loads, lines + process.stdout.readlines()):
            assert finished.setdefault(key, winner) == winner
    stored = [json.loads(path.read_text()) for path in stored_files(cache_dir)]
    assert finished.items() <= {record["key"]: record["ranking"][0] for record in stored}.items()


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_childs_calls_work_also_while_another_thread_tunes(scripts):
    source = """
        import os, threading
        from rudatune import LocalTuner, Tunable, TunableSet
        from rudatune.locking import tuning_lock

        tuning_lock.PARENT_STALL_SECONDS = 0.2
        tuner, parent, entered = LocalTuner("forked"), os.getpid(), threading.Event()
        release = threading.Event()

        def twice(n):
            if n == 2 and os.getpid() == parent:
                entered.set()
                release.wait()
            return 2 * n

        tunables = TunableSet(int).with_(Tunable("a", twice)).with_(Tunable("b", twice))
        tuner.execute("cpu", tunables, (1,))
        threading.Thread(target=tuner.execute, args=("cpu", tunables, (2,))).start()
        entered.wait()
        if (child := os.fork()) == 0:
            answers = [tuner.execute("cpu", tunables, (n,)) for n in (1, 3, 2)]
            os._exit(answers != [2, 6, 4])
        print(os.waitpid(child, 0)[1])
        release.set()
    """
    assert scripts.run(source) == "0"
