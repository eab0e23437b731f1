"""A long walk through a reference's functions is kept, and yet every change in it is noticed."""

import collections
import functools
import gc
import re
import types
import weakref

import numpy as np
import pytest

from rudatune import Tunable, TunableSet
from rudatune.tuning.effects.reach import Reach
from rudatune.tuning.effects.watch import Watch
from rudatune.values.trees import Tree

STEPS = 60

LIBRARY = """
COUNT, HOOK, WAITING, TAKEN, SEEN = 0, None, [1, 2], [], {"first": None}

class Options:
    level = 1

def make():
    held = 5
    def read():
        return held
    return read

read = make()
bound = functools.partial(int, base=10)

@functools.lru_cache
def cached(x, defaults=[]):
    return x

def step0(x):
    return COUNT, HOOK, WAITING, TAKEN, SEEN, Options.level, read, bound, cached(x), helpers.limit
"""


@pytest.fixture
def library():
    module = types.ModuleType("a_library")
    module.functools, module.helpers = functools, types.ModuleType("a_library.helpers")
    module.helpers.limit = 3
    steps = (f"def step{n + 1}(x):\n    return step{n}(x)\n" for n in range(STEPS))
    exec(LIBRARY + "".join(steps), vars(module))
    return module


def watch_on(library):
    reference = Tunable("reference", getattr(library, f"step{STEPS}"))
    return Watch.of_what_is_shared(TunableSet(len).with_(reference)._spec, Tree((1,), ()), None)


def test_the_functions_are_walked_once_although_a_cache_among_them_fills(library, monkeypatch):
    watch = watch_on(library)
    monkeypatch.setattr(Reach, "of_reference", None)
    for x in (1, 2, 1):
        library.step0(x)
    assert watch.changed() is None
    assert watch_on(library).is_needed


@pytest.mark.parametrize(
    ("change", "name"),
    [
        ("COUNT += 1", "COUNT"),
        ("HOOK = print", "HOOK"),
        ("TAKEN.append(WAITING.pop())", "WAITING|TAKEN"),
        ("WAITING[0] = 7", "WAITING"),
        ("SEEN['second'] = SEEN.pop('first')", "SEEN"),
        ("Options.level = 2", "level"),
        ("read.__closure__[0].cell_contents = 6", "held"),
        ("read.calls = 1", "calls"),
        ("bound.keywords['base'] = 2", "base"),
        ("cached.__wrapped__.__defaults__[0].append(1)", "__defaults__"),
        ("helpers.limit = 4", "limit"),
    ],
)
def test_a_change_behind_a_kept_walk_is_noticed(library, change, name):
    watch_on(library)
    watch = watch_on(library)
    exec(change, vars(library))
    assert re.search(name, watch.changed())
    assert watch.changed() is None


@pytest.mark.parametrize(
    ("make", "change"),
    [
        (lambda: np.arange(3), lambda array: array.fill(0)),
        (collections.deque, lambda queue: queue.append(1)),
        (lambda: [0] * 100, lambda numbers: numbers.__setitem__(50, 1)),
    ],
)
def test_data_that_comes_into_reach_later_is_watched(library, make, change):
    watch_on(library)
    library.HOOK = make()
    watch = watch_on(library)
    change(library.HOOK)
    assert "HOOK" in watch.changed()


def test_no_array_is_kept_alive(library):
    library.HOOK, library.unnamed = np.arange(3), np.arange(3)
    arrays = weakref.ref(library.HOOK), weakref.ref(library.unnamed)
    watch_on(library)
    library.HOOK = None
    watch_on(library)
    del library.unnamed
    gc.collect()
    assert [array() for array in arrays] == [None, None]
