import itertools
from pathlib import Path

import platformdirs
import pytest

from rudatune import LocalTuner, configure
from rudatune.settings import resolve
from tests.scripted import Lab, stored_files


def test_a_call_beats_configure_which_beats_the_environment_which_beats_the_tuner(monkeypatch):
    own = {"seed": 1}
    assert (resolve().seed, resolve(own).seed) == (0, 1)
    monkeypatch.setenv("RUDATUNE_SEED", "2")
    assert resolve(own).seed == 2
    with configure(seed=3):
        assert (resolve(own).seed, resolve(own, {"seed": 4}).seed) == (3, 4)
    assert resolve(own).seed == 2


def test_configure_acts_at_once_even_on_warm_keys_and_is_undone_on_exit():
    lab = Lab()
    tunables = lab.set_of(a=2, b=1)
    lab.execute(tunables)
    configuration = configure(mode="off")
    assert lab.runs(tunables) == ["a"]
    with pytest.raises(OSError, match="left"), configuration:
        raise OSError("left early")
    assert lab.runs(tunables) == ["b"]


@pytest.mark.parametrize(
    ("name", "text", "value"),
    [
        ("mode", " Frozen ", "frozen"),
        ("preset", "thorough", "thorough"),
        ("budget", "0.5", 0.5),
        ("max_trials", "None", None),
        ("max_trials", "", 100),
        ("cold_cache", "off", False),
        ("isolate", "1", True),
        ("isolate", "2.5", 2.5),
        ("workers", "3", 3),
        ("threads", "1", 1),
        ("store", "memory", "memory"),
        ("record", "/a/B.jsonl", Path("/a/B.jsonl").absolute()),
    ],
)
def test_each_setting_has_a_variable(name, text, value, monkeypatch):
    monkeypatch.setenv(f"RUDATUNE_{name.upper()}", text)
    assert getattr(resolve(), name) == value


BAD = [
    ("mode", "sometimes", "'tune', 'frozen', 'strict', 'off'"),
    ("preset", "slow", "'fast', 'default', 'thorough'"),
    ("budget", -1, "seconds"),
    ("budget", float("nan"), "seconds"),
    ("max_trials", 0, "1 or more"),
    ("seed", 1.5, "whole number"),
    ("cold_cache", "maybe", "True or False"),
    ("workers", 0, "from 1 to"),
    ("threads", "many", "from 1 to"),
    ("isolate", "sure", "time limit"),
    ("store", "sqlite", "redis://"),
]


@pytest.mark.parametrize(("name", "value", "choices"), BAD)
def test_a_bad_value_names_the_setting_and_the_choices(name, value, choices, monkeypatch):
    lab, words = Lab(), f"{name}.* must be .*{choices}"
    for give in (configure, lambda **s: LocalTuner("t", **s), lambda **s: lab.tune(ONE, **s)):
        with pytest.raises(ValueError, match=words):
            give(**{name: value})
    monkeypatch.setenv(f"RUDATUNE_{name.upper()}", str(value))
    with pytest.raises(ValueError, match=words):
        lab.execute(ONE)


ONE = Lab().set_of(a=1)


def test_an_unknown_setting_is_refused_with_the_list():
    with pytest.raises(ValueError, match=r"'buget'.*budget"):
        configure(buget=1)


def test_a_bad_store_does_not_show_its_password():
    with pytest.raises(ValueError, match="store must be") as caught:
        configure(store="redit://:hunter2@127.0.0.1")
    assert "hunter2" not in str(caught.value)


def test_the_cache_folder_is_the_platforms_unless_given(monkeypatch, tmp_path):
    monkeypatch.delenv("RUDATUNE_CACHE_DIR")
    assert resolve().cache_folder == platformdirs.user_cache_path("rudatune", appauthor=False)
    lab = Lab(cache_dir=tmp_path)
    lab.execute(lab.set_of(a=1))
    assert len(stored_files(tmp_path)) == 1


def test_the_memory_store_touches_no_file(cache_dir):
    lab = Lab(store="memory")
    lab.execute(lab.set_of(a=2, b=1))
    assert lab.runs(lab.set_of(a=2, b=1)) == ["b"]
    assert not list(cache_dir.iterdir())


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
def test_overlapping_blocks_may_end_in_any_order(order):
    with configure(seed=9):
        blocks = {n: configure(seed=n, **{"budget": n} if n != 1 else {}) for n in range(3)}
        for ending in order:
            blocks.pop(ending).__exit__()
            assert resolve().seed == max(blocks, default=9)
            assert resolve().budget == max(blocks.keys() - {1}, default=None)
