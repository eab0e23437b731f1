"""Other keys' results make a tuning smaller."""

from rudatune import Space, TunableSet, Unsupported
from tests.scripted import statuses
from tests.tuner.sized import SIZES, SizedLab, key_of, same


def crowded(lab, *more):
    others = [lab.sized(f"other{n}", lambda size, n=n: 6 + n) for n in range(6)]
    return lab.crossing(*others, *more)


def trained(*more):
    lab = SizedLab()
    tunables = crowded(lab, *(make(lab) for make in more))
    lab.tune_all(tunables)
    return lab, tunables


def test_only_the_shortlist_races_beside_the_reference_and_the_result_is_final():
    lab, tunables = trained()
    decision = lab.tune(tunables, 5000, shortlist=1)
    assert (list(statuses(decision)), decision.finished) == (["reference", "large"], True)
    restarted = SizedLab()
    assert restarted.runs(crowded(restarted), 5000) == ["large"]


def test_a_shortlist_covers_both_sides_of_a_crossing_before_a_copy_of_one():
    lab, tunables = trained(
        lambda lab: lab.sized("small too", lambda size: 2.1 if size < 700 else 5.1),
        lambda lab: lab.sized("large too", lambda size: 5.1 if size < 700 else 2.1),
    )
    assert set(statuses(lab.tune(tunables, 690, shortlist=2))) == {"reference", "small", "large"}


def test_the_first_key_and_keys_unlike_those_seen_race_everything():
    lab = SizedLab(shortlist=1)
    tunables = crowded(lab)
    counts = [len(lab.tune(tunables, size).trials) for size in (1000, 1100, 10**6, 1050)]
    assert counts == [9, 2, 9, 2]


def test_keys_that_drift_away_do_not_just_confirm_the_first_winner():
    lab = SizedLab(shortlist=1)
    assert lab.tune_all(crowded(lab), SIZES)[-1].winner == "large"


def test_a_refusal_gives_up_its_place():
    def even_only(size):
        if size % 2:
            raise Unsupported("it is odd")
        return size

    lab, tunables = trained(lambda lab: lab.sized("picky", lambda size: 1, even_only))
    tried = statuses(lab.tune(tunables, 5001, shortlist=1))
    assert tried == {"reference": "ok", "picky": "unsupported", "large": "ok"}


def test_if_nothing_on_the_shortlist_works_the_others_get_their_turn():
    def even_only(size):
        if size % 2:
            raise Unsupported("it is odd")
        return size

    lab, tunables = SizedLab(), TunableSet(key_of)
    for n in range(6):
        tunables = tunables.with_(lab.sized(f"c{n}", lambda size, n=n: 1 + n, even_only))
    lab.tune_all(tunables := tunables.with_(lab.sized("general", lambda size: 9)))
    assert lab.tune(tunables, 5001, shortlist=1).winner == "general"


def test_tune_with_no_shortlist_races_the_rest():
    lab, tunables = trained()
    lab.tune(tunables, 5000, shortlist=1)
    assert len(lab.tune(tunables, 5000).trials) == 9
    lab.calls.clear()
    lab.tune(tunables, 5000)
    assert not lab.calls


def test_a_new_candidate_races_the_winner_of_a_shortlist_and_no_others():
    lab, tunables = trained()
    lab.tune(tunables, 5000, shortlist=1)
    later = SizedLab(shortlist=1)
    ran = later.runs(crowded(later, later.candidate("new", 1, same)), 5000)
    assert (set(ran), ran[-1]) == ({"reference", "large", "new"}, "new")


def test_a_search_starts_from_the_neighbours_winners():
    lab = SizedLab()

    def make(a, b):
        return lab.sized("any", lambda size: 1 + abs(a - 17) + abs(b - 23)).fn

    tunables = TunableSet(key_of).with_space("k", Space({"a": range(40), "b": range(40)}), make)
    first = lab.tune(tunables, 1000, max_trials=60)
    second = lab.tune(tunables, 1500, max_trials=4)
    assert (second.winner, len(second.trials)) == (first.winner, 4)
    assert len(lab.tune(tunables, 1200, shortlist=2).trials) == 3
