"""A candidate that is wrong on the trial inputs never runs for the caller."""

import ctypes

import numpy as np
import pytest

from rudatune import TunableSet
from tests.scripted import Lab, double, fail, one_key, ramp, refuse, statuses, trial_of


def verdict(reference, fast, *inputs, base=None):
    lab = Lab(store="memory")
    tunables = lab.set_of(base, reference=(2, reference), fast=(1, fast))
    decision = lab.tune(tunables, *inputs)
    assert (decision.winner == "fast") == (statuses(decision)["fast"] == "ok")
    return statuses(decision)["fast"]


def wrong_border(x):
    result = x * 2
    result[-1] += 0.01 * result.max()
    return result


@pytest.mark.parametrize(
    ("fast", "reason"),
    [
        (np.zeros_like, "result at [0] is 0.0, not 2.0"),
        (lambda x: x * np.nan, "is nan"),
        (lambda x: x[None] * 2, "has shape (1, 100000), not (100000,)"),
        (lambda x: x * np.float64(2), "has dtype float64, not float32"),
        (wrong_border, "at [99999]"),
        (lambda x: None, "is None, not an array"),
        (lambda x: (x * 2,), "is a tuple of 1"),
        (lambda x: np.multiply(x, 2, out=x), "inputs[0] at"),
    ],
)
def test_the_fastest_loses_if_it_is_wrong(fast, reason, warned):
    lab, x = Lab(), ramp(100_000) if fast is not np.zeros_like else ramp()
    tunables = lab.set_of(reference=2, fast=(1, fast))
    want = x * 2
    np.testing.assert_array_equal(lab.execute(tunables, x), want, strict=True)
    trial = trial_of(lab.lookup(tunables), "fast")
    assert (trial.status, trial.seconds) == ("wrong", None)
    assert trial.reason.startswith(("result", "inputs[0]"))
    assert [reason in message for message in warned()] == [True]


def writes(stop):
    def run(x, out):
        out[:stop] = 2 * x[:stop]

    return run


@pytest.mark.parametrize("out", [np.zeros(8), np.full(8, np.nan), 2.0 * ramp(8, float)])
def test_writing_half_of_out_is_wrong_even_if_out_held_the_answer(out):
    assert verdict(writes(8), writes(4), ramp(8, float), out) == "wrong"


@pytest.mark.parametrize("size", [16, 1000, 100_000, 1_000_000])
def test_a_half_filled_empty_is_wrong_though_its_memory_held_a_right_result(size):
    def half(x):
        result = np.empty_like(x)
        np.multiply(x[: size // 2], 2, out=result[: size // 2])
        return result

    lab = Lab()
    decision = lab.tune(lab.set_of(a=3, b=2, half=(1, half)), ramp(size))
    assert statuses(decision) == {"a": "ok", "b": "ok", "half": "wrong"}


@pytest.mark.parametrize(
    ("element", "place"), [(16, "past the end"), (-1, "before"), (1, "between")]
)
def test_a_stray_write_is_wrong_and_misses_the_callers_memory(element, place):
    def stray(x, out):
        writes(8)(x, out)
        ctypes.memset(out.ctypes.data + 4 * element, 0, 4)

    lab, memory = Lab(), np.ones(40, np.float32)
    tunables = lab.set_of(a=(2, writes(8)), stray=(1, stray))
    lab.execute(tunables, ramp(), memory[4:20:2])
    assert place in trial_of(lab.lookup(tunables), "stray").reason
    assert (memory != 1).sum() == 8


def test_a_long_float32_sum_passes_in_any_order_and_fails_without_one_block():
    generator = np.random.default_rng(0)
    a, b = generator.standard_normal((2, 8, 65_536), np.float32)

    def one_by_one(a, b):
        return np.cumsum(a[:, None] * b, axis=2, dtype=np.float32)[..., -1].copy()

    def dropped(a, b):
        return a[:, 32:] @ b[:, 32:].T

    for x, y in [(a, b), (abs(a), abs(b))]:
        assert verdict(lambda a, b: a @ b.T, one_by_one, x, y) == "ok"
        assert verdict(lambda a, b: a @ b.T, dropped, x, y) == "wrong"


def test_nan_and_infinity_pass_only_in_the_same_places():
    x = np.array([1, np.nan, np.inf, -np.inf, 5])
    assert verdict(double, lambda x: x + x, x) == "ok"
    assert verdict(double, lambda x: np.abs(x) * 2, x) == "wrong"
    assert verdict(double, lambda x: np.where(x == 5, 11, x * 2), x) == "wrong"


@pytest.mark.parametrize("scale", [1e-3, 1, 1e3])
@pytest.mark.parametrize(
    ("dtype", "passes", "fails"), [("f2", 2e-3, 5e-2), ("f4", 1e-5, 1e-3), ("f8", 1e-13, 1e-10)]
)
def test_the_tolerance_follows_the_dtype_and_the_outputs_scale(dtype, passes, fails, scale):
    x = (ramp(8, float) * scale).astype(dtype)
    assert verdict(double, lambda x: x * (2 + 2 * passes), x) == "ok"
    assert verdict(double, lambda x: x * (2 + 2 * fails), x) == "wrong"


def test_integers_must_be_equal():
    assert verdict(double, lambda x: x * 2 + (x == 1), ramp(8, int) ** 15) == "wrong"


def test_a_sets_tolerance_replaces_the_dtypes():
    rough = lambda x: x * 2.02  # noqa: E731
    assert verdict(double, rough, base=TunableSet(one_key, tolerance=0.02)) == "ok"
    assert verdict(double, rough, base=TunableSet(one_key, tolerance=0.005)) == "wrong"


@pytest.mark.parametrize(
    ("want", "alike", "unlike"),
    [
        (1.0, 1.0 + 1e-13, 1.1),
        (3, np.int64(3), 4),
        ("a", "a", "b"),
        ({"y": [ramp(), 2]}, {"y": [ramp(), 2]}, {"y": [-ramp(), 2]}),
        ({"y": 1}, {"y": 1}, {"y": 1, "z": 2}),
    ],
)
def test_results_of_any_shape_are_compared(want, alike, unlike):
    assert verdict(lambda x: want, lambda x: alike) == "ok"
    assert verdict(lambda x: want, lambda x: unlike) == "wrong"


def test_a_result_in_a_buffer_that_candidates_share_is_still_compared():
    buffer = np.empty(8, np.float32)
    assert verdict(lambda x: np.add(x, x, buffer), lambda x: np.add(x, 1, buffer)) == "wrong"


def test_scratch_is_copied_but_not_compared():
    def using(value):
        return lambda x, work: work.fill(value) or x * 2

    work = np.zeros(4)
    assert verdict(using(1), using(2), ramp(), work, base=TunableSet(one_key, scratch=[1])) == "ok"
    assert verdict(using(1), using(2), ramp(), work) == "wrong"
    assert not work.any()


def test_an_authors_check_replaces_the_comparison_and_sees_both_sides():
    seen = []

    def check(key, got, want):
        seen.append((key, got.result, want.result, got.inputs[0][0], want.inputs[0][0]))
        return got.result > 0

    def marks(value):
        return lambda x: x.fill(value) or value

    base = TunableSet(len).with_check(check)
    assert verdict(marks(1), marks(2), base=base) == "ok"
    assert verdict(marks(1), marks(-1), base=base) == "wrong"
    assert seen == [(8, 2, 1, 2, 1)] * 2 + [(8, -1, 1, -1, 1)]  # a winner is checked twice


def test_a_check_that_raises_rejects_and_none_accepts_anything():
    assert verdict(double, double, base=TunableSet(len).with_check(fail)) == "wrong"
    assert verdict(double, np.negative, base=TunableSet(len).with_check(None)) == "ok"


def short_of_memory(x):
    raise RuntimeError("DefaultCPUAllocator: can't allocate memory")


@pytest.mark.parametrize("broken", [short_of_memory, refuse])
def test_the_next_candidate_takes_the_place_of_a_reference_that_cannot_run(broken):
    lab = Lab()
    tunables = lab.set_of(first=(1, broken), second=3, wrong=(1, np.negative), third=2)
    decision = lab.tune(tunables.with_heuristic(lambda key, tunables: tunables[::-1]))
    assert (decision.winner, statuses(decision)["wrong"]) == ("third", "wrong")
