"""The prediction model, on made-up times."""

import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rudatune.results.prediction import neighbours
from rudatune.results.prediction.model import Model


def best(model, key):
    return model.forecast(json.dumps(key)).ranking()[0]


def test_it_follows_sizes_and_kinds_in_nested_keys():
    model = Model()
    for size in [2**power for power in range(2, 12)]:
        for kind in ("a", "b"):
            seconds = {"x": 1 if size < 100 else 3, "y": 2, "z": 0.5 if kind == "b" else 9}
            model.add(json.dumps([[size, 3], {"dtype": kind}]), seconds)
    found = [best(model, [[size, 3], {"dtype": kind}]) for size in (20, 900) for kind in "ab"]
    assert found == ["x", "z", "y", "z"]


def test_keys_of_another_structure_say_nothing():
    model = Model()
    model.add("[64]", {"x": 1, "y": 2})
    model.add("[64,64]", {"x": 2, "y": 1})
    assert (best(model, [70]), best(model, [70, 70])) == ("x", "y")
    assert model.forecast("[64,null]") is model.forecast("[[64],64]") is None


def test_a_key_is_predicted_from_the_others_alone():
    model = Model()
    model.add("64", {"x": 1, "y": 2})
    assert model.forecast("64") is None
    model.add("70", {"x": 2, "y": 1})
    assert (best(model, 64), best(model, 70)) == ("y", "x")


def test_a_candidate_that_some_tunings_left_out_is_judged_where_it_was_timed():
    model = Model()
    model.add("100", {"x": 1, "y": 1.5, "z": 3})
    for size in range(101, 120):
        model.add(str(size), {"x": 1, "y": 1.5}, is_complete=False)
    assert model.forecast("130").ranking() == ["x", "y", "z"]


def test_of_very_many_keys_a_sample_is_kept_whatever_their_order(monkeypatch):
    monkeypatch.setattr(neighbours, "MAX_KEYS", 50)
    kept = []
    for sizes in (range(1, 2000), range(1999, 0, -1)):
        model = Model()
        for size in sizes:
            model.add(str(size), {"x": size, "y": 700}, label=str(size))
        assert (best(model, 200), best(model, 1800)) == ("x", "y")
        assert model.forecast("200").tuned_keys <= 50
        kept.append(model.forecast("200").nearest(30))
    assert kept[0] == kept[1]


LEAVES = st.sampled_from([0, 1, -5, 0.25, 64, 2**4000, None, "text", {"dtype": "f4"}])
TIMES = st.dictionaries(st.sampled_from("abc"), st.sampled_from([0, 1e-9, 1, 1e18]), min_size=1)


@settings(max_examples=60)
@given(st.lists(st.tuples(st.lists(LEAVES, max_size=2), TIMES, st.booleans()), max_size=12))
def test_any_keys_and_times_give_sound_answers(records):
    model = Model()
    with np.errstate(all="raise", under="ignore"):
        for key, seconds, is_complete in records:
            if forecast := model.forecast(json.dumps(key)):
                ranking = forecast.ranking()
                assert {*forecast.covering_order("a"), "a"} == {*ranking, "a"}
                assert 0 <= forecast.gain(ranking[0]) <= 1
                assert forecast.hopeless <= set(ranking) <= set("abc")
                assert np.isfinite([*forecast.extrapolated_slowdowns.values()]).all()
                assert forecast.is_novel or forecast.is_near
            model.add(json.dumps(key), seconds, {*"abcd"} - {*seconds}, is_complete=is_complete)


def test_a_key_is_far_if_its_numbers_were_seen_only_apart():
    model = Model()
    model.add("[100000,10]", {"direct": 1.0, "fft": 2.0})
    model.add("[10,100000]", {"direct": 1.0, "fft": 2.0})
    assert model.forecast("[300000,30]").is_near
    assert not model.forecast("[100000,100000]").is_near


def test_keys_that_left_a_candidate_out_do_not_confirm_that_it_is_hopeless():
    model = Model()
    model.add("[16]", {"direct": 1.0, "fft": 10.0})
    assert model.forecast("[32]").hopeless == {"fft"}
    for size in (32, 64, 128):
        model.add(f"[{size}]", {"direct": 1.0})
    assert not model.forecast("[256]").hopeless


def test_a_slowdown_is_extrapolated_over_the_keys_that_left_the_candidate_out():
    model = Model()
    for size in (100, 200, 400, 800):
        model.add(f"[{size},7]", {"direct": size / 100, "fft": 1.0})
    for size in (1600, 3200):
        model.add(f"[{size},7]", {"fft": 1.0}, is_complete=False)
    expected = {"direct": 64, "fft": 1}
    assert model.forecast("[6400,7]").extrapolated_slowdowns == pytest.approx(expected, rel=0.3)
