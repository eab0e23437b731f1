"""A broken candidate costs only itself, and a winner may refuse."""

import errno
import itertools
import json

import numpy as np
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
    assert reasons[1] == ("unsupported", "not these inputs")
    assert reasons[2][0] == "failed" and reasons[2][1].startswith("RuntimeError in fail (scripted")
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


def test_when_all_refuse_one_error_lists_each_and_nothing_is_stored(cache_dir):
    lab = Lab()
    tunables = lab.set_of(a=(1, refuse), b=(1, refuse))
    with pytest.raises(
        TuningError, match=r"a: unsupported: not these inputs\n  b: .*not these"
    ) as caught:
        lab.execute(tunables)
    assert list(caught.value.reasons) == ["a", "b"]
    assert lab.lookup(tunables) is None
    assert not stored_files(cache_dir)


@pytest.mark.parametrize("call", ["execute", "tune"])
def test_an_error_of_the_reference_is_the_callers_and_nothing_is_stored(call, cache_dir, warned):
    def positive_only(x):
        if (x < 0).any():
            raise ValueError("negative")
        return x * 2

    lab = Lab()
    tunables = lab.set_of(reference=(3, positive_only), buggy=(1, np.negative), right=2)
    for _ in range(8):
        with pytest.raises(ValueError, match="negative") as caught:
            getattr(lab, call)(tunables, -ramp())
    assert (caught.value.__context__, stored_files(cache_dir), warned()) == (None, [], [])
    assert lab.runs(tunables)[-1] == "right"
    with pytest.raises(ValueError, match="negative"):
        lab.execute(tunables, -ramp(5))


@pytest.mark.parametrize(
    "error",
    [
        RuntimeError("DefaultCPUAllocator: can't allocate memory"),
        RuntimeError("RESOURCE_EXHAUSTED: Out of memory allocating 8 bytes"),
        RuntimeError("CUBLAS_STATUS_ALLOC_FAILED"),
        RuntimeError("MPS backend out of memory"),
        OSError(errno.ENOMEM, "Cannot allocate memory"),
        type("OutOfMemoryError", (Exception,), {})(),
    ],
)
def test_no_librarys_lack_of_memory_is_a_lasting_verdict(error):
    lab = Lab()
    tunables = lab.set_of(a=2, hungry=(1, raises_on_calls(error, 0, 1)))
    assert [lab.runs(tunables)[-1] for _ in range(3)] == ["a", "hungry", "hungry"]


def test_copies_that_never_fit_are_tried_at_a_falling_rate(monkeypatch, warned):
    lab, tries = Lab(), []
    monkeypatch.setattr(copies, "Region", lambda *_: tries.append(1) or bytearray(1 << 62))
    tunables = lab.set_of(a=2, b=1)
    assert {lab.runs(tunables)[-1] for _ in range(1000)} == {"a"}
    assert 5 < len(tries) < 16 and len(warned()) == 1


def test_stored_reasons_hold_none_of_the_callers_values_and_warnings_do(cache_dir, warned):
    def raises(pay, person):
        return float(person["name"])

    def refuses(pay, person):
        raise Unsupported(f"cannot pay {person['name']} that much")

    def rewrites(pay, person):
        person["ann@example.com"][0] = 7
        return pay.max()

    lab, person = Lab(), {"name": "Ann Example", "ann@example.com": np.array([555123.0])}
    wrong = {"first": (1, lambda pay, person: pay[0]), "rewrites": (1, rewrites)}
    tunables = lab.set_of(a=(2, lambda pay, person: pay.max()), raises=(1, raises), **wrong)
    tunables = lab.set_of(tunables, refuses=(1, refuses))
    lab.execute(tunables, np.array([81234.5, 97531.5]), person)
    stored = stored_files(cache_dir)[0].read_text()
    secrets = ["81234", "97531", "Ann Example", "ann@", "555123"]
    assert [secret for secret in secrets if secret in stored] == []
    assert all(secret in " ".join(warned()) for secret in secrets)
    assert "ValueError in raises (test_failures.py" in stored
    assert lab.lookup(tunables, ramp(), person).trials[-1].reason == "cannot pay … that much"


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
        assert lab.runs(tunables, ramp(48))[-1] == "by16"
        assert lab.runs(tunables, ramp(33))[-1] == "reference"
        assert (lab.runs(tunables, ramp(48)), lab.runs(tunables, ramp(33))) == (
            ["by16"],
            ["reference"],
        )
        assert lab.runs(tunables, ramp(64)) == ["by32"]
    assert (first.tuner.stats.tunings, restarted.tuner.stats.tunings) == (1, 0)


def test_a_reference_that_refused_the_trial_still_answers_last():
    lab = Lab()
    tunables = lab.set_of(reference=(9, needs_multiple_of(3)), by8=(1, needs_multiple_of(8)))
    lab.tune(tunables)
    assert lab.runs(tunables, ramp(9))[-1] == "reference"
    with pytest.raises(TuningError, match=r"(?s)multiple of 3.*multiple of 8"):
        lab.execute(tunables, ramp(7))


@pytest.mark.parametrize("error", [KeyError("k"), TypeError("t"), MemoryError()])
def test_any_other_error_reaches_the_caller_unchanged_with_no_second_run(error):
    def picky(x):
        if len(x) != 8:
            raise error
        return x * 2

    lab = Lab(verify=False)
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
        assert lab.runs(tunables, ramp(9))[-1] == "reference"


@pytest.mark.parametrize("reason", ["lost the device: fault", "its isolated run crashed"])
def test_a_record_with_no_cause_field_still_bars_an_unsafe_reference(reason, cache_dir):
    def candidates(lab):
        return lab.set_of(reference=(2, refuse), by8=(1, needs_multiple_of(8)))

    Lab().tune(candidates(Lab()))
    (path,) = stored_files(cache_dir)
    record = json.loads(path.read_text().replace("not these inputs", reason))
    record["trials"][0]["status"] = "failed"
    path.write_text(json.dumps(record))
    lab = Lab()
    with pytest.raises(TuningError, match="refuses"):
        lab.execute(candidates(lab), ramp(9))
    assert set(lab.calls) == {"by8"}
