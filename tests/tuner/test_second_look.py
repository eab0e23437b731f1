"""A decision that was made at a bad moment does not last, and a good one does."""

import json

import numpy as np
import pytest

from rudatune import TunableSet
from rudatune.store.files import FileStore
from rudatune.tuning.trial.runner import Runner
from tests.scripted import Lab, ramp, stored_files
from tests.tuner.sized import SizedLab


def call(lab, tunables, count):
    lab.calls.clear()
    for _ in range(count):
        lab.execute(tunables, 1)
    return set(lab.calls)


def slowed_until(lab, seconds, slow=5):
    lab.until, lab.slow = seconds, slow  # captured numbers would count as an edit
    return lab.set_of(serial=3, threaded=lambda: lab.slow if lab.device.now < lab.until else 1)


@pytest.mark.parametrize("settings", [{}, {"verify": False}, {"mode": "adaptive"}])
@pytest.mark.parametrize("seconds", [0.5, 5])
def test_a_clear_win_replaces_the_stored_winner(settings, seconds):
    lab = Lab(**settings)
    lab.tune(tunables := slowed_until(lab, seconds), 1)
    assert lab.lookup(tunables, 1).winner == "serial"
    call(lab, tunables, 8000)
    assert lab.runs(tunables, 1) == ["threaded"]
    assert Lab().lookup(tunables, 1).winner == "threaded"


def test_short_programs_get_there_over_several_runs_and_then_race_no_more(cache_dir):
    first = Lab()
    first.tune(slowed_until(first, 1), 1)
    for _ in range(4):
        lab = Lab(verify=False)
        ran = call(lab, slowed_until(lab, 0), 2500)
        assert lab.tuner.stats.tunings == 0
    assert ran == {"threaded"} and json.loads(stored_files(cache_dir)[0].read_text())["settled"]


@pytest.mark.parametrize("mode", ["frozen", "strict", "predict"])
def test_other_modes_race_nothing(mode):
    first, lab = Lab(), Lab(mode=mode)
    first.tune(slowed_until(first, 1), 1)
    assert call(lab, slowed_until(lab, 0), 5000) == {"serial"}


def test_a_pinned_winner_is_not_raced():
    lab = Lab()
    lab.tune(tunables := slowed_until(lab, 0), 1)
    lab.tuner.pin(lab.device, tunables, (1,), "serial")
    assert call(lab, tunables, 5000) == {"serial"}


@pytest.mark.parametrize("waits", [False, True])
def test_a_far_slower_rival_is_raced_again_only_if_the_process_waited_for_a_core(
    waits, monkeypatch
):
    first, lab = Lab(), Lab(verify=False)
    with monkeypatch.context() as patch:
        patch.setattr(Runner, "was_disturbed", waits)
        first.tune(slowed_until(first, 99, slow=90), 1)
    assert ("threaded" in call(lab, slowed_until(lab, 0), 3000)) == waits


def test_near_ties_do_not_flip_under_ordinary_noise():
    noise, replaced = np.random.default_rng(0), 0
    for _ in range(100):
        lab, means = Lab(store="memory", verify=False), 20 * noise.uniform(1, 1.03, 3)
        times = {
            f"c{n}": lambda m=mean: m * noise.lognormal(0, 0.05) for n, mean in enumerate(means)
        }
        winner = lab.tune(tunables := lab.set_of(**times), 1).winner
        for _ in range(600):
            lab.execute(tunables, 1)
            lab.device.spend(1)  # the rest of the program
        assert len(set(lab.calls[-900:])) == 3
        replaced += lab.lookup(tunables, 1).winner != winner
    assert replaced <= 1


@pytest.mark.parametrize(
    "warm_up", [[80, 300], [300, 300], [300, 300, 300], [30, 30], [900, 5, 200]]
)
def test_a_candidate_that_warms_up_over_a_few_runs_wins(warm_up):
    lab, left = Lab(), list(warm_up)
    assert lab.tune(lab.set_of(eager=5, jit=lambda: left.pop(0) if left else 1)).winner == "jit"


def test_a_race_on_a_constant_array_is_repeated_on_the_first_that_is_not():
    lab, seen = Lab(), []
    tunables = lab.set_of(TunableSet(len).with_reset(list), grouped=2)
    one_by_one = lab.candidate(
        "one by one", 0, lambda x: lab.device.spend(len(set(x)) / 1e3) or x * 2
    )
    tunables = tunables.with_(one_by_one)
    for x in ramp() * 0, ramp() * 0, ramp():
        seen.append(lab.runs(tunables, x)[-1])
    assert seen == ["one by one", "one by one", "grouped"]


def test_a_last_resort_wins_only_where_the_set_says_nothing():
    lab = Lab()
    tunables = lab.set_of(spins=1, quiet=2)
    assert lab.runs(tunables)[-1] == "spins"
    beside_torch = tunables._with(last_resorts=frozenset(["spins"]))
    assert lab.runs(beside_torch) == ["quiet"] == [lab.lookup(beside_torch).winner]


@pytest.mark.parametrize("has_index", [True, False])
def test_a_prediction_reads_a_sample_of_a_large_store_and_all_its_failures(
    has_index, cache_dir, monkeypatch
):
    from rudatune.results.prediction import predictor

    def candidates(lab):
        return lab.crossing(lab.sized("buggy", lambda size: 1, lambda size: size * (size != 1077)))

    author = SizedLab()
    author.tune_all(candidates(author), range(1000, 1100))
    if not has_index:  # as release 0.1 left it
        (cache_dir / "failures").rename(cache_dir / "other")
    monkeypatch.setattr(predictor, "RECORDS_PER_READ", 10)
    monkeypatch.setattr(predictor, "ENOUGH_KEYS", 5)
    load, counts = FileStore._load, []
    monkeypatch.setattr(FileStore, "_load", lambda *args: counts.append(1) or load(*args))
    for is_first in True, False:
        lab = SizedLab(mode="predict")
        counts.clear()
        assert lab.runs(candidates(lab), 2000) == ["large"]
        assert (len(counts) > 100) == (is_first and not has_index)


def test_the_credit_of_a_long_start_up_is_not_spent_by_many_keys_at_once():
    lab = Lab(verify=False)
    tunables = lab.set_of(TunableSet(lambda layer: layer), a=(1, abs), b=(1.5, abs))

    def step():
        started = lab.device.now
        for layer in range(30):
            lab.execute(tunables, layer)
        return lab.device.now - started

    step()
    lab.device.spend(1000)
    steps = [step() for _ in range(300)]
    assert max(steps) < 2 * min(steps)
    assert 1.005 < sum(steps) / (300 * min(steps)) < 1.025
