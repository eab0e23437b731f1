import itertools

import pytest

from rudatune import Space


def test_a_space_is_the_product_of_its_axes_filtered_by_where():
    space = Space({"tile": [32, 64], "stages": (1, 2)}, lambda tile, stages: tile * stages < 128)
    assert [tuple(config.values()) for config in space] == [(32, 1), (32, 2), (64, 1)]
    assert len(space) == 3


def test_a_listed_space_keeps_its_order_and_is_not_changed_from_outside():
    configs = [{"b": 2}, {"a": 1}]
    space = Space.of(configs)
    configs[0]["b"] = next(iter(space))["b"] = 9
    assert list(space) == [{"b": 2}, {"a": 1}]


@pytest.mark.parametrize(
    ("build", "error", "words"),
    [
        (lambda: Space([{"a": 1}]), TypeError, "use Space.of"),
        (lambda: Space({"a": 3}), TypeError, "axis 'a' needs a list"),
        (lambda: Space({"a": "xy"}), TypeError, "axis 'a' needs a list"),
        (lambda: Space({"a": []}), ValueError, "no values"),
        (lambda: Space({"a": [1, 1]}), ValueError, "repeats"),
        (lambda: Space({"a": [object()]}), ValueError, "give its class a __str__"),
        (lambda: Space({"a": [1]}, where=True), TypeError, "callable"),
        (lambda: Space(dict.fromkeys("abcd", range(100))), ValueError, "at most 16,777,216"),
        (lambda: Space({"a": range(2**24)}), ValueError, "axis 'a' takes at most 1,048,576"),
        (lambda: Space({"a": itertools.count()}), ValueError, "at most 1,048,576 values"),
        (lambda: Space.of(range(2**24)), ValueError, "at most 1,048,576 configurations"),
        (lambda: Space.of([]), ValueError, "at least one"),
        (lambda: Space.of([{"a": 1}, {"a": 1}]), ValueError, "listed twice"),
        (lambda: Space.of([3]), TypeError, "must be a mapping"),
    ],
)
def test_a_bad_space_is_refused_with_the_cause(build, error, words):
    with pytest.raises(error, match=words):
        build()


def test_an_endless_list_of_configurations_is_refused(monkeypatch):
    monkeypatch.setattr("rudatune.space.MAX_LISTED", 100)
    with pytest.raises(ValueError, match="at most 100 configurations"):
        Space.of({"tile": n} for n in itertools.count())
