"""Keys are stored faithfully or refused."""

import dataclasses
import enum
from typing import NamedTuple

import attrs
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rudatune import TunableSet
from rudatune.store.key_format import encode_key
from tests.scripted import Lab, stored_files


class Layout(enum.Enum):
    ROWS = 1
    COLUMNS = 2


class Level(enum.IntEnum):
    ONE = 1


class Named(NamedTuple):
    m: object
    n: object


@attrs.frozen
class Frozen:
    m: object


@dataclasses.dataclass(frozen=True)
class Data:
    m: object
    note: str = dataclasses.field(default="", compare=False)


@dataclasses.dataclass
class Mutable:
    m: object


DISTINCT = [
    *(None, 0, 1, -1, 0.5, 2**70, 2**70 + 1, float("inf"), 1j, "", "1", "None", b"1", "\ud800"),
    *(Layout.ROWS, Layout.COLUMNS, "ROWS", int, float, np.float32, "float32"),
    *(np.dtype("<f4"), np.dtype(">f4"), np.dtype("f8"), np.float32(0.1), 0.1),
    *((), (1,), (1, 2), (2, 1), ((1, 2),), frozenset(), frozenset({1, "a"}), Frozen(1), Data(1)),
]


def tunings(keys):
    lab = Lab()
    tunables = lab.set_of(TunableSet(lambda index: keys[index]), a=1)
    for index in range(len(keys)):
        lab.execute(tunables, index)
    return lab.tuner.stats.tunings


def test_each_distinct_key_has_its_own_entry_and_finds_it_again():
    assert (tunings(DISTINCT), tunings(DISTINCT)) == (len(DISTINCT), 0)


@pytest.mark.parametrize(
    "keys",
    [
        [1, 1.0, True, np.int8(1), np.float32(1), np.True_, Level.ONE, 1 + 0j],
        [0.0, -0.0, False],
        [(1, 2), Named(1, 2)],
        ["a", np.str_("a")],
        [Data(1, "x"), Data(1.0, "y")],
    ],
)
def test_keys_that_are_one_dict_key_share_an_entry(keys):
    assert sum(tunings([key]) for key in keys) == 1


leaves = st.none() | st.booleans() | st.integers(-2, 2) | st.sampled_from([0.0, 1.0, 1.5, "1", b""])
trees = st.recursive(
    leaves,
    lambda parts: st.lists(parts, max_size=2).map(tuple) | st.frozensets(parts, max_size=2),
    max_leaves=3,
)


@given(st.lists(trees, max_size=12))
def test_two_keys_have_one_text_exactly_when_they_are_equal(keys):
    assert (
        len(set(keys))
        == len({encode_key(k) for k in keys})
        == len({(k, encode_key(k)) for k in keys})
    )


def test_torchs_dtypes_are_keys_apart_from_numpys():
    torch = pytest.importorskip("torch")
    assert tunings([torch.float32, torch.bfloat16, np.dtype("float32")]) == 3


@pytest.mark.parametrize(
    ("key", "words"),
    [
        (Named(1, float("nan")), r"key\.n is NaN"),
        ((1, Frozen(np.float32("nan"))), r"key\[1\]\.m is NaN"),
        (Named([1], 2), r"key\.m is a list"),
        (Data(np.zeros(2)), r"key\.m is a ndarray"),
        ((object(),), r"key\[0\] is a object"),
        ((len,), r"key\[0\] is a builtin"),
        (Mutable(1), "must be frozen"),
        (tuple(range(20_000)), "more than 10,000 parts"),
    ],
)
def test_any_other_key_is_an_error_that_names_the_field(key, words, cache_dir):
    with pytest.raises((TypeError, ValueError), match=words):
        tunings([key])
    assert not stored_files(cache_dir)


def test_each_field_changed_in_turn_has_its_own_entry_under_any_hash_seed(scripts):
    source = """
        import attrs
        from rudatune import LocalTuner, Tunable, TunableSet

        @attrs.frozen
        class Key:
            size: int = 1
            name: str = "a"
            flags: frozenset = frozenset("abcdef")

        tuner, tunables = LocalTuner("seeds"), TunableSet(lambda key: key).with_(Tunable("a", id))
        for key in [Key(), Key(size=2), Key(name="b"), Key(flags=frozenset("abcde"))]:
            tuner.execute("cpu", tunables, (key,))
        print(tuner.stats.tunings, tuner.stats.loads)
    """
    assert [scripts.run(source, env={"PYTHONHASHSEED": seed}) for seed in "12"] == ["4 0", "0 4"]
