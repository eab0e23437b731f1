"""A verdict is as good as its evidence, and no better."""

import itertools
import random
import signal

import numpy as np
import pytest

from rudatune import Space, TunableSet
from tests.scripted import (
    Lab,
    fail,
    one_key,
    ramp,
    refuse,
    statuses,
    stored_files,
    trial_of,
)


@pytest.mark.parametrize("dtype", ["f4", "i4"])
@pytest.mark.parametrize("check", [None, lambda key, got, want: (got.result == want.result).all()])
def test_a_warm_up_on_zeros_decides_nothing_for_good(dtype, check):
    lab = Lab()
    tunables = lab.set_of(relu=(2, lambda x: np.maximum(x, 0)), identity=(1, np.copy))
    tunables = tunables.with_check(check) if check else tunables
    lab.execute(tunables, np.zeros(8, dtype))
    assert lab.execute(tunables, -ramp(8, dtype)).tolist() == [0] * 8
    assert lab.runs(tunables, ramp(8, dtype)) == ["relu"]


@pytest.mark.parametrize("victim", ["reference", "b"])
def test_an_error_from_a_signal_handler_reaches_the_caller_and_blames_nobody(victim, cache_dir):
    def on_signal(number, frame):
        raise RuntimeError("the request timed out")

    def interrupted(x):
        signal.raise_signal(signal.SIGINT)
        return x * 2

    lab, before = Lab(), signal.signal(signal.SIGINT, on_signal)
    try:
        with pytest.raises(RuntimeError, match="timed out"):
            lab.execute(lab.set_of(**{"reference": 2, "b": 1} | {victim: (1, interrupted)}))
    finally:
        signal.signal(signal.SIGINT, before)
    assert not stored_files(cache_dir)


def test_the_winner_is_checked_again_after_the_race():
    lab, runs = Lab(), itertools.count()
    tunables = lab.set_of(a=3, once=(1, lambda x: x * 2 + min(next(runs), 1)), b=2)
    decision = lab.tune(tunables)
    assert (decision.winner, statuses(decision)["once"]) == ("b", "wrong")
    assert "later run" in trial_of(decision, "once").reason


def masked(fill, where):
    def wrap(fn):
        return lambda x: np.where(where, np.asarray(fill, x.dtype), fn(x))

    return wrap


@pytest.mark.parametrize("where", [np.eye(40, dtype=bool), np.tri(40, k=20, dtype=bool)])
@pytest.mark.parametrize(
    ("dtype", "fill"),
    [("f2", -1e4), ("f4", -1e4), ("f4", 1e6), ("f4", -1e9), ("f4", 3e38), ("f8", 1e300)],
)
def test_a_mask_or_a_sentinel_does_not_loosen_the_check_of_the_rest(dtype, fill, where):
    x, wrap = np.random.default_rng(0).standard_normal((40, 40)).astype(dtype), masked(fill, where)
    lab = Lab()
    tunables = lab.set_of(
        a=(3, wrap(lambda x: x * 3)),
        b=(2, wrap(lambda x: x + x + x)),
        c=(1, wrap(lambda x: x * 3.2)),
    )
    assert statuses(lab.tune(tunables, x)) == {"a": "ok", "b": "ok", "c": "wrong"}


def by_fft(a, b):
    size = len(a) + len(b) - 1
    return np.fft.irfft(np.fft.rfft(a, size) * np.fft.rfft(b, size), size).astype(a.dtype)


def signals():
    generator = np.random.default_rng(0)
    noise, padded = generator.standard_normal(4000), np.pad(generator.random(500), 1700)
    yield noise, noise[:300]
    yield padded, np.ones(400)
    yield padded * 1e4, padded[1700:2000] * 1e4
    yield np.eye(1, 3000, 1000)[0], np.exp(-(np.linspace(-9, 9, 200) ** 2))


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("inputs", [*signals()])
def test_an_fft_convolution_agrees_with_a_direct_one_whichever_is_the_reference(inputs, dtype):
    for first, second in itertools.permutations([np.convolve, by_fft]):
        lab = Lab(store="memory")
        tunables = lab.set_of(a=(2, first), b=(1, second))
        assert lab.tune(tunables, *(each.astype(dtype) for each in inputs)).winner == "b"


@pytest.mark.parametrize("offset", [0, 100])
def test_the_rounding_errors_beside_a_spectrums_peaks_are_not_held_to_their_own_size(offset):
    x = (np.sin(np.arange(65_536) * np.pi / 64) + offset).astype("f4")
    lab = Lab()
    exact = lambda x: np.fft.fft(x.astype("f8")).astype("c8")  # noqa: E731
    assert lab.tune(lab.set_of(a=(2, np.fft.fft), b=(1, exact)), x).winner == "b"


def test_a_warning_says_when_only_the_reference_disagrees(warned):
    lab = Lab()
    lab.tune(lab.set_of(TunableSet(len, name="x"), a=(3, np.negative), b=2, c=1))
    lab.tune(lab.set_of(TunableSet(len, name="y"), a=3, b=(2, np.negative), c=(1, np.sqrt)))
    assert ["agree with one another" in message for message in warned()] == [True] * 2 + [False] * 2
    assert all("left out, so the answer is unaffected" in message for message in warned())


def test_a_check_that_returns_none_is_told_what_to_return(warned):
    lab = Lab()
    assert lab.tune(lab.set_of(a=2, b=1).with_check(lambda key, got, want: None)).winner == "a"
    assert "must return True" in warned()[0]


@pytest.mark.parametrize("broken", [refuse, fail, np.negative])
def test_when_every_guess_is_out_the_others_get_their_turn(broken):
    lab = Lab()
    tunables = lab.set_of(reference=9, guess=(1, broken), other=3)
    tunables = tunables.with_space("k", Space({"ms": [4, 2]}), lambda ms: lab.candidate("k", ms).fn)
    assert lab.tune(tunables.with_heuristic(lambda key, all: all[1:2])).winner == "k[ms=2]"
    works = lab.tune(tunables.with_heuristic(lambda key, all: all[1:3]), force=True)
    assert works.winner == "other"


def test_a_verdict_lasts_only_as_long_as_its_check_and_tolerance():
    def winner(tolerance=None, check=False):
        lab = Lab()
        base = TunableSet(one_key, tolerance=tolerance)
        base = base if check is False else base.with_check(check)
        decision = lab.tune(lab.set_of(base, exact=2, rough=(1, lambda x: x * 2.02)))
        return decision.winner, lab.tuner.stats.tunings

    assert [winner(0.1), winner(0.1), winner(), winner()] == [
        *[("rough", 1), ("rough", 0)],
        *[("exact", 1), ("exact", 0)],
    ]
    assert winner(check=lambda key, got, want: True) == ("rough", 1)
    assert winner(check=lambda key, got, want: False) == ("exact", 1)
    assert winner(check=None) == ("rough", 1)


def test_two_different_unnamed_sets_on_one_tuner_get_one_warning(warned):
    lab = Lab()
    for tunables in lab.set_of(a=2, b=1), lab.set_of(b=1, a=2, c=3), lab.set_of(a=2):
        lab.execute(tunables)
    assert not warned()
    for fn in np.sqrt, np.cos:
        lab.execute(lab.set_of(a=(2, lambda x: x), b=(1, np.copy), c=(9, lambda x, f=fn: x + 0)))
    assert ["Give each a name" in message for message in warned()] == [True]


def test_every_trial_starts_from_the_callers_random_state_and_leaves_it():
    lab, drawn = Lab(), set()

    def draws(x):
        drawn.add((random.random(), np.random.standard_normal()))

    base = TunableSet(one_key, lambda key, x: (x,)).with_reset(list)
    ends = []
    for _ in range(2):
        random.seed(1)
        np.random.seed(1)
        lab.execute(lab.set_of(base, a=(2, draws), b=(1, draws)))
        ends.append((random.random(), np.random.standard_normal()))
    assert ends[0] == ends[1] and len(drawn) == 1


def test_what_input_fn_draws_leaves_no_trace_either():
    lab = Lab()
    tunables = lab.set_of(TunableSet(one_key, lambda key, x: (np.random.rand(8),)), a=2, b=1)
    np.random.seed(1)
    lab.execute(tunables)
    assert np.random.rand() == np.random.RandomState(1).rand()
