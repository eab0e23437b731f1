"""A string in a key is stored readably only if it is a short identifier."""

import dataclasses
import itertools
import json

import numpy as np
import pytest

import rudatune
from rudatune import Tunable, TunableSet, configure
from rudatune.store.export import read_export
from rudatune.store.files import FileStore
from rudatune.store.key_format import describe_key, encode_key, hash_strings, key_forms
from tests.cli.running import FIXTURES
from tests.scripted import Lab, stored_files

# Release 0.1 wrote this, with "b" pinned.
OLD_EXPORT = FIXTURES / "clear_strings_v1.json"
OLD_KEY = (8, "ann@example.com", frozenset({"x y", "z"}), b"\xffraw")


@dataclasses.dataclass(frozen=True)
class Login:
    set: str
    fields: bytes


def by_key(lab, **times):
    candidates = {name: (ms, lambda key: 0) for name, ms in (times or {"a": 1, "b": 2}).items()}
    return lab.set_of(TunableSet(lambda key: key), **candidates)


def everything_in(*folders):
    files = [path for folder in folders for path in folder.rglob("*") if path.is_file()]
    return b"".join(path.read_bytes() for path in files).decode()


@pytest.fixture
def old_store(cache_dir):
    FileStore(cache_dir).save(*read_export(OLD_EXPORT))


@pytest.mark.parametrize(
    "secret", ["sk-12ab", "4111111111111111", "ann.lee", "/home/ann", "a_token_of_21_letters"]
)
def test_other_strings_reach_neither_the_store_nor_an_export(secret, cache_dir, tmp_path):
    lab = Lab()
    for key in secret, (1, frozenset({secret})), Login(secret, secret.encode()):
        lab.execute(by_key(lab), key)
        assert (again := Lab()).runs(by_key(again), key) == ["a"]
    lab.tuner.export(tmp_path / "tuned.json")
    written = everything_in(cache_dir, tmp_path)
    assert secret not in written and secret.encode().hex() not in written
    assert lab.lookup(by_key(lab), secret + "!") is None


def test_options_and_what_the_default_key_says_of_arrays_stay_readable():
    key = rudatune.tuned(lambda x, how: 0).tunables._spec.key_fn(np.ones((4, 2)), "channels_last")
    assert json.loads(encode_key(key)) == [["numpy", "float64", [4, 2], "axis 1"], "channels_last"]


@pytest.mark.parametrize("key", [OLD_KEY, Login("it's", b"a b"), ("a b", "a b c", "'a b'")])
def test_a_key_in_clear_converts_to_the_key_of_today(key):
    stored, clear = key_forms(key)
    assert hash_strings(clear)[0] == hash_strings(stored)[0] == stored != clear


@pytest.mark.usefixtures("old_store")
@pytest.mark.parametrize("mode", ["tune", "strict"])
def test_a_result_of_release_0_1_still_answers(mode):
    lab = Lab(mode=mode)
    assert lab.runs(by_key(lab), OLD_KEY) == ["b"]


def test_so_does_its_shipped_file():
    lab = Lab(mode="strict", shipped=OLD_EXPORT)
    assert lab.runs(by_key(lab), OLD_KEY) == ["b"]


@pytest.mark.usefixtures("old_store")
def test_it_is_exported_hashed_and_a_new_tuning_removes_it(cache_dir, tmp_path, cli):
    assert "ann@example.com" not in cli("export").out
    lab = Lab()
    lab.tuner.export(tmp_path / "tuned.json")
    (exported,) = read_export(tmp_path / "tuned.json")
    assert describe_key("ann@example.com") in exported.key_text
    assert cli("diff", OLD_EXPORT, "tuned.json").status == 0
    assert lab.tune(by_key(lab), OLD_KEY, force=True).winner == "a"
    assert len(stored_files(cache_dir)) == 1
    assert "ann@example.com" not in everything_in(cache_dir, tmp_path)


@pytest.mark.usefixtures("old_store")
def test_clearing_its_key_removes_it(cache_dir):
    Lab().tuner.clear(key=OLD_KEY)
    assert not stored_files(cache_dir)


def test_keys_with_the_same_hashed_string_predict_each_other():
    lab, winners = Lab(), {"ij,jk->ik": "b", "ij,kj->ik": "a"}
    tunables = TunableSet(lambda key: key)
    for name in "ab":
        cost = lambda key, name=name: lab.device.spend(1 + (winners[key[0]] != name))  # noqa: E731
        tunables = tunables.with_(Tunable(name, cost))
    for key in itertools.product(winners, (8, 16, 32)):
        lab.execute(tunables, key)
    with configure(mode="predict"):
        assert {text: lab.lookup(tunables, (text, 64)).winner for text in winners} == winners


def test_a_long_key_is_refused_before_it_is_built():
    with pytest.raises(ValueError, match=r"characters, at key\[1\]"):
        encode_key(("x" * 10**6,) * 9000)
