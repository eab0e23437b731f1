"""The mode `adaptive` answers at once, and tunes only what its calls have paid for."""

import numpy as np
import pytest

from rudatune import Space, TunableSet, TuningError
from rudatune.tuner.adaptive import budget, guesses
from rudatune.tuner.adaptive.timed_calls import note_call
from rudatune.tuner.hit import routes
from tests.scripted import MS, Unwatched, refuse
from tests.tuner.sized import SIZES, SizedLab, key_of, same


def call(lab, tunables, sizes):
    for size in sizes:
        assert lab.execute(tunables, int(size)) == size


def compiled(lab, name, ms, seconds, *, announced=True, per_key=False):
    """It must be compiled first: by its `prepare` if it is `announced`, or else in a call."""
    notes = Unwatched(done=set(), device=lab.device)

    def compile_for(key):
        if (target := key[0] if per_key else None) not in notes.done:
            notes.done.add(target)
            notes.device.spend(seconds)

    def run(size):
        compile_for([size])
        return size

    return lab.sized(name, lambda size: ms, run, prepare=compile_for if announced else None)


def test_a_first_call_runs_one_guess_and_a_key_that_is_called_often_gets_tuned():
    lab = SizedLab(mode="adaptive")
    tunables = lab.crossing()
    assert lab.runs(tunables, 4096) == ["reference"]
    assert lab.lookup(tunables, 4096) is None
    call(lab, tunables, [4096] * 300)
    decision = lab.lookup(tunables, 4096)
    assert (decision.winner, decision.source, decision.finished) == ("large", "tuned", True)
    assert lab.lookup(tunables, 5000) is None  # the guess has not passed on it
    assert lab.runs(tunables, 5000) == ["reference", "large"]
    assert (lab.lookup(tunables, 5000).source, lab.runs(tunables, 5000)) == ("predicted", ["large"])


def test_a_tuned_key_is_a_plain_hit(monkeypatch):
    lab = SizedLab(mode="adaptive")
    call(lab, tunables := lab.crossing(), [4096] * 300)
    monkeypatch.setattr(lab.tuner, "_miss", None)
    assert lab.runs(tunables, 4096) == ["large"]


def test_keys_that_never_come_back_are_not_tuned_and_their_records_stay_bounded(monkeypatch):
    monkeypatch.setattr(budget, "MAX_KEYS", 20)
    monkeypatch.setattr(routes, "MAX_KEYS", 20)
    lab = SizedLab(mode="adaptive")
    call(lab, tunables := lab.crossing(), range(1000, 1500))
    assert lab.tuner.stats.tunings == 0
    assert len(lab.tuner._misses._modes["adaptive"].budget._uses) <= 20
    assert len(lab.tuner._routes.table[tunables._token][lab.device]) <= 20
    call(lab, tunables, [size for rare in range(2000, 2100) for size in (64, rare)])
    assert lab.lookup(tunables, 64).source == "tuned"


@pytest.mark.parametrize("overhead", [0, 0.05, 0.1, 0.5])
def test_tuning_never_passes_its_share_by_more_than_one_run_or_compile(overhead):
    lab = SizedLab(mode="adaptive", overhead=overhead, store="memory", verify=False)
    slow = lab.sized("slow", lambda size: 300)
    tunables = lab.crossing(slow, *(compiled(lab, f"c{n}", 1.5 + n, 0.3) for n in range(3)))
    work = 0
    for size in np.random.default_rng(0).choice(SIZES, 8000).tolist():
        lab.execute(tunables, size)
        work += lab.latest_seconds  # the call's own run comes last
        assert lab.device.now - work <= overhead * work + 0.02 * lab.device.now + 0.301
    assert (lab.tuner.stats.tunings > 0) == (overhead > 0)


def test_tuning_dies_down_where_there_is_nothing_to_gain():
    def tunings(rival_ms):
        lab = SizedLab(mode="adaptive", store="memory")
        tunables = TunableSet(key_of).with_(lab.sized("reference", lambda size: 4))
        tunables = tunables.with_(lab.sized("rival", rival_ms))
        call(lab, tunables, list(range(1000, 1100)) * 30)
        return lab.tuner.stats.tunings

    assert 0 < 3 * tunings(lambda size: 6) < tunings(lambda size: 1 if size % 2 else 8)


def test_the_credit_goes_to_the_key_whose_guess_is_in_doubt():
    lab = SizedLab(mode="adaptive")
    lab.tune_all(tunables := lab.crossing())
    call(lab, tunables, [20, 724] * 120)
    assert (lab.lookup(tunables, 20).source, lab.lookup(tunables, 724).source) == (
        "predicted",
        "tuned",
    )


def test_a_candidate_that_is_predicted_hopeless_is_not_run():
    lab = SizedLab(mode="adaptive")
    lab.tune_all(tunables := lab.crossing(lab.sized("hopeless", lambda size: 200)))
    lab.calls.clear()
    call(lab, tunables, [724, 30_000] * 1000)
    assert lab.lookup(tunables, 724).finished
    assert lab.lookup(tunables, 30_000).finished
    assert "hopeless" not in lab.calls


def test_a_candidate_that_gets_slower_with_size_is_not_run_beyond_what_a_key_has_earned():
    lab = SizedLab(mode="adaptive")
    tunables = lab.crossing(lab.sized("quadratic", lambda size: size / 32))
    lab.tune_all(tunables, (32, 48, 64, 96, 128))
    lab.tune_all(lab.crossing(), (512, 20_000))  # which leaves it out
    lab.calls.clear()
    call(lab, tunables, [30_000] * 300)
    assert lab.lookup(tunables, 30_000).winner == "large"
    assert "quadratic" not in lab.calls


def test_a_candidate_whose_one_run_spends_the_budget_is_not_run_again_and_again():
    lab = SizedLab(mode="adaptive")
    tunables = lab.crossing(lab.sized("erratic", lambda size: 200 if size == 724 else 3))
    lab.tune_all(tunables)
    lab.calls.clear()
    call(lab, tunables, [724] * 8000)
    assert 1 <= lab.calls.count("erratic") <= 2


def test_a_close_race_is_not_refined_for_more_than_it_can_save():
    lab, notes = SizedLab(mode="adaptive", overhead=10), Unwatched(noise=np.random.default_rng(0))
    tunables = TunableSet(key_of)
    for name in ("reference", "twin"):
        tunables = tunables.with_(lab.sized(name, lambda size: notes.noise.uniform(3, 4)))
    for size in (8**power for power in range(1, 9)):
        lab.calls.clear()
        while (decision := lab.lookup(tunables, size)) is None or decision.source != "tuned":
            call(lab, tunables, [size])
        assert lab.calls.count("twin") <= 6


@pytest.mark.parametrize("announced", [True, False])
def test_a_kernel_that_needs_a_long_compile_is_no_guess_until_calls_have_paid_for_it(announced):
    author = SizedLab()
    author.tune_all(author.crossing(compiled(author, "kernel", 1, 0.5, announced=announced)))
    lab = SizedLab(mode="adaptive", verify=False)
    tunables = lab.crossing(compiled(lab, "kernel", 1, 0.5, announced=announced))
    assert lab.runs(tunables, 5000) == ["large"]
    assert lab.lookup(tunables, 5000).winner == "large"
    call(lab, tunables, [5000, 6000] * 8000)
    assert lab.runs(tunables, 5000) == lab.runs(tunables, 7000) == ["kernel"]


@pytest.mark.parametrize("announced", [True, False])
def test_a_kernel_that_compiles_for_each_key_is_never_a_guess(announced):
    lab = SizedLab(mode="adaptive", verify=False)
    tunables = lab.crossing(compiled(lab, "kernel", 1, 0.5, announced=announced, per_key=True))
    lab.tune_all(tunables)
    assert lab.runs(tunables, 5000) == ["large"]


def test_a_compile_is_not_avoided_for_a_hopeless_candidate():
    def tunables_of(lab):
        slow = TunableSet(key_of).with_(lab.sized("reference", lambda size: 100))
        return slow.with_(compiled(lab, "kernel", 1, 0.5))

    author, lab = SizedLab(), SizedLab(mode="adaptive", verify=False)
    author.tune_all(tunables_of(author))
    assert lab.runs(tunables_of(lab), 5000) == ["kernel"]


def test_a_model_starts_on_the_vendors_kernel_and_ends_on_the_tuned_ones():
    lab = SizedLab(mode="adaptive", store="memory")
    tunables = TunableSet(key_of).with_(compiled(lab, "fallback", 60, 1))
    tunables = tunables.with_(compiled(lab, "good", 1, 1)).with_(compiled(lab, "poor", 3, 1))
    tunables = tunables.with_(lab.sized("vendor", lambda size: 2))
    tunables = tunables.with_heuristic(lambda key, every: every[1:])
    layers = [64, 128, 128, 128, 256, 256, 256, 256, 512, 512]
    call(lab, tunables, layers * 10)
    assert lab.device.now == pytest.approx(200 * MS)
    call(lab, tunables, layers * 4000)
    assert {lab.runs(tunables, size)[0] for size in layers} == {"good"}


def test_with_no_heuristic_an_unchecked_candidate_does_not_replace_the_reference():
    lab = SizedLab(mode="adaptive")
    tunables = TunableSet(key_of).with_(compiled(lab, "reference", 1, 1))
    assert lab.runs(tunables.with_(lab.sized("unchecked", lambda size: 1)), 64) == ["reference"]


def test_a_large_space_is_searched_in_parts_as_the_credit_comes():
    lab = SizedLab(mode="adaptive", max_trials=40, store="memory")
    space = Space({"tile": range(1, 201)})

    def make(tile):
        return lab.sized("any", lambda size: 1 + abs(tile - 120) / 40).fn

    call(lab, tunables := TunableSet(key_of).with_space("k", space, make), [64] * 6000)
    decision = lab.lookup(tunables, 64)
    assert lab.tuner.stats.tunings > 1
    assert (decision.finished, len(decision.trials), decision.winner) == (True, 40, "k[tile=120]")


def test_a_guess_ends_when_a_tuning_finds_it_wrong_for_another_key():
    lab = SizedLab(mode="adaptive", verify=False)
    buggy = lab.sized("buggy", lambda size: 1, lambda size: -1 if size == 2**20 else size)
    lab.tune_all(tunables := lab.crossing(buggy))
    assert lab.runs(tunables, 5000) == ["buggy"]
    call(lab, tunables, [2**20] * 400)
    assert lab.runs(tunables, 5000) == ["large"]


def test_refusals_pass_on_and_end_in_the_usual_error():
    lab = SizedLab(mode="adaptive")
    refusing = TunableSet(key_of).with_(lab.candidate("first", 0, refuse))
    assert lab.runs(refusing.with_(lab.candidate("second", 1, same)), 8) == ["first", "second"]
    with pytest.raises(TuningError, match="every candidate of lab refuses"):
        lab.execute(refusing, 8)


def test_a_large_store_is_read_over_several_calls_and_nothing_is_predicted_meanwhile(
    monkeypatch, cache_dir
):
    monkeypatch.setattr(guesses, "RECORDS_PER_READ", 4)
    author, lab = SizedLab(), SizedLab(mode="adaptive", verify=False)
    author.tune_all(author.crossing())
    (cache_dir / "failures").rename(cache_dir / "other")  # as release 0.1 left it
    tunables = lab.crossing()
    assert [lab.runs(tunables, 5000)[0] for _ in range(3)] == ["reference", "reference", "large"]


def with_tuned_sizes(lab, sizes, **candidates):
    """Each candidate is a function of the size that gives its time, or that and its function."""
    tunables = TunableSet(key_of)
    for name, how in candidates.items():
        tunables = tunables.with_(lab.sized(name, *(how if isinstance(how, tuple) else (how,))))
    for size in sizes:
        lab.tune(tunables, size)
    return tunables


@pytest.mark.parametrize(("ms", "first_call"), [(1, ["reference", "fast"]), (7, ["reference"])])
def test_far_from_every_tuned_key_only_a_guess_that_promises_much_is_checked(ms, first_call):
    lab = SizedLab(mode="adaptive")
    tunables = with_tuned_sizes(lab, [8, 16, 32], reference=lambda _: 10, fast=lambda _: ms)
    call(lab, tunables, [20])  # which earns some credit
    assert lab.runs(tunables, 1 << 20) == first_call


def test_after_one_guess_has_proved_slow_on_a_key_no_other_is_checked_there():
    lab = SizedLab(mode="adaptive")
    rivals = {name: lambda size: 1 if size < 100 else 12 for name in "abc"}
    tunables = with_tuned_sizes(lab, [16, 32, 64], reference=lambda _: 10, **rivals)
    runs = [lab.runs(tunables, 128) for _ in range(12)]
    assert [each for each in runs if each != ["reference"]] == [["reference", "a"]]


def test_a_guess_that_refuses_in_its_check_does_not_hold_up_the_tuning():
    lab = SizedLab(mode="adaptive")
    tunables = with_tuned_sizes(
        lab,
        [16, 32, 64],
        reference=lambda _: 10,
        small=(lambda _: 4, lambda size: size if size < 100 else refuse()),
        large=lambda size: 11 if size < 100 else 1,
    )
    call(lab, tunables, [128] * 300)
    assert lab.lookup(tunables, 128).winner == "large"


def test_a_sample_waits_until_its_share_covers_the_run_of_a_very_slow_reference():
    lab = SizedLab(mode="adaptive")
    tunables = with_tuned_sizes(lab, [16, 32, 64], reference=lambda _: 1000, fast=lambda _: 0.01)
    lab.calls.clear()
    call(lab, tunables, [128] * 500)
    assert lab.calls.count("reference") == 2  # the first call, and the check


def test_the_tuners_own_work_counts_for_more_among_many_keys_but_not_for_one():
    def calls_until_tuned(other_keys):
        tuning_budget = budget.TuningBudget()
        tuning_budget.pay_for_a_miss(0.5 * MS, is_new=True)
        for key in range(other_keys):
            tuning_budget.use_of(key)
        use = tuning_budget.use_of("often")
        use.gain = budget.PRIOR_GAIN
        while not tuning_budget.should_tune(use):
            note_call(tuning_budget, use, 0.1, 2 * MS)
        return use.calls

    assert calls_until_tuned(0) < 400 < 700 < calls_until_tuned(300)
