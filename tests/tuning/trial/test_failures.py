"""A broken candidate costs only itself, and a winner may refuse."""

import itertools
import json

import pytest

from rudatune import Space, TunableSet, TuningError, Unsupported, anchor
from rudatune.tuning.trial import copies
from tests.scripted import Lab, double, fail, one_key, ramp, refuse, statuses, stored_files

ANSWER = (2 * ramp()).tolist()


def raises_on_calls(error, *calls):
    count = itertools.count()

    def run(x):
        if next(count) in calls:
            raise error
        return x * 2

    return run


def test_a_refusal_is_quiet_and_an_error_is_logged_once(warned, capsys):
    lab = Lab()
    tunables = lab.set_of(TunableSet(len), a=3, no=(1, refuse), broken=(1, fail), b=2)
    for size in (8, 8, 9):
        lab.execute(tunables, ramp(size))
    reasons = [(trial.status, trial.reason) for trial in lab.lookup(tunables).trials]
    assert reasons[1:3] == [
        ("unsupported", "not these inputs"),
        ("failed", "RuntimeError: it broke"),
    ]
    (warning,) = warned()
    assert "'broken'" in warning
    assert "it broke" in warning
    assert capsys.readouterr() == ("", "")


@pytest.mark.parametrize("call", [1, 2])
def test_the_rest_race_on_when_the_leader_fails_late(call):
    lab = Lab()
    decision = lab.tune(lab.set_of(a=30, late=(1, raises_on_calls(OSError, call)), b=20, c=1.01))
    assert (decision.winner, statuses(decision)["late"]) == ("c", "failed")


def test_an_error_in_make_fails_one_configuration():
    tunables = TunableSet(one_key).with_space("k", Space({"n": [0, 1]}), lambda n: 1 / n and double)
    assert statuses(Lab().tune(tunables)) == {"k[n=0]": "failed", "k[n=1]": "ok"}


def test_when_all_fail_one_error_lists_each_and_nothing_is_stored(cache_dir):
    lab = Lab()
    tunables = lab.set_of(a=(1, fail), b=(1, refuse))
    with pytest.raises(TuningError, match=r"a: failed: .*it broke\n  b: .*not these") as caught:
        lab.execute(tunables)
    assert list(caught.value.reasons) == ["a", "b"]
    assert lab.lookup(tunables) is None
    assert not stored_files(cache_dir)


def test_a_set_with_no_candidates_is_a_clear_error():
    with pytest.raises(ValueError, match="no candidates"):
        Lab().execute(TunableSet(one_key))


@pytest.mark.parametrize("short", ["input_fn", "copy"])
def test_with_no_memory_for_trials_the_call_is_untuned_and_a_later_one_tunes(
    short, cache_dir, monkeypatch
):
    def no_memory(*arguments):
        raise MemoryError

    lab = Lab()
    make = [no_memory if short == "input_fn" else lambda x: (x,)]
    tunables = lab.set_of(TunableSet(one_key, lambda key, x: make[0](x)), a=2, b=1)
    with monkeypatch.context() as patch:
        patch.setattr(copies, "Region", no_memory)
        assert lab.runs(tunables) == ["a"]
    assert not stored_files(cache_dir)
    make[0] = lambda x: (x,)
    assert lab.runs(tunables)[-1] == "b"


@pytest.mark.parametrize("calls", [(0,), (1,), (0, 1)])
def test_a_trial_that_runs_out_of_memory_is_not_shut_out_for_good(calls):
    hungry = raises_on_calls(MemoryError, *calls)
    for lab in (Lab(), Lab()):
        assert lab.execute(lab.set_of(a=2, hungry=(1, hungry))).tolist() == ANSWER
    assert lab.calls[-1] == "hungry"


@pytest.mark.parametrize("call", [0, 1, 2])
def test_ctrl_c_in_a_trial_reaches_the_caller_and_leaves_nothing_behind(call, cache_dir):
    lab, x, interrupted = Lab(), ramp(), raises_on_calls(KeyboardInterrupt, call)

    def scribble(fn):
        return lambda x: x.fill(3) or fn(x)

    tunables = lab.set_of(a=(2, scribble(double)), b=(1, scribble(interrupted)))
    with pytest.raises(KeyboardInterrupt):
        lab.execute(tunables, x)
    assert x.tolist() == ramp().tolist()
    assert not stored_files(cache_dir)
    assert lab.tune(tunables).winner == "b"


def needs_multiple_of(n):
    def run(x):
        if len(x) % n:
            raise Unsupported(f"needs a multiple of {n}")
        return x * 2

    return run


def bucketed(lab, reference=double):
    return lab.set_of(
        TunableSet(lambda x: anchor(len(x))),
        reference=(9, reference),
        by8=(3, needs_multiple_of(8)),
        wrong=(0.5, lambda x: x),
        by16=(2, needs_multiple_of(16)),
        by32=(1, needs_multiple_of(32)),
    )


def test_when_the_winner_refuses_the_next_best_answers_with_no_new_tuning():
    first, restarted = Lab(), Lab()
    first.execute(bucketed(first), ramp(64))
    for lab in (first, restarted):
        tunables = bucketed(lab)
        assert lab.runs(tunables, ramp(48)) == ["by32", "by16"]
        assert lab.runs(tunables, ramp(33)) == ["by32", "by16", "by8", "reference"]
        assert lab.runs(tunables, ramp(64)) == ["by32"]
    assert (first.tuner.stats.tunings, restarted.tuner.stats.tunings) == (1, 0)


def test_a_reference_that_refused_the_trial_still_answers_last():
    lab = Lab()
    tunables = lab.set_of(reference=(9, needs_multiple_of(3)), by8=(1, needs_multiple_of(8)))
    lab.tune(tunables)
    assert lab.runs(tunables, ramp(9)) == ["by8", "reference"]
    with pytest.raises(TuningError, match=r"multiple of 8\n.*multiple of 3"):
        lab.execute(tunables, ramp(7))


@pytest.mark.parametrize("error", [KeyError("k"), TypeError("t"), MemoryError()])
def test_any_other_error_reaches_the_caller_unchanged_with_no_second_run(error):
    def picky(x):
        if len(x) != 8:
            raise error
        return x * 2

    lab = Lab()
    tunables = lab.set_of(a=2, picky=(1, picky))
    lab.tune(tunables)
    for _ in ("finding the route", "on the route"):
        lab.calls.clear()
        with pytest.raises(type(error)) as caught:
            lab.execute(tunables, ramp(3))
        assert caught.value is error
        assert error.__context__ is None
        assert lab.calls == ["picky"]


@pytest.mark.parametrize("words", ["lost the device handle", "its isolated run is not needed"])
def test_the_words_of_a_reason_steer_nothing(words):
    def picky(x):
        if len(x) == 8:
            raise Unsupported(words)
        return x * 2

    for lab in (Lab(), Lab()):
        tunables = lab.set_of(reference=(2, picky), by8=(1, needs_multiple_of(8)))
        assert lab.tune(tunables).winner == "by8"
        assert lab.runs(tunables, ramp(9)) == ["by8", "reference"]


@pytest.mark.parametrize("reason", ["lost the device: fault", "its isolated run crashed"])
def test_a_record_with_no_cause_field_still_bars_an_unsafe_reference(reason, cache_dir):
    def candidates(lab):
        return lab.set_of(reference=(2, fail), by8=(1, needs_multiple_of(8)))

    Lab().tune(candidates(Lab()))
    (path,) = stored_files(cache_dir)
    record = json.loads(path.read_text().replace("RuntimeError: it broke", reason))
    del record["doubt"]
    path.write_text(json.dumps(record))
    lab = Lab()
    with pytest.raises(TuningError, match="refuses"):
        lab.execute(candidates(lab), ramp(9))
    assert lab.calls == ["by8"]
