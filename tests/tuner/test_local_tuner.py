import functools
import gc
import pickle
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import pytest

import rudatune
from rudatune import LocalTuner, NotTuned, Tunable, TunableSet, anchor, configure, get_device
from rudatune.testing import FakeDevice
from tests.scripted import Lab, double, one_key, ramp, refuse, stored_files


def test_the_public_names_are_these():
    assert " ".join(rudatune.__all__) == (
        "Decision Device DeviceLost LocalTuner NotTuned Outcome Space Stats Trial Tunable "
        "TunableSet Tuned TuningError Unsupported anchor configure get_device pointer_align "
        "pow2_factor register_type stride_align tuned"
    )


def test_importing_and_tuning_load_neither_numba_nor_cuda_and_print_nothing(scripts):
    source = """
        import logging, sys
        import rudatune, rudatune.testing
        tunables = rudatune.TunableSet(int).with_(rudatune.Tunable("abs", abs))
        assert rudatune.LocalTuner("light").execute("cpu", tunables, (-1,)) == 1
        assert not logging.getLogger("rudatune").handlers
        heavy = {"numba", "llvmlite", "cuda", "torch", "cupy", "redis", "ray", "rich"}
        print(heavy & {name.partition(".")[0] for name in sys.modules})
    """
    assert scripts.start(source).communicate() == ("set()\n", "")


def test_a_tuner_does_nothing_until_it_is_used(cache_dir, monkeypatch):
    monkeypatch.setenv("RUDATUNE_MODE", "nonsense")
    assert LocalTuner("idle", shipped=cache_dir / "absent.json").stats.tunings == 0
    assert not list(cache_dir.iterdir())


def test_a_hit_is_a_key_a_look_up_and_the_call():
    tuner, tunables = LocalTuner("hit"), TunableSet(one_key).with_(Tunable("a", double))
    tuner.execute("cpu", tunables, (1,))
    called = []
    sys.setprofile(lambda frame, event, c: "call" in event and called.append(c or frame.f_code))
    try:
        tuner.execute("cpu", tunables, (1,))
    finally:
        sys.setprofile(None)
    assert called == [
        LocalTuner.execute.__code__,
        one_key.__code__,
        double.__code__,
        sys.setprofile,
    ]


def test_a_numpy_function_is_a_candidate_as_it_stands_on_a_device_given_in_any_way():
    a, tuner = np.eye(3), LocalTuner("plain")
    tunables = TunableSet(lambda a, b: a.shape).with_(Tunable("matmul", np.matmul))
    for device in ("cpu", get_device("cpu"), a):
        assert tuner.execute(device, tunables.with_(Tunable("dot", np.dot)), (a, a)).trace() == 3
    assert tuner.stats.tunings == 1


def test_tune_makes_no_real_run_and_lookup_runs_nothing():
    def add_one(x):
        x += 1

    lab, x = Lab(), ramp()
    tunables = lab.set_of(TunableSet(len), a=(2, add_one), b=(1, add_one))
    assert (lab.lookup(tunables), lab.calls) == (None, [])
    decision = lab.tune(tunables, x)
    assert (decision.key, decision.winner, decision.source) == (8, "b", "tuned")
    assert x.tolist() == ramp().tolist()
    lab.calls.clear()
    assert (lab.lookup(tunables), lab.tune(tunables), lab.calls) == (decision, decision, [])
    stored = Lab().lookup(tunables)
    assert (stored.source, stored.trials) == ("stored", decision.trials)


def test_force_tunes_afresh_and_warm_calls_follow():
    lab, ms = Lab(), {"b": 1}
    tunables = lab.set_of(a=2, b=lambda: ms["b"])
    lab.execute(tunables)
    ms["b"] = 3
    assert lab.tune(tunables, force=True).winner == "a"
    assert lab.runs(tunables) == ["a"]


def test_stats_count_tunings_loads_and_seconds():
    first, second = Lab(), Lab()
    for lab in (first, first, second, second):
        lab.tune(lab.set_of(a=2, b=1))
    stats = [lab.tuner.stats for lab in (first, second)]
    assert [(s.tunings, s.loads, s.seconds) for s in stats] == [(1, 0, first.device.now), (0, 1, 0)]


def guessing(lab):
    tunables = lab.set_of(TunableSet(len), a=3, no=(1, refuse), guess=2, best=1)
    return tunables.with_heuristic(lambda key, tunables: tunables[1:])


def test_frozen_follows_the_store_and_else_the_heuristic_with_one_warning(warned, cache_dir):
    Lab().tune(guessing(Lab()))
    lab = Lab(mode="frozen")
    assert lab.runs(guessing(lab)) == [Lab().lookup(guessing(lab)).winner]
    for _ in range(3):
        assert lab.runs(guessing(lab), ramp(77)) == ["no", "guess"]
    (warning,) = warned()
    assert all(words in warning for words in ("key 77", "fake", "RUDATUNE_MODE=tune"))
    assert len(stored_files(cache_dir)) == 1


def test_strict_raises_on_a_miss_and_runs_nothing():
    lab = Lab(mode="strict")
    with pytest.raises(NotTuned, match="key 8"):
        lab.execute(guessing(lab))
    assert not lab.calls


def test_off_is_untuned_whatever_is_stored(warned):
    lab = Lab()
    lab.tune(guessing(lab))
    with configure(mode="off"):
        assert lab.runs(guessing(lab)) == ["no", "guess"]
        assert lab.runs(lab.set_of(a=2, b=1)) == ["a"]
        assert lab.runs(lab.set_of(a=2, b=1).with_heuristic(lambda key, tunables: [])) == ["a"]
    assert not warned()


@pytest.mark.parametrize("mode", ["tune", "frozen", "strict", "off"])
def test_tune_tunes_in_every_mode(mode, cache_dir):
    lab = Lab(mode=mode)
    tunables = guessing(lab)
    assert lab.tune(tunables).winner == "best"
    assert lab.runs(tunables)[-1] == ("guess" if mode == "off" else "best")
    assert len(stored_files(cache_dir)) == (mode != "off")


def test_a_pinned_winner_stands_against_new_candidates_until_it_is_cleared():
    lab = Lab()
    tunables = lab.set_of(a=2, b=1)
    lab.execute(tunables)
    assert lab.tuner.pin(lab.device, tunables, (ramp(),), "a").source == "pinned"
    assert lab.runs(tunables) == ["a"]
    restarted = Lab()
    assert restarted.runs(restarted.set_of(a=2, b=1, c=0.5)) == ["a"]
    lab.tuner.clear()
    assert lab.runs(tunables)[-1] == "b"
    with pytest.raises(ValueError, match="cannot pin 'z'"):
        lab.tuner.pin(lab.device, tunables, (ramp(),), "z")


def test_clear_forgets_a_key_a_device_or_all_of_this_tuner_alone():
    lab, other, devices = Lab(), Lab("other"), [FakeDevice("one"), FakeDevice("two")]
    tunables = TunableSet(lambda n: n or None).with_(Tunable("a", abs))
    cases = [(device, tunables, (n,)) for device in devices for n in (0, 1)]
    for case in cases:
        lab.tuner.execute(*case)
        other.tuner.execute(*case)

    def known(tuner):
        return [tuner.lookup(*case) is not None for case in cases]

    for options, left in [
        ({"device": devices[0], "key": 1}, [True, False, True, True]),
        ({"key": None}, [False, False, False, True]),
        ({"device": devices[0]}, [False, False, False, True]),
        ({}, [False] * 4),
    ]:
        lab.tuner.clear(**options)
        assert known(lab.tuner) == known(Lab().tuner) == left
    assert all(known(Lab("other").tuner))


def test_a_set_built_on_every_call_is_tuned_once_and_memory_does_not_grow():
    lab = Lab()

    def calls(count):
        for _ in range(count):
            lab.execute(lab.set_of(a=2, b=1))
            lab.calls.clear()
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    tracemalloc.start()
    try:
        before = calls(50)
        assert calls(300) - before < 20_000
    finally:
        tracemalloc.stop()
    assert lab.tuner.stats.tunings == 1


class Key(NamedTuple):
    size: int
    step: int


def test_a_key_that_never_repeats_gets_one_warning_that_names_the_field(warned):
    lab = Lab(store="memory")
    tunables = lab.set_of(TunableSet(lambda step: Key(anchor(step), step)), a=1)
    for step in range(100):
        lab.execute(tunables, step)
    assert [message.split()[0] for message in warned()] == ["key.step"]


def test_init_for_device_builds_once_per_device_function_and_arguments():
    tuner, devices = LocalTuner("builds"), [FakeDevice(), FakeDevice()]

    def build(device, *args):
        return [device, *args]

    def all_builds():
        return [
            *(tuner.init_for_device(device, build) for device in [*devices, "cpu"]),
            *(tuner.init_for_device("cpu", build, arg) for arg in (1, 2, True, [1], [2])),
            *(tuner.init_for_device("cpu", capturing(n)) for n in (1, 2)),
            *(tuner.init_for_device("cpu", functools.partial(build, n)) for n in (1, 2)),
        ]

    def capturing(n):
        return lambda device: [n]

    first = all_builds()
    assert len(set(map(id, first))) == 12
    assert list(map(id, all_builds())) == list(map(id, first))
    assert tuner.init_for_device(get_device("cpu"), build) is first[2]
    assert first[3] == [get_device("cpu"), 1]


def test_threads_share_one_build():
    tuner = LocalTuner("builds")

    def build(device):
        return list(range(300_000))

    with ThreadPoolExecutor(8) as pool:
        built = list(pool.map(lambda _: tuner.init_for_device("cpu", build), range(8)))
    assert len(set(map(id, built))) == 1


def test_tuners_and_sets_can_be_pickled():
    tuner, tunables = LocalTuner("sent", "v1"), TunableSet(one_key).with_(Tunable("a", double))
    tuner.execute("cpu", tunables, (1,))
    tuner, tunables = pickle.loads(pickle.dumps((tuner, tunables)))
    assert (tuner.execute("cpu", tunables, (2,)), tuner.stats.tunings) == (4, 0)


@pytest.mark.parametrize(
    ("arguments", "options", "error", "words"),
    [
        (("cpu", [double], (1,)), {}, TypeError, "must be a TunableSet"),
        (("cpu", None, ramp()), {}, TypeError, r"as in \(x,\)"),
        (("gpu", None, (1,)), {}, ValueError, "unknown device 'gpu'"),
        (("cpu", None, (1,)), {"stream": "main"}, TypeError, "__cuda_stream__"),
    ],
)
def test_a_bad_call_is_refused_with_the_cause(arguments, options, error, words):
    device, tunables, inputs = arguments
    with pytest.raises(error, match=words):
        LocalTuner("bad").execute(device, tunables or Lab().set_of(a=1), inputs, **options)


@pytest.mark.parametrize(
    "change",
    [
        lambda lab, tunables: lab.tune(tunables, ramp(1), force=True),
        lambda lab, tunables: lab.tuner.pin(lab.device, tunables, (ramp(1),), "a"),
        lambda lab, tunables: lab.tuner.clear(key=1),
    ],
)
def test_a_change_to_one_key_drops_that_keys_route_alone(change):
    lab = Lab()
    tunables, other = (lab.set_of(TunableSet(len, name=name), a=2, b=1) for name in "xy")
    for each, size in [(tunables, 1), (tunables, 2), (other, 2)]:
        lab.execute(each, ramp(size))
    change(lab, tunables)
    routes = lab.tuner._routes.table
    assert [list(routes[each._token][lab.device]) for each in (tunables, other)] == [[2], [2]]
