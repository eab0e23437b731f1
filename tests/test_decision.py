import pickle

import attrs
import pytest

from rudatune import Decision, DeviceLost, NotTuned, Trial, TuningError, Unsupported

TRIALS = (Trial("a", "ok", 2e-3), Trial("b", "ok", 5e-4), Trial("c", "failed", None, "no\x1b[2J"))
DECISION = Decision((64, 2), "b", TRIALS, False, "tuned")


def test_a_decision_prints_as_a_table_with_control_characters_spelled_out():
    assert str(DECISION).splitlines() == [
        "(64, 2): b (tuned, unfinished)",
        "  candidate  status    time  why",
        "  b          ok      500 us  winner",
        "  a          ok        2 ms  4.00x the winner's time",
        "  c          failed          no\\x1b[2J",
    ]


@pytest.mark.parametrize(("value", "field"), [(DECISION, "winner"), (TRIALS[0], "name")])
def test_decisions_and_trials_are_frozen(value, field):
    with pytest.raises(attrs.exceptions.FrozenInstanceError):
        setattr(value, field, "z")


@pytest.mark.parametrize("kind", [TuningError, NotTuned, DeviceLost])
def test_errors_keep_their_reasons_across_processes(kind):
    error = pickle.loads(pickle.dumps(kind("nothing works:", {"a": "it broke"})))
    assert isinstance(error, TuningError)
    assert (str(error), error.reasons) == ("nothing works:\n  a: it broke", {"a": "it broke"})
    assert pickle.loads(pickle.dumps(Unsupported("why"))).reason == "why"
