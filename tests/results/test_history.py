"""Results are valid or unused."""

import functools
import importlib
import linecache
import sys

import numpy as np
import pytest

from rudatune import Space, Tunable, TunableSet, configure, get_device
from rudatune.testing import FakeDevice
from tests.scripted import MS, Lab, one_key, statuses

TIMES = {"a": 4, "b": 2, "c": 3, "d": 1, "e": 9}


def restart(names, **options):
    """Who ran in a new process with these candidates, and who answered."""
    lab = Lab(**options)
    *trials, answer = lab.runs(lab.set_of(**{name: TIMES[name] for name in names}))
    return "".join(sorted(set(trials))), answer


def test_winners_are_found_by_name_and_only_what_is_new_is_raced():
    assert restart("ab") == ("ab", "b")
    assert restart("ba") == ("", "b")
    assert restart("cab") == ("bc", "b")
    assert restart("a") == ("", "a")
    assert restart("cab") == ("", "b")


def test_a_new_candidate_meets_the_standing_winner_and_the_losers_stay_home():
    restart("eabc")
    assert restart("eabcd") == ("bde", "d")  # the reference runs to give the right answer
    assert restart("eabc") == ("", "b")


def test_a_set_with_none_of_the_stored_names_is_tuned():
    restart("ab")
    assert restart("cd") == ("cd", "d")


def test_results_belong_to_a_name_a_version_and_a_model():
    restart("ab", version="v1")
    assert restart("ab", version="v2")[0] == "ab"
    assert restart("ab", version="v1", name="other")[0] == "ab"
    assert restart("ab", version="v1", device=FakeDevice("other"))[0] == "ab"
    assert restart("ab", version="v1")[0] == ""


def test_results_belong_to_the_cpus_thread_count():
    lab = Lab(device=get_device("cpu"))
    tunables = TunableSet(one_key).with_(Tunable("a", np.sqrt))
    for threads in (1, 2, 1):
        with configure(threads=threads):
            lab.execute(tunables)
    assert lab.tuner.stats.tunings == 2


def test_two_named_sets_with_equal_keys_each_keep_their_winner():
    for lab in (Lab(), Lab()):
        forward = lab.set_of(TunableSet(one_key, name="forward"), a=1, b=2)
        backward = lab.set_of(TunableSet(one_key, name="backward"), a=2, b=1)
        assert [lab.runs(each)[-1] for each in (forward, backward, forward)] == ["a", "b", "a"]
    assert lab.calls == ["a", "b", "a"]


def test_a_new_toolchain_retunes_but_frozen_and_strict_follow_the_old_result():
    restart("ab", device=FakeDevice(toolchain="1"))
    for mode in ("frozen", "strict"):
        assert restart("abd", device=FakeDevice(toolchain="2"), mode=mode) == ("", "b")
    assert restart("ab", device=FakeDevice(toolchain="2")) == ("ab", "b")
    assert restart("ab", device=FakeDevice(toolchain="2")) == ("", "b")


def test_a_widened_space_races_only_its_new_configurations():
    def run(sizes):
        lab = Lab()
        make = lambda n: lab.candidate(str(n), n).fn  # noqa: E731
        return lab.runs(lab.set_of(reference=9).with_space("k", Space({"n": sizes}), make))

    run([4, 3, 5])
    assert run([5, 3]) == ["3"]
    assert set(run([4, 3, 5, 2])) == {"reference", "3", "2"}


MODULE = """
import functools

def helper(x):
    return x * 2  # {helper}

def plain(x):
    return x * 2  # {plain}

def uses_helper(x, unused=None):
    return helper(x)

@functools.wraps(plain)
def wrapped(x):
    return plain(x)

def make(n):
    return lambda x: x * 2  # {make}

class Callable:
    def __call__(self, x):
        return x * 2  # {method}
"""


@pytest.fixture
def edited(tmp_path, monkeypatch):
    """Imports the module afresh, with one of its comments changed."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def load(part=None, above=""):
        marks = dict.fromkeys(["helper", "plain", "make", "method"], "") | {part or "": "edited"}
        text = MODULE.format(**marks).replace("x * 2  # edited", "x + x")
        (tmp_path / "kernels_under_edit.py").write_text(above + text)
        sys.modules.pop("kernels_under_edit", None)
        importlib.invalidate_caches()
        linecache.clearcache()
        return importlib.import_module("kernels_under_edit")

    yield load
    sys.modules.pop("kernels_under_edit", None)


def jitted(module):
    import numba

    return numba.njit()(module.plain)


@pytest.mark.parametrize(
    ("pick", "part"),
    [
        (lambda module: module.plain, "plain"),
        (lambda module: module.wrapped, "plain"),
        (lambda module: functools.partial(module.uses_helper, unused=1), "helper"),
        (lambda module: module.Callable(), "method"),
        (jitted, "plain"),
        (None, "make"),
    ],
)
def test_an_edit_races_that_candidate_against_the_winner_alone(edited, pick, part):
    def run(module):
        lab = Lab()
        tunables = lab.set_of(winner=0, loser=5)
        if pick is None:
            lab.execute(tunables.with_space("k", Space({"n": [1]}), module.make))
        else:
            lab.execute(tunables.with_(Tunable("k", pick(module))))
        return lab.tuner.stats.tunings, "loser" in lab.calls

    assert run(edited()) == (1, True)
    assert run(edited(above="# moved down\n\n")) == (0, False)
    assert run(edited("method" if part != "method" else "make")) == (0, False)
    assert run(edited(part)) == (1, False)


def test_a_winner_edited_into_a_wrong_one_gives_way_to_the_runner_up():
    restart("eabc")
    lab = Lab()
    tunables = lab.set_of(e=9, a=4, c=3).with_(Tunable("b", np.negative))
    assert lab.runs(tunables)[-1] == "c"
    assert statuses(lab.lookup(tunables))["b"] == "wrong"


def test_a_failed_candidate_gets_another_trial_once_it_is_edited():
    def run(fn):
        lab = Lab()
        return lab.tune(lab.set_of(a=1).with_(Tunable("b", fn)))

    assert statuses(run(lambda x: 1 / 0))["b"] == "failed"
    assert run(lambda x: x * 2).winner == "b"


def test_shipped_results_hold_whatever_the_driver(tmp_path):
    maker, path = Lab(store="memory"), tmp_path / "tuned.json"
    maker.tune(maker.set_of(a=2, b=1))
    maker.tuner.export(path)
    for device in (FakeDevice(toolchain="new"), FakeDevice("same arch")):
        lab = Lab(device=device, shipped=path)
        tunables = lab.set_of(a=2, b=1)
        decision = lab.lookup(tunables)
        assert (decision.winner, decision.source) == ("b", "shipped")
        assert decision.trials[1].seconds == 1 * MS
        assert lab.runs(tunables) == ["b"]
    assert Lab(device=get_device("cpu"), shipped=path).lookup(tunables) is None
    assert Lab(version="v2", shipped=path).lookup(tunables) is None


def test_the_store_beats_a_shipped_file_and_its_own_model_beats_the_arch(tmp_path):
    maker, path = Lab(store="memory"), tmp_path / "tuned.json"
    for name, times in [("one", {"a": 2, "b": 1}), ("two", {"a": 1, "b": 2})]:
        maker.device = FakeDevice(name)
        maker.tune(maker.set_of(**times))
    maker.tuner.export(path)
    assert restart("ab", device=FakeDevice("one"), shipped=path)[1] == "b"
    assert restart("ab", device=FakeDevice("two"), shipped=path) == ("", "a")
    restart("ab", device=FakeDevice("two"))
    assert restart("ab", device=FakeDevice("two"), shipped=path) == ("", "b")


@pytest.mark.parametrize("content", [None, b"", b"[]", b'{"format": 99}'])
def test_a_missing_or_damaged_shipped_file_costs_one_warning(content, tmp_path, warned):
    if content is not None:
        (tmp_path / "tuned.json").write_bytes(content)
    assert restart("ab", shipped=tmp_path / "tuned.json") == ("ab", "b")
    assert len(warned()) == 1
