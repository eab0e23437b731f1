"""A trial repeats none of the caller's effects."""

import dataclasses
import functools
import hashlib
import itertools
import logging
import os
import random
import re
import sqlite3
import threading
import types
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from rudatune import TunableSet
from tests.scripted import Lab, Unwatched, one_key, ramp, statuses, trial_of

TOTAL = 0
TABLE = np.zeros(3)
SEEN = {}


class Plain:
    instances = 0

    def __init__(self):
        self.count, self.sums, self.notes = 0, np.zeros(2), {"words": ["a"] * 40}


class Slotted:
    __slots__ = ("count",)

    def __init__(self):
        self.count = 0


@dataclasses.dataclass
class Fields:
    count: int = 0


def add_to_global(amount):
    global TOTAL
    TOTAL += amount


def add_to_class(value, amount):
    type(value).instances += amount


def append_to_file(path, amount):
    with open(path, "a") as file:  # noqa: PTH123
        file.write("x" * amount)


def connect():
    connection = sqlite3.connect(":memory:")
    connection.execute("create table t (n)")
    return connection


def counter():
    count = 0

    def add(amount):
        nonlocal count
        count += amount
        return count

    return add


def bump(name):
    return lambda value, amount: setattr(value, name, getattr(value, name) + amount)


def size_of(path):
    return os.path.getsize(path) if os.path.exists(path) else 0  # noqa: PTH110, PTH202


# How to make a value from a new path, how a call changes it, and how to read its state.
EFFECTS = {
    "attribute": (lambda path: Plain(), bump("count"), lambda v: v.count),
    "slot": (lambda path: Slotted(), bump("count"), lambda v: v.count),
    "array attribute": (lambda path: Plain(), lambda v, n: v.sums.__iadd__(n), lambda v: v.sums[0]),
    "long list": (
        lambda path: Plain(),
        lambda v, n: v.notes["words"].__setitem__(7, v.notes["words"][7] + "b" * n),
        lambda v: v.notes["words"][7],
    ),
    "class attribute": (lambda path: Plain(), add_to_class, lambda v: v.instances),
    "field": (lambda path: Fields(), bump("count"), lambda v: v.count),
    "added attribute": (
        lambda path: Fields(),
        lambda v, n: setattr(v, "fitted", getattr(v, "fitted", 0) + n),
        lambda v: getattr(v, "fitted", None),
    ),
    "global number": (lambda path: None, lambda v, n: add_to_global(n), lambda v: TOTAL),
    "global array": (lambda path: None, lambda v, n: TABLE.__iadd__(n), lambda v: TABLE[0]),
    "global dict": (
        lambda path: None,
        lambda v, n: SEEN.update({len(SEEN): n}),
        lambda v: len(SEEN),
    ),
    "callback": (lambda path: counter(), lambda v, n: v(n), lambda v: v(0)),
    "bound method": (lambda path: [].append, lambda v, n: v(n), lambda v: list(v.__self__)),
    "file by name": (str, append_to_file, size_of),
    "file by path": (lambda path: path, append_to_file, size_of),
    "database": (
        lambda path: connect(),
        lambda v, n: v.execute("insert into t values (?)", [n]),
        lambda v: v.total_changes,
    ),
    "hash": (lambda path: hashlib.md5(), lambda v, n: v.update(bytes(n)), lambda v: v.digest()),
    "array": (lambda path: ramp(), lambda v, n: v.__iadd__(n), lambda v: v[0]),
    "list": (lambda path: [], list.append, list),
    "own generator": (
        lambda path: types.SimpleNamespace(of=Plain()),
        lambda v, n: vars(v.of).setdefault("rng", np.random.default_rng(0)).random(n),
        lambda v: str(v.of.rng.bit_generator.state) if hasattr(v.of, "rng") else None,
    ),
    "global generator": (
        lambda path: None,
        lambda v, n: random.random(),
        lambda v: random.getstate(),
    ),
}
HOLDERS = {
    "bare": (lambda value: value, lambda held: held),
    "list": (lambda value: [0, value], lambda held: held[1]),
    "dict": (lambda value: {"k": (value,)}, lambda held: held["k"][0]),
    "namespace": (lambda value: types.SimpleNamespace(v=value), lambda held: held.v),
    "object": (lambda value: holder_of(value), lambda held: held.count),
}


def holder_of(value):
    held = Slotted()
    held.count = value
    return held


def test_a_cold_call_leaves_the_same_state_as_the_reference_alone(tmp_path):
    numbers, tuned = itertools.count(), []
    part = st.tuples(
        st.sampled_from(sorted(EFFECTS)), st.sampled_from(sorted(HOLDERS)), st.booleans()
    )

    @settings(max_examples=200)
    @given(st.lists(part, min_size=1, max_size=3), st.sampled_from(["tune", "adaptive"]))
    def check(parts, mode):
        changes = [(EFFECTS[e][1], HOLDERS[h][1]) if writes else None for e, h, writes in parts]

        def function(x, *held):
            for change, each in zip(changes, held, strict=True):
                if change:
                    change[0](change[1](each), 2)
            return x * 2

        def states(call):
            global TOTAL
            TOTAL, Plain.instances, TABLE[:] = 0, 0, 0
            SEEN.clear()
            random.seed(0)
            values = [EFFECTS[e][0](tmp_path / str(next(numbers))) for e, _, _ in parts]
            held = [HOLDERS[h][0](value) for (_, h, _), value in zip(parts, values, strict=True)]
            seen = []
            for size in [8, 8, 9, *[8] * 20]:
                assert call(ramp(size), *held).tolist() == (2 * ramp(size)).tolist()
                seen.append([EFFECTS[e][2](v) for (e, _, _), v in zip(parts, values, strict=True)])
            return seen

        lab = Lab(store="memory", mode=mode, overhead=9)
        tunables = lab.set_of(a=(2, function), b=(1, function))
        assert states(functools.partial(lab.execute, tunables)) == states(function)
        tuned.append(lab.tuner.stats.tunings > 0)

    for effect in EFFECTS:
        check = example([(effect, "bare", True)], "tune")(check)
    check()
    assert 0.2 < np.mean(tuned) < 0.8


@pytest.mark.parametrize("effect", ["attribute", "global array", "file by name", "database"])
def test_a_call_that_keeps_changing_something_gets_one_warning_with_the_remedies(
    effect, tmp_path, warned
):
    (make, change, _), lab = EFFECTS[effect], Lab()
    function, value = lambda value: len([change(value, 1)]), make(tmp_path / "log")
    tunables = lab.set_of(a=(2, function), b=(1, function))
    assert {name for _ in range(200) for name in lab.runs(tunables, value)} == {"a"}
    (warning,) = warned()
    assert all(word in warning for word in ("`reset`", "`read_only`", "`register_type`"))
    assert lab.runs(tunables.with_reset(list), value)[-1] in "ab" and len(lab.calls) >= 201
    assert lab.tune(tunables, value).winner == "b"


class Model:
    def __init__(self):
        self.scale, self.plans, self.lock = np.float32([2]), {}, threading.Lock()
        self.unused_connection, self.pattern = connect(), re.compile("a+")
        self.rng = np.random.default_rng(0)

    def reads(self, x):
        with self.lock:
            return x * self.scale * bool(self.pattern.match("a"))

    def caches(self, x):
        return x * self.plans.setdefault(len(x), self.scale.copy())

    def draws(self, x):
        return x + self.rng.random(len(x), np.float32)


@pytest.mark.parametrize(
    ("method", "calls"), [(Model.reads, 1), (Model.caches, 2), (Model.draws, 1)]
)
def test_a_method_that_reads_fills_a_cache_or_draws_still_tunes(method, calls, warned):
    lab, model, twin = Lab(), Model(), Model()
    tunables = lab.set_of(a=(2, method), b=(1, method))
    for _ in range(calls):
        assert lab.execute(tunables, model, ramp()).tolist() == method(twin, ramp()).tolist()
    assert (lab.calls[-1], warned()) == ("b", [])


@pytest.mark.parametrize(
    "value",
    [threading.Lock(), logging.getLogger("app"), np.sin, len, np, Plain, Lab().device, "full"],
)
def test_what_holds_no_result_passes(value, warned):
    lab, function = Lab(), lambda x, value: x * 2
    assert lab.runs(lab.set_of(a=(2, function), b=(1, function)), ramp(), value)[-1] == "b"
    assert not warned()


def test_a_reference_may_hand_its_work_to_a_pool():
    with ThreadPoolExecutor(1) as pool:
        lab, function = Lab(), lambda x: pool.submit(np.add, x, x).result()
        assert lab.runs(lab.set_of(a=(2, function), b=(1, function)))[-1] == "b"


def test_a_call_that_updates_its_data_beside_a_watched_object_is_tuned_and_run_once():
    def step(model, x):
        x += model.scale

    lab, x = Lab(), ramp()
    tunables = lab.set_of(
        a=(3, step), b=(2, step), twice=(1, lambda m, x: step(m, x) or step(m, x))
    )
    for count in (1, 2):
        lab.execute(tunables, Model(), x)
        assert x.tolist() == (ramp() + 2 * count).tolist()
    assert (lab.calls[-1], statuses(lab.lookup(tunables, Model(), x))["twice"]) == ("b", "wrong")


def test_a_candidate_may_fill_a_cache_of_its_own_but_not_keep_changing_an_argument():
    def counts(model, x):
        model.plans[len(model.plans) + 100] = None
        return x * 2

    lab = Lab()
    tunables = lab.set_of(a=(3, Model.reads), caches=(2, Model.caches), counts=(1, counts))
    assert lab.runs(tunables, Model(), ramp())[-1] == "caches"
    assert "changes inputs[0].plans" in trial_of(lab.lookup(tunables, 0, 0), "counts").reason


def test_an_effect_that_begins_later_ends_the_winners_trust():
    def reference(model, x):
        if x[0] < 0:
            model.plans[len(model.plans)] = None
        return x * 2

    lab, model = Lab(), Model()
    tunables = lab.set_of(a=(2, reference), b=(1, Model.reads))
    lab.execute(tunables, model, ramp())
    for _ in range(2000):
        lab.execute(tunables, model, -ramp())
    before = len(model.plans)
    lab.execute(tunables, model, -ramp())
    assert len(model.plans) == before + 1


@pytest.mark.parametrize("is_watched", [False, True])
def test_a_warning_reaches_the_caller_once_and_other_threads_keep_theirs(is_watched):
    notes = Unwatched(threads=0)

    def function(x, *model):
        warnings.warn("own", stacklevel=1)
        thread = threading.Thread(target=warnings.warn, args=["other"])
        thread.start()
        thread.join()
        notes.threads += 1
        return x * 2

    lab = Lab()
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        filters = list(warnings.filters)
        lab.execute(lab.set_of(a=(2, function), b=(1, function)), ramp(), *[Model()] * is_watched)
        assert warnings.filters == filters
    messages = [str(each.message) for each in seen]
    assert (messages.count("own"), messages.count("other"), lab.calls[-1]) == (
        1,
        notes.threads,
        "b",
    )


def test_another_threads_draws_are_never_undone():
    notes = Unwatched(ids=[])

    def function(x):
        done = threading.Event()
        pool.submit(lambda: (notes.ids.append(random.getrandbits(64)), done.set()))
        done.wait()

    with ThreadPoolExecutor(1) as pool:
        lab = Lab()
        lab.tune(lab.set_of(TunableSet(one_key), a=(2, function), b=(1, function)))
    assert len(set(notes.ids)) == len(notes.ids) > 3


def test_numbas_generator_ends_as_after_one_run():
    import numba

    seed = numba.njit(lambda: np.random.seed(0))
    draw = numba.njit(lambda: np.random.random())
    lab, function = Lab(), lambda x: x + draw()
    tunables, ends = lab.set_of(a=(2, function), b=(1, function)), []
    for _ in ("cold", "warm"):
        seed()
        ends.append((lab.execute(tunables).tolist(), draw()))
    assert ends[0] == ends[1] and lab.calls[-1] == "b"


def test_a_frame_that_an_object_holds_is_updated_once():
    """pandas shows its columns only as read-only views."""
    pd, lab, owner = pytest.importorskip("pandas"), Lab(), Plain()
    owner.frame = pd.DataFrame({"total": [0.0]})

    def add(owner):
        owner.frame.iloc[0, 0] += 1

    lab.runs(lab.set_of(a=(2, add), b=(1, add)), owner)
    assert owner.frame.iloc[0, 0] == 1
