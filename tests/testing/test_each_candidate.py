import pytest

from rudatune import Space, TunableSet
from rudatune.testing import each_candidate
from tests.scripted import Lab, fail, one_key, refuse, stored_files


def test_each_candidate_runs_once_also_those_a_heuristic_omits_and_nothing_is_tuned(cache_dir):
    lab = Lab(mode="strict")
    tunables = (
        lab.set_of(a=(1, abs), no=(1, refuse))
        .with_space("k", Space({"n": [2, 3]}), lambda n: lambda x: n * x)
        .with_heuristic(lambda key, tunables: tunables[:1])
    )
    results = each_candidate(lambda: lab.execute(tunables, -1) + 10)
    assert list(results) == [("a", 11), ("k[n=2]", 8), ("k[n=3]", 7)]
    assert (lab.calls, stored_files(cache_dir)) == (["a", "no"], [])


def test_a_warm_key_is_toured_too_and_keeps_its_winner_meanwhile():
    lab = Lab()
    tunables = lab.set_of(a=2, b=1, c=3)
    lab.execute(tunables)
    for name, ran in each_candidate(lambda: lab.runs(tunables)):
        assert (ran, lab.runs(tunables)) == ([name], ["b"])


def test_only_the_first_set_is_toured_and_others_run_untuned(cache_dir):
    lab = Lab()
    first, second = lab.set_of(a=1, b=1), lab.set_of(TunableSet(one_key, name="second"), c=2, d=1)
    results = dict(each_candidate(lambda: lab.runs(first) + lab.runs(second)))
    assert results == {"a": ["a", "c"], "b": ["b", "c"]}
    assert not stored_files(cache_dir)


def test_a_candidates_error_reaches_the_test():
    lab = Lab()
    with pytest.raises(RuntimeError, match="it broke"):
        list(each_candidate(lambda: lab.execute(lab.set_of(a=1, b=(1, fail)))))


def test_a_call_that_executes_nothing_is_an_error():
    with pytest.raises(ValueError, match="executed no TunableSet"):
        list(each_candidate(lambda: None))
