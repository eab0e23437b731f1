import enum

import attrs
import pytest

from rudatune import Space, Tunable, TunableSet
from tests.scripted import Lab, double, one_key, statuses

EMPTY = TunableSet(one_key)
ONE = EMPTY.with_(Tunable("a", double))
TILES = Space({"tile": [32, 64], "stages": [2]})


def make(**config):
    return double


def test_each_with_returns_a_new_set_and_leaves_the_old():
    derived = [
        ONE.with_(Tunable("b", double)),
        ONE.with_space("k", TILES, make),
        ONE.with_heuristic(lambda key, tunables: 1 / 0),
        ONE.with_check(None),
        ONE.with_reset(lambda: 1 / 0),
    ]
    assert ONE not in derived
    assert statuses(Lab().tune(ONE)) == {"a": "ok"}


def test_a_tunable_is_frozen_with_a_meta_of_its_own():
    meta = {"tile": 1}
    tunable = Tunable("a", double, meta=meta)
    meta["tile"] = 2
    assert (tunable.meta, Tunable("b", double).meta) == ({"tile": 1}, {})
    with pytest.raises(attrs.exceptions.FrozenInstanceError):
        tunable.name = "b"


def test_a_space_gives_named_candidates_and_makes_only_those_that_run():
    made, seen = [], []

    def heuristic(key, tunables):
        seen.extend((tunable.name, tunable.meta) for tunable in tunables)
        assert (len(tunables), tunables[-1], tunables[1:2]) == (3, tunables[2], [tunables[1]])
        return tunables[2:]

    tunables = ONE.with_space("k", TILES, lambda **config: made.append(config) or double)
    Lab().execute(tunables.with_heuristic(heuristic))
    assert seen == [
        ("a", {}),
        ("k[tile=32,stages=2]", {"tile": 32, "stages": 2}),
        ("k[tile=64,stages=2]", {"tile": 64, "stages": 2}),
    ]
    assert made == [{"tile": 64, "stages": 2}]


class Order(enum.Enum):
    ROWS = 1


def test_a_configuration_with_any_values_is_found_again_by_its_name():
    space = Space({"tile": [(8, 8), "a,b=[c]"], "order": [Order.ROWS], "f": [abs], "x": [None]})

    def run(lab):
        tunables = EMPTY.with_space("k", space, lambda tile, **_: lab.candidate("k", len(tile)).fn)
        assert lab.tune(tunables).winner == "k[tile=(8, 8),order=ROWS,f=abs,x=None]"
        return lab.tuner.stats.tunings

    assert [run(Lab()), run(Lab())] == [1, 0]


@pytest.mark.parametrize(
    "build",
    [
        lambda: ONE.with_(Tunable("a", abs)),
        lambda: ONE.with_space("k", TILES, make).with_space("k", TILES, make),
        lambda: ONE.with_space("k", TILES, make).with_(Tunable("k[tile=32,stages=2]", abs)),
        lambda: ONE.with_(Tunable("k[tile=32,stages=2]", abs)).with_space("k", TILES, make),
    ],
)
def test_a_repeated_name_is_a_value_error(build):
    with pytest.raises(ValueError, match="already has a candidate named"):
        build()


@pytest.mark.parametrize(
    ("build", "error", "words"),
    [
        (lambda: Tunable(double, "a"), TypeError, "name must be a string"),
        (lambda: Tunable("", double), ValueError, "must not be empty"),
        (lambda: Tunable("a", 3), TypeError, "must be callable"),
        (lambda: TunableSet(None), TypeError, "key_fn"),
        (lambda: TunableSet(len, read_only=0), TypeError, "read_only lists positions"),
        (lambda: TunableSet(len, read_only=[0], scratch=[0]), ValueError, "both"),
        (lambda: TunableSet(len, tolerance=-1), ValueError, "tolerance"),
        (lambda: EMPTY.with_(double), TypeError, "takes a Tunable"),
        (lambda: EMPTY.with_space("k", {"a": [1]}, make), TypeError, "takes a Space"),
    ],
)
def test_a_bad_argument_is_refused_with_the_cause(build, error, words):
    with pytest.raises(error, match=words):
        build()
