"""`export`, `shipped` and `pin`."""

import json
import zipfile

import numpy as np
import pytest

from rudatune import LocalTuner, NotTuned, Tunable, TunableSet, configure
from rudatune.testing import FakeDevice

X = (np.ones(3),)


def timed(device, runs=None, **seconds):
    def candidate(name):
        def run(x):
            device.spend(seconds[name])
            if runs is not None:
                runs.append(name)
            return 2 * x

        return Tunable(name, run)

    tunables = TunableSet(len)
    for name in seconds:
        tunables = tunables.with_(candidate(name))
    return tunables


@pytest.fixture
def exported(tmp_path):
    """On the model "big" b wins, and on "small" c does."""
    tuner = LocalTuner("lib", "v1", store="memory")
    big, small = FakeDevice("big"), FakeDevice("small")
    tuner.tune(big, timed(big, a=3, b=1, c=2), X)
    tuner.tune(small, timed(small, a=3, b=2, c=1), X)
    tuner.export(tmp_path / "tuned.json")
    return tmp_path / "tuned.json"


def runs_of(tuner, device, **seconds):
    runs = []
    tuner.execute(device, timed(device, runs, **(seconds or {"a": 1, "b": 2, "c": 3})), X)
    return runs


@pytest.mark.parametrize("mode", ["tune", "frozen", "strict"])
def test_shipped_results_match_the_model_whatever_the_driver(exported, mode, cache_dir):
    tuner = LocalTuner("lib", "v1", shipped=exported, mode=mode)
    assert runs_of(tuner, FakeDevice("big", toolchain="newer")) == ["b"]
    assert runs_of(tuner, FakeDevice("small")) == ["c"]
    assert (tuner.stats.tunings, tuner.stats.loads) == (0, 2)
    assert list(cache_dir.iterdir()) == []


def test_another_model_follows_one_of_its_architecture(exported):
    tuner, device = LocalTuner("lib", "v1", shipped=str(exported)), FakeDevice("other")
    decision = tuner.lookup(device, timed(device, a=1, b=2, c=3), X)
    assert (decision.winner, decision.source) == ("b", "shipped")


@pytest.mark.parametrize(
    ("old", "new"),
    [('"arch": "fake"', '"arch": "sm_90"'), ('"v1"', '"v0"'), ('ware": "', 'ware": "Emulated ')],
)
def test_results_of_another_architecture_or_version_or_of_the_emulator_are_unused(
    exported, old, new
):
    exported.write_text(exported.read_text().replace(old, new))
    with pytest.raises(NotTuned):
        runs_of(LocalTuner("lib", "v1", shipped=exported, mode="strict"), FakeDevice("other"))


def test_a_shipped_winner_that_the_set_lacks_gives_way_to_the_next(exported):
    tuner = LocalTuner("lib", "v1", shipped=exported, mode="strict")
    assert runs_of(tuner, FakeDevice("big"), a=1, c=2) == ["c"]


def test_the_store_beats_the_shipped_file(exported):
    device = FakeDevice("big")
    tunables = timed(device, a=1, b=2, c=3)
    LocalTuner("lib", "v1", shipped=exported).tune(device, tunables, X, force=True)
    decision = LocalTuner("lib", "v1", shipped=exported).lookup(device, tunables, X)
    assert (decision.winner, decision.source) == ("a", "stored")


def test_a_resource_inside_an_archive_can_be_shipped(exported, tmp_path):
    with zipfile.ZipFile(tmp_path / "lib.zip", "w") as archive:
        archive.write(exported, "lib/tuned.json")
    resource = zipfile.Path(tmp_path / "lib.zip", "lib/tuned.json")
    assert runs_of(LocalTuner("lib", "v1", shipped=resource), FakeDevice("big")) == ["b"]


@pytest.mark.parametrize(
    "text", [None, "", "[]", '{"format": 2}', '{"format": 1, "decisions": [1]}']
)
def test_a_missing_or_damaged_file_is_one_warning(tmp_path, caplog, text):
    if text is not None:
        (tmp_path / "tuned.json").write_text(text)
    tuner = LocalTuner("lib", shipped=tmp_path / "tuned.json")
    for device in FakeDevice("big"), FakeDevice("small"):
        assert tuner.tune(device, timed(device, a=2, b=1), X).winner == "b"
    assert len(caplog.messages) == 1 and "tuned.json" in caplog.text


def test_an_export_holds_one_version_in_an_order_of_its_own(tmp_path):
    device, texts = FakeDevice(), []
    tunables = timed(device, a=2, b=1)
    for lengths in (1, 2, 3), (3, 1, 2):
        with configure(cache_dir=tmp_path / str(lengths)):
            LocalTuner("lib", "v0").tune(device, tunables, (np.ones(9),))
            for length in lengths:
                LocalTuner("lib", "v1").tune(device, tunables, (np.ones(length),))
            LocalTuner("lib", "v1").export(tmp_path / "new" / "tuned.json")
        texts.append((tmp_path / "new" / "tuned.json").read_text())
    assert texts[0] == texts[1]
    assert [decision["key"] for decision in json.loads(texts[0])["decisions"]] == [1, 2, 3]


def test_a_pin_takes_effect_at_once_and_outlasts_drivers_and_new_candidates():
    tuner, device, runs = LocalTuner("lib"), FakeDevice(), []
    tunables = timed(device, runs, a=1, b=2)
    tuner.execute(device, tunables, X)
    assert tuner.pin(device, tunables, X, "b").source == "pinned"
    runs.clear()
    tuner.execute(device, tunables, X)
    assert runs == ["b"]
    assert runs_of(LocalTuner("lib"), FakeDevice(toolchain="newer"), a=1, b=2, new=0.5) == ["b"]
    assert tuner.tune(device, tunables, X).winner == "b"
    assert tuner.tune(device, tunables, X, force=True).winner == "a"


def test_a_pin_needs_no_trials_and_can_be_shipped(tmp_path):
    tuner, device, runs = LocalTuner("lib", store="memory"), FakeDevice(), []
    tuner.pin(device, timed(device, runs, a=1, b=2, c=3), X, "c")
    tuner.export(tmp_path / "tuned.json")
    assert runs == []
    assert runs_of(LocalTuner("lib", shipped=tmp_path / "tuned.json"), device) == ["c"]


def test_pinning_an_unknown_name_lists_the_known():
    device = FakeDevice()
    with pytest.raises(ValueError, match="a, b"):
        LocalTuner("lib").pin(device, timed(device, a=1, b=2), X, "z")
