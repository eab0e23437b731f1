"""The search's policy, on made-up spaces whose best configuration is known."""

import itertools
import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rudatune.tuning.select import search as search_module
from rudatune.tuning.select.search import Axis, Search
from rudatune.tuning.select.surrogate import NOISE, Surrogate, fit_weights


class Landscape:
    """The product of `axes`, filtered by `where`. `cost(*values)` gives `None` for a failure."""

    def __init__(self, axes, cost, where=lambda *values: True):
        axes = [list(axis) for axis in axes]
        rows = itertools.product(*(enumerate(axis) for axis in axes))
        rows = [row for row in rows if where(*(value for _, value in row))]
        self.configs = [tuple(value for _, value in row) for row in rows]
        self.cost = cost
        self.axes = [
            Axis(
                np.array([row[number][0] for row in rows]),
                [None if isinstance(value, str) else value for value in axis],
            )
            for number, axis in enumerate(axes)
        ]

    def explore(self, trials, seed=0, width=1, first=()):
        """The configurations tried, in order."""
        search, tried = Search(len(self.configs), self.axes, seed), []
        batch = [self.configs.index(config) for config in first] or search.suggest(width)
        while batch:
            for point in batch:
                tried.append(self.configs[point])
                search.observe(point, self.cost(*tried[-1]))
            batch = search.suggest(min(width, trials - len(tried)))
        return tried


def bowl(a, b, c):
    """Its bottom is at no power of two, and at no edge."""
    return 1 + ((a - 37) / 30) ** 2 + ((b - 11) / 10) ** 2 + ((c - 5) / 8) ** 2


BOWL = Landscape([range(1, 49), range(1, 17), range(1, 13)], bowl)


@pytest.mark.parametrize("width", [1, 8])
@pytest.mark.parametrize("seed", range(3))
def test_a_hundred_trials_reach_the_bottom_of_a_bowl_of_nine_thousand(seed, width):
    assert min(bowl(*config) for config in BOWL.explore(100, seed, width)) < 1.01


def test_a_seed_gives_the_same_trials_and_another_gives_others():
    assert BOWL.explore(30, seed=1) == BOWL.explore(30, seed=1) != BOWL.explore(30, seed=2)


def test_the_unit_of_time_and_the_size_of_an_outlier_change_nothing():
    def distorted(*config):
        return bowl(*config) * (1e-6 if bowl(*config) < 2 else 1e3)

    other = Landscape([range(1, 49), range(1, 17), range(1, 13)], distorted)
    assert other.explore(40) == BOWL.explore(40)


def test_failures_teach_it_where_not_to_look():
    def cost(a, b, c):
        return None if a * b > 150 else bowl(a, b, c)

    space = Landscape([range(1, 49), range(1, 17), range(1, 13)], cost)
    share = np.mean([cost(*config) is None for config in space.configs])
    later = [config for seed in range(3) for config in space.explore(80, seed)[20:]]
    assert np.mean([cost(*config) is None for config in later]) < share / 2


@pytest.mark.parametrize("seed", range(3))
def test_a_long_flat_axis_does_not_hide_a_better_method(seed):
    def cost(method, block, tile):
        if tile == 9:  # only here is "d" any good
            return {"a": 1.1, "d": 1.0}.get(method, 1.5) + block * 1e-5
        return {"a": 1.2, "d": 3.0}.get(method, 2.0) + (9 - tile) / 10 + block * 1e-5

    space = Landscape(["abcd", range(100, 160), range(10)], cost)
    tried = space.explore(45, seed, first=[("a", 130, 9)])
    assert min(cost(*config) for config in tried) < 1.05


@pytest.mark.parametrize("seed", range(3))
def test_it_climbs_where_no_two_configurations_differ_on_one_axis_alone(seed):
    space = Landscape(
        [range(1, 49), range(1, 17), range(1, 13)],
        bowl,
        lambda *config: sum(config) % 48 == 0,
    )
    best = min(bowl(*config) for config in space.configs)
    assert min(bowl(*config) for config in space.explore(len(space.configs) // 4, seed)) == best


def test_a_long_search_outgrows_the_model_and_still_repeats_nothing(monkeypatch):
    monkeypatch.setattr(search_module, "MAX_MODELLED", 20)
    monkeypatch.setattr(search_module, "SAMPLED_POINTS", 30)
    monkeypatch.setattr(search_module, "MAX_NEIGHBOURS", 8)
    assert len(set(BOWL.explore(150))) == 150


@settings(max_examples=40)
@given(
    axes=st.lists(
        st.lists(
            st.sampled_from([0, 1, 2, 3, 48, 64, -8, 0.5, 2**70, "x", "y"]),
            min_size=1,
            max_size=4,
            unique=True,
        ),
        min_size=1,
        max_size=3,
    ),
    times=st.lists(st.sampled_from([None, 0.0, 1.0, 2.0, 1e-9, 1e9]), min_size=1, max_size=7),
    width=st.integers(1, 9),
)
def test_every_configuration_is_suggested_exactly_once_whatever_the_times(axes, times, width):
    cycle = itertools.cycle(times)
    space = Landscape(axes, lambda *config: next(cycle))
    with np.errstate(all="raise", under="ignore"):
        tried = space.explore(100, width=width)
    assert sorted(map(repr, tried)) == sorted(map(repr, space.configs))


def covariance(features, weights):
    gaps = np.abs(features[:, :, None] - features[:, None, :]).clip(0, 1)
    return np.exp(-np.tensordot(weights, gaps, 1).astype(float))


def test_the_model_updated_in_place_equals_a_gaussian_process_solved_at_once():
    rng = np.random.default_rng(0)
    features, weights = rng.random((3, 40), np.float32), np.float32([2, 1, 0.5])
    taken, scores = [3, 17, 8, 35, 22], rng.standard_normal(5, np.float32)
    model = Surrogate(features[:, :20], weights, capacity=5)
    for point in taken:
        if point == 35:
            model.add_points(features[:, 20:])
        model.take(point)

    full = covariance(features, weights)
    solved = np.linalg.solve(full[np.ix_(taken, taken)] + NOISE * np.eye(5), full[taken])
    np.testing.assert_allclose(model.mean(scores), scores @ solved, atol=1e-4)
    np.testing.assert_allclose(model.variance, 1 - (solved * full[taken]).sum(0), atol=1e-4)


def test_fitting_finds_the_one_feature_that_matters():
    features, prior = np.random.default_rng(0).random((3, 60), np.float32), np.ones(3, np.float32)
    weights = fit_weights(features, math.sqrt(2) * np.sin(9 * features[1]), prior, prior)
    assert weights[1] > 4 * max(weights[0], weights[2])
