"""The race is short and steady."""

import functools
import itertools
import logging
import math

import numpy as np
import pytest

from rudatune import LocalTuner, Tunable, TunableSet
from rudatune.tuning.timing.rounds import Rounds
from tests.scripted import MS, Lab, one_key, ramp, statuses, trial_of


def noisy(ms, generator, share=0.02):
    return lambda: ms * (1 + share * generator.standard_normal())


def winners(runs, timing=noisy, **ms):
    found = []
    for seed in range(runs):
        lab, generator = Lab(store="memory"), np.random.default_rng(seed)
        tunables = lab.set_of(**{name: (timing(t, generator), id) for name, t in ms.items()})
        found.append(lab.tune(tunables, None).winner)
    return found


def test_the_fastest_wins_and_each_trial_has_its_time():
    lab = Lab()
    decision = lab.tune(lab.set_of(a=3, b=1, c=2))
    assert decision.winner == "b"
    assert [trial.seconds for trial in decision.trials] == [3 * MS, 1 * MS, 2 * MS]


def test_a_candidate_that_is_slow_only_on_its_first_call_wins():
    lab, times = Lab(), itertools.chain([5000], itertools.repeat(1))
    decision = lab.tune(lab.set_of(a=2, compiled=lambda: next(times)))
    assert (decision.winner, trial_of(decision, "compiled").seconds) == ("compiled", 1 * MS)


def test_one_outlier_does_not_drop_the_fastest():
    for call in range(1, 6):
        lab, count = Lab(store="memory"), itertools.count()
        fast = lambda: 30 if next(count) == call else 1  # noqa: B023, E731
        assert lab.tune(lab.set_of(a=1.3, b=fast, c=1.5)).winner == "b"


def test_of_two_equals_under_noise_the_first_wins():
    assert winners(200, a=1, b=1).count("a") >= 196


def test_of_many_equals_under_noise_the_first_wins():
    assert winners(30, **dict.fromkeys("abcdefgh", 1)).count("a") >= 27


def test_one_that_is_a_fifth_faster_always_wins():
    assert set(winners(100, a=1, b=0.8)) == {"b"}


@pytest.mark.parametrize(("slow", "fast"), [(1.3, 0.7), (2.0, 1.0), (1.2, 1.0)])
def test_pauses_in_many_samples_are_no_reason_for_a_tie(slow, fast):
    def on_a_shared_core(ms, generator):
        return lambda: ms * generator.uniform(0.95, 1.05) + 4 * (generator.random() < ms / 3.2)

    assert winners(100, on_a_shared_core, slow=slow, fast=fast).count("slow") <= 4


def test_heavy_noise_does_not_make_a_tie_of_a_tenth_and_equals_still_tie():
    very_noisy = functools.partial(noisy, share=0.1)
    assert winners(40, very_noisy, a=1.1, b=1).count("b") >= 38
    assert winners(40, very_noisy, a=1, b=1).count("a") >= 37


def test_a_tie_falls_by_registration_and_not_by_the_heuristic():
    lab = Lab()
    tunables = lab.set_of(slow=2, a=1, b=1).with_heuristic(lambda key, tunables: tunables[::-1])
    assert lab.tune(tunables).winner == "a"


@pytest.mark.parametrize("length", [3, 10, 40, 10_000])
@pytest.mark.parametrize("order", [(1.0, 1.2, 1.5), (1.5, 1.2, 1.0), (1.2, 1.0, 1.5)])
def test_the_best_wins_wherever_the_clock_runs_three_times_slower(order, length):
    for start in range(0, 30):
        lab = Lab(store="memory")

        def slowed(ms):
            return lambda: ms * (3 if 0 <= lab.device.now / MS - start < length else 1)  # noqa: B023

        tunables = lab.set_of(**{str(ms): (slowed(ms), id) for ms in order})
        assert lab.tune(tunables, None).winner == "1.0", start


@pytest.mark.parametrize("rate", [-0.03, -0.01, 0.01, 0.03])
@pytest.mark.parametrize("best", range(5))
def test_the_best_wins_while_the_clock_drifts(rate, best):
    lab = Lab()

    def drifting(ms):
        return lambda: ms * math.exp(rate * len(lab.calls))

    tunables = lab.set_of(**{f"c{n}": drifting(1 if n == best else 1.08) for n in range(5)})
    assert lab.tune(tunables).winner == f"c{best}"


def test_clear_losers_leave_early_and_the_close_ones_are_interleaved():
    lab, generator = Lab(), np.random.default_rng(0)
    lab.tune(lab.set_of(hopeless=50, slow=2, a=noisy(1, generator), b=noisy(1.005, generator)))
    assert lab.calls.count("hopeless") == 2
    assert lab.calls.count("slow") <= 3
    assert lab.calls[-7:-1] == ["a", "b"] * 3  # the last is the winner's second check


def test_a_preset_sets_how_much_evidence_is_gathered():
    def runs(preset):
        lab = Lab(store="memory", preset=preset)
        for seed in range(5):
            generator = np.random.default_rng(seed)
            lab.tune(lab.set_of(**{n: noisy(1, generator) for n in "abcd"}), force=True)
        return len(lab.calls)

    assert runs("fast") < runs("default") < runs("thorough")


def fifty(lab):
    return lab.set_of(**{f"c{n}": 100 - n / 2 for n in range(50)})


def test_a_tuning_ends_within_the_budget_plus_one_call_and_answers_rightly():
    lab = Lab(budget=0.3)
    assert lab.execute(fifty(lab)).tolist() == (2 * ramp()).tolist()
    assert 0.3 <= lab.tuner.stats.seconds <= 0.4
    assert not lab.lookup(fifty(lab)).finished
    assert len(lab.runs(fifty(lab))) == 1


def test_the_budget_holds_when_checks_need_random_inputs_too():
    lab = Lab(budget=0.3)
    lab.tune(fifty(lab), np.zeros(8))
    assert lab.device.now <= 0.4


def test_tune_with_more_budget_carries_on():
    first, second = Lab(), Lab()
    cut = first.tune(fifty(first), budget=2)
    decision = second.tune(fifty(second), budget=None)
    assert (cut.finished, decision.finished) == (False, True)
    assert (decision.winner, len(decision.trials)) == ("c49", 50)
    assert not {"c1", "c2", "c3"} & set(second.calls)


def test_carrying_on_ends_however_small_the_budget():
    lab = Lab(budget=0)
    tunables = lab.set_of(a=5, b=4, c=3, d=2, e=6)
    decisions = [lab.tune(tunables) for _ in range(12)]
    assert set(statuses(decisions[0])) == {"a", "b"}
    assert (decisions[-1].winner, len(decisions[-1].trials)) == ("d", 5)


def test_a_long_tuning_says_how_far_it_is_and_a_short_one_does_not(caplog):
    caplog.set_level(logging.INFO, "rudatune")
    lab = Lab()
    lab.tune(lab.set_of(a=1, b=2))
    assert "candidates tried" not in caplog.text
    lab.tune(fifty(lab), force=True)
    words = [message for message in caplog.messages if "candidates tried" in message]
    assert "lab for key 0" in words[0]
    assert "11 of 50" in words[0]
    assert len(words) <= lab.device.now / 5 + 1


class SpinningStopwatch:
    def __init__(self):
        self.is_spinning, self.waits = False, 0

    def has_busy_threads(self):
        return self.is_spinning

    def wait_for_idle_threads(self):
        self.waits += self.is_spinning
        self.is_spinning = False


def test_spinning_threads_are_charged_to_nobody_and_not_awaited_in_every_round():
    stopwatch = SpinningStopwatch()

    def sample(name):
        seconds = 2 * MS if stopwatch.is_spinning and name == "threaded" else 1 * MS
        stopwatch.is_spinning |= name == "blas"
        return seconds

    rounds = Rounds(stopwatch)
    assert [rounds.first("blas", sample), rounds.first("threaded", sample)] == [1 * MS, 1 * MS]
    assert {rounds.next(["blas", "threaded"], sample)["threaded"] for _ in range(30)} == {1 * MS}
    assert stopwatch.waits <= 4


def test_calls_of_a_few_hundred_nanoseconds_are_told_apart_on_the_real_clock():
    long, short = range(60), range(15)
    tunables = (
        TunableSet(one_key)
        .with_(Tunable("long", lambda: sum(long) and None))
        .with_(Tunable("short", lambda: sum(short) and None))
    )
    decision = LocalTuner("tiny").tune("cpu", tunables, ())
    assert decision.winner == "short"
