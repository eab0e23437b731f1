"""Which configurations of a space are tried, through the public API."""

import pytest

from rudatune import Space, TunableSet, Unsupported
from tests.scripted import MS, Lab, one_key, statuses

GRID = Space({"x": range(30), "y": range(30), "z": range(4)})


def bowl(x, y, z=0):
    return 1 + 0.05 * ((x - 21) ** 2 + (y - 8) ** 2) + z


def searched(lab, space=GRID, cost=bowl, base=None, name="k", **options):
    def make(**config):
        def run(x):
            lab.calls.append(tuple(config.values()))
            lab.device.spend(cost(**config) * MS)
            return x * 2

        return run

    return (base or TunableSet(one_key)).with_space(name, space, make, **options)


def tried(lab):
    return list(dict.fromkeys(lab.calls))


def test_a_space_within_max_trials_is_tried_whole():
    lab = Lab()
    decision = lab.tune(searched(lab, Space({"x": [20, 21, 22], "y": [7, 8]})))
    assert len(decision.trials) == 6
    assert decision.winner == "k[x=21,y=8]"


def test_max_trials_none_tries_all():
    lab = Lab()
    space = Space({"x": range(15, 26), "y": range(11)})
    assert len(lab.tune(searched(lab, space), max_trials=None).trials) == 121


@pytest.mark.parametrize("seed", range(3))
def test_a_search_finds_the_best_of_3600_in_100_trials(seed):
    lab = Lab(seed=seed)
    decision = lab.tune(searched(lab))
    assert len(decision.trials) == len(tried(lab)) == 100
    assert decision.winner == "k[x=21,y=8,z=0]"
    assert decision.finished


def test_a_seed_repeats_a_search_whatever_the_workers():
    def order(**settings):
        lab = Lab(store="memory", max_trials=30, **settings)
        lab.tune(searched(lab, prepare=lambda key, **config: None))
        return lab.calls

    assert order(seed=1, workers=1) == order(seed=1, workers=4) != order(seed=2, workers=1)


def test_a_search_starts_from_the_heuristics_guesses_and_keeps_to_its_choice():
    def heuristic(key, tunables):
        return sorted((t for t in tunables if t.meta["z"] == 3), key=lambda t: -t.meta["x"])

    lab = Lab()
    lab.tune(searched(lab).with_heuristic(heuristic), max_trials=40)
    assert tried(lab)[:4] == [(0, 0, 0), (29, 0, 3), (29, 1, 3), (29, 2, 3)]
    assert {z for _, _, z in tried(lab)[1:]} == {3}
    assert len({x for x, _, _ in tried(lab)}) > 5


def test_a_search_learns_to_keep_away_from_failures():
    def cost(x, y, z):
        if y >= 12:  # 60% of the space
            raise Unsupported("too large")
        return bowl(x, y, z)

    lab = Lab()
    decision = lab.tune(searched(lab, cost=cost))
    assert sum(y >= 12 for _, y, _ in tried(lab)[20:]) < 0.35 * 80
    assert decision.winner == "k[x=21,y=8,z=0]"


def test_a_search_ends_with_a_race_among_the_best():
    lab = Lab()
    lab.tune(searched(lab, cost=lambda x, y, z: 1 + bowl(x, y, z) / 1000))
    raced = [config for config in tried(lab) if lab.calls.count(config) > 2]
    assert 2 <= len(raced) <= 16


def test_a_search_stops_at_the_budget_and_carries_on_in_another_process():
    first = Lab()
    cut = first.tune(searched(first), budget=0.6)
    assert not cut.finished
    assert 2 < len(cut.trials) < 60

    second = Lab()
    decision = second.tune(searched(second))
    assert decision.finished
    assert len(decision.trials) == 100
    assert len(set(first.calls) & set(second.calls)) <= 6  # the reference and the leaders
    assert decision.winner == "k[x=21,y=8,z=0]"


def test_a_larger_max_trials_widens_a_finished_search():
    lab = Lab()
    tunables = searched(lab)
    assert len(lab.tune(tunables, max_trials=12).trials) == 12
    assert len(lab.tune(tunables).trials) == 12
    assert len(lab.tune(tunables, max_trials=30).trials) == 30


def test_plain_candidates_are_all_tried_and_do_not_count_as_configurations():
    lab = Lab(max_trials=3)
    tunables = lab.set_of(searched(lab, base=lab.set_of(first=50)), last=0.5)
    decision = lab.tune(tunables)
    assert len(decision.trials) == 5
    assert decision.winner == "last"


def test_a_small_space_is_not_lost_beside_a_large_one():
    lab = Lab()
    small = Space.of([{"w": "a"}, {"w": "b"}, {"w": "c", "x": 1}])
    tunables = searched(lab, small, lambda w, x=0: 0.5 if x else 90, searched(lab), "small")
    decision = lab.tune(tunables, max_trials=30)
    assert decision.winner == "small[w=c,x=1]"
    assert len(decision.trials) == 30


def test_listed_spaces_with_axes_of_any_kind_are_searched_together():
    lab = Lab()
    configs = [{"tile": (m, n), "flag": m > n} for m in range(12) for n in range(12)]
    tunables = searched(lab, Space.of(configs), lambda tile, flag: 1 + sum(tile))
    tunables = searched(lab, base=tunables, name="grid")
    assert set(statuses(lab.tune(tunables, max_trials=40)).values()) == {"ok"}
    assert len(tried(lab)) == 40


def test_a_million_configurations_cost_little_until_they_are_searched():
    asked = []
    space = Space(dict.fromkeys("abcdef", range(10)), where=lambda **c: not asked.append(c))
    lab = Lab(mode="off")
    tunables = searched(lab, space, lambda **config: 1)
    assert lab.lookup(tunables) is None
    assert lab.runs(tunables) == [(0,) * 6]
    assert len(asked) < 1000


def test_a_million_configurations_are_searched_and_only_those_tried_are_made():
    lab = Lab(max_trials=60)
    space = Space(dict.fromkeys("abcdef", range(10)))
    tunables = searched(lab, space, lambda **config: 1 + sum(abs(v - 6) for v in config.values()))
    decision = lab.tune(tunables)
    assert len(tunables._spec.members["k"]._made) == 60
    assert min(trial.seconds for trial in decision.trials) <= 6 * MS  # by chance: about 8


def test_a_where_that_leaves_nothing_is_a_clear_error():
    lab = Lab()
    empty = Space({"x": [1, 2], "y": [3]}, where=lambda x, y: x > y)
    for base in (None, lab.set_of(plain=1)):
        with pytest.raises(ValueError, match="`where` rejects all 2 configurations"):
            lab.execute(searched(lab, empty, base=base))


def test_a_heuristic_orders_the_trials_and_omits_all_but_the_reference():
    lab = Lab()
    tunables = lab.set_of(reference=4, a=3, b=2, omitted=1).with_heuristic(
        lambda key, tunables: [tunables[2], tunables[1]]
    )
    assert lab.tune(tunables).winner == "b"
    assert tried(lab) == ["reference", "b", "a"]


def test_a_heuristic_that_chooses_nothing_leaves_the_reference():
    lab = Lab()
    tunables = lab.set_of(reference=4, a=3).with_heuristic(lambda key, tunables: [])
    assert statuses(lab.tune(tunables)) == {"reference": "ok"}


@pytest.mark.parametrize("choice", [None, ["a"], "a"])
def test_a_heuristic_must_return_tunables(choice):
    lab = Lab()
    with pytest.raises(TypeError, match="a heuristic returns"):
        lab.tune(lab.set_of(a=1).with_heuristic(lambda key, tunables: choice))
