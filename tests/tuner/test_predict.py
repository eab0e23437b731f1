"""The mode `predict` answers an unseen key from the others, and never runs a trial."""

import os

import numpy as np
import pytest

from rudatune import NotTuned, TunableSet, Unsupported, configure
from rudatune.cli.program import main
from rudatune.store.files import FileStore
from rudatune.testing import FakeDevice
from tests.scripted import fail, stored_files
from tests.tuner.sized import SIZES, SizedLab, key_of, same


def trained(*more, **settings):
    lab = SizedLab(mode="predict", **settings)
    tunables = lab.crossing(*(make(lab) for make in more))
    lab.tune_all(tunables)
    return lab, tunables


def fastest(fn):
    return lambda lab: lab.sized("fastest", lambda size: 1, fn)


def test_an_unseen_key_runs_its_neighbours_winner_once_and_nothing_is_stored(cache_dir):
    lab, tunables = trained()
    assert (lab.runs(tunables, 50), lab.runs(tunables, 5000)) == (["small"], ["large"])
    decision = lab.lookup(tunables, 5000)
    assert (decision.winner, decision.source, decision.trials) == ("large", "predicted", ())
    assert lab.lookup(tunables, 64).source == "tuned"
    assert lab.tuner.stats.tunings == len(stored_files(cache_dir)) == len(SIZES)


def test_the_repeats_of_a_predicted_key_are_hits(monkeypatch):
    lab, tunables = trained()
    lab.execute(tunables, 5000)
    monkeypatch.setattr(lab.tuner, "_miss", None)
    assert lab.runs(tunables, 5000) == ["large"]


def test_a_new_process_reads_the_store_once(monkeypatch):
    trained()
    scans, records = [], FileStore.records
    monkeypatch.setattr(FileStore, "records", lambda *args: scans.append(1) or records(*args))
    lab = SizedLab(mode="predict")
    tunables = lab.crossing()
    assert [lab.runs(tunables, size) for size in (50, 60, 5000)] == [["small"]] * 2 + [["large"]]
    assert len(scans) == 1


@pytest.mark.parametrize("inputs", [(2**14 * 5,), (2,), (-4096,), (4096, "extra")])
def test_a_key_far_from_all_others_runs_untuned(inputs):
    lab, tunables = trained()
    assert lab.runs(tunables, *inputs) == ["reference"]
    assert lab.lookup(tunables, *inputs) is None


def test_a_key_in_a_wide_gap_between_others_runs_untuned():
    lab = SizedLab(mode="predict")
    lab.tune_all(tunables := lab.crossing(), [16, 2**20])
    assert (lab.runs(tunables, 60), lab.runs(tunables, 4096)) == (["small"], ["reference"])


def test_a_kind_that_was_never_seen_runs_untuned():
    lab = SizedLab(mode="predict")
    lab.tune_all(tunables := lab.crossing(), SIZES, "float32")
    assert lab.runs(tunables, 50, "float32") == ["small"]
    assert lab.runs(tunables, 50, "int8") == ["reference"]


@pytest.mark.parametrize("trouble", [lambda size: -1, fail])
def test_a_candidate_that_was_ever_wrong_or_failed_is_never_predicted(trouble):
    candidate = fastest(lambda size: trouble(size) if size == 16 else size)
    lab, tunables = trained(candidate)
    restarted = SizedLab(mode="predict")
    assert lab.runs(tunables, 4096) == ["fastest"]  # it was checked for this very key
    assert lab.runs(tunables, 5000) == ["large"]
    assert restarted.runs(restarted.crossing(candidate(restarted)), 5000) == ["large"]


def test_a_prediction_ends_when_its_candidate_turns_out_wrong_elsewhere():
    lab, tunables = trained(fastest(lambda size: -1 if size == 17 else size))
    assert lab.runs(tunables, 5000) == ["fastest"]
    lab.tune(tunables, 17)
    assert lab.runs(tunables, 5000) == ["large"]


def test_a_failure_bans_a_candidate_only_until_its_key_is_tuned_afresh():
    lab = SizedLab(mode="predict")
    tunables = lab.set_of(
        TunableSet(len), reference=(2, np.negative), finite=(1, lambda x: -np.nan_to_num(x))
    )
    lab.tune(tunables, np.ones(8))
    lab.tune(tunables, np.array([np.nan, *range(15)]))
    assert lab.runs(tunables, np.ones(12)) == ["reference"]
    lab.tune(tunables, np.ones(16), force=True)
    assert lab.runs(tunables, np.ones(12)) == ["finite"]


def test_a_candidate_that_is_new_or_edited_has_passed_nowhere():
    trained(fastest(same))
    lab = SizedLab(mode="predict")
    edited = TunableSet(key_of).with_(lab.sized("reference", lambda size: 4))
    edited = edited.with_(lab.candidate("fastest", 1, same)).with_(lab.candidate("new", 1, same))
    assert lab.runs(edited, 5000) == ["reference"]


def test_a_refusal_passes_on_to_the_next():
    def even_only(size):
        if size % 2:
            raise Unsupported("it is odd")
        return size

    lab, tunables = trained(fastest(even_only))
    assert lab.runs(tunables, 5001) == ["fastest", "large"]


def test_what_the_heuristic_leaves_out_for_a_key_is_not_predicted_for_it():
    lab = SizedLab(mode="predict")
    tunables = lab.crossing().with_heuristic(lambda key, every: every[: 2 if key[0] % 2 else 3])
    lab.tune_all(tunables)
    assert (lab.runs(tunables, 5000), lab.runs(tunables, 5001)) == (["large"], ["reference"])


def test_other_hardware_other_sets_and_cleared_results_predict_nothing():
    lab, tunables = trained()
    other = SizedLab(device=FakeDevice("other"), mode="predict")
    assert other.runs(other.crossing(), 5000) == ["reference"]
    assert lab.runs(lab.crossing(base=TunableSet(key_of, name="other")), 5000) == ["reference"]
    assert lab.runs(tunables, 5000) == ["large"]
    lab.tuner.clear()
    assert lab.runs(tunables, 5000) == ["reference"]


@pytest.mark.parametrize("way", ["argument", "configure", "environment", "both"])
def test_shipped_files_answer_and_predict_however_they_are_named(way, tmp_path, monkeypatch):
    files = [tmp_path / "small.json", tmp_path / "large.json"]
    for file, size in zip(files, (64, 50_000), strict=True):
        author = SizedLab(store="memory")
        author.tune(author.crossing(), size)
        author.tuner.export(file)
    if way == "environment":
        monkeypatch.setenv("RUDATUNE_SHIPPED", os.pathsep.join(map(str, files)))
    lab = SizedLab(mode="predict", shipped={"argument": files, "both": files[0]}.get(way))
    tunables = lab.crossing()
    with configure(**{"configure": {"shipped": files}, "both": {"shipped": files[1]}}.get(way, {})):
        assert lab.lookup(tunables, 64).source == "shipped"
        assert (lab.runs(tunables, 100), lab.runs(tunables, 70_000)) == (["small"], ["large"])


def test_a_strict_miss_says_what_is_near():
    trained()
    for lab, size, words in [
        (SizedLab(mode="strict"), 5000, r"nearest tuned keys.*: \(4096,\) \(large\); \(8192,\)"),
        (SizedLab(mode="strict", device=FakeDevice("other")), 64, "same key is tuned on fake"),
        (SizedLab("lab", "2", mode="strict"), 64, "same key is tuned for version ''"),
    ]:
        with pytest.raises(NotTuned, match=words):
            lab.execute(lab.crossing(), size)


def test_show_and_the_report_say_how_well_the_keys_predict_one_another(capsys, tmp_path):
    lab = SizedLab()
    lab.tune_all(lab.crossing(), [100, 150, 200, 300, 3000, 4000, 5000, 2**30])
    words = (
        "7 of 7 keys are within 10% of their best, and the mean is 1.00x (the reference 2.00x). "
        "1 more would run untuned."
    )
    assert main(["show"]) == main(["report", str(tmp_path / "report.html")]) == 0
    assert words in " ".join(capsys.readouterr().out.split())
    assert words in (tmp_path / "report.html").read_text()
