"""Where tuning is no option, the result of the nearest thread count answers."""

import pytest

from rudatune import LocalTuner, NotTuned, Tunable, TunableSet, configure, get_device
from tests.store.conftest import server  # noqa: F401

SET = TunableSet(int)
for count in (1, 4, 64):
    SET = SET.with_(Tunable(f"for {count}", lambda key, count=count: count))


def pin(*counts):
    tuner = LocalTuner("lib")
    for count in counts:
        with configure(threads=count):
            tuner.pin("cpu", SET, (0,), f"for {count}")
    return tuner


def answers(*counts, **settings):
    return [LocalTuner("lib", threads=n, **settings).execute("cpu", SET, (0,)) for n in counts]


@pytest.mark.parametrize("mode", ["frozen", "strict"])
def test_the_nearest_stored_count_answers(mode, warned):
    pin(1, 4, 64)
    assert answers(2, 3, 8, 20, 1000, mode=mode) == [1, 4, 4, 64, 64] and not warned()


@pytest.mark.usefixtures("server")
def test_it_is_found_on_a_server_too():
    pin(4, 64)
    assert answers(2, 48, mode="strict", cache_dir="another machine") == [4, 64]


def test_the_mode_tune_and_an_explicit_tuning_go_by_the_exact_count():
    pin(4)
    assert LocalTuner("lib", threads=3).lookup("cpu", SET, (0,)) is None
    assert LocalTuner("lib", threads=3, mode="strict").tune("cpu", SET, (0,)).source == "tuned"


def test_it_stops_answering_when_it_is_cleared_and_starts_when_it_is_stored():
    tuner = LocalTuner("lib", threads=3, mode="strict")
    for count in 4, 64:
        with pytest.raises(NotTuned):
            tuner.execute("cpu", SET, (0,))
        pin(count)
        assert tuner.execute("cpu", SET, (0,)) == count
        tuner.clear()


@pytest.mark.parametrize("model", [get_device("cpu").name, "Another CPU"])
def test_the_nearest_shipped_count_answers_in_any_mode(tmp_path, model):
    pin(1, 4, 64).export(path := tmp_path / "tuned.json")
    path.write_text(path.read_text().replace(get_device("cpu").name, model))
    assert answers(2, 3, 20, 64, shipped=path, store="memory") == [1, 4, 64, 64]


def test_of_a_stored_and_a_shipped_count_the_nearer_answers(tmp_path):
    (tuner := pin(64)).export(path := tmp_path / "tuned.json")
    tuner.clear()
    pin(4)
    assert answers(8, 48, 64, shipped=path, mode="strict") == [4, 64, 64]
