"""A cold call equals a warm call."""

import dataclasses
import gc
import random
import tracemalloc
import weakref
from typing import NamedTuple

import attrs
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rudatune import TunableSet
from rudatune.tuning.trial.copies import TrialCopies
from tests.scripted import Lab, fail, one_key, ramp, statuses

MB = 1 << 20


def peak_of(action):
    tracemalloc.start()
    try:
        action()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_a_cold_call_a_warm_call_and_one_served_from_disk_each_add_once():
    def add(x, out):
        out += x.sum()

    out, first, restarted = np.zeros(2), Lab(), Lab()
    for total, lab in [(36, first), (72, first), (108, restarted)]:
        lab.execute(lab.set_of(a=(2, add), b=(1, add)), ramp(), out)
        assert out.tolist() == [total, total]
    assert restarted.calls == ["b"]


@dataclasses.dataclass
class Data:
    array: np.ndarray


@dataclasses.dataclass(frozen=True, slots=True)
class FrozenData:
    array: np.ndarray


@attrs.define
class Attrs:
    array: np.ndarray


@attrs.frozen
class FrozenAttrs:
    array: np.ndarray


class Named(NamedTuple):
    array: np.ndarray


@pytest.mark.parametrize("holder", [Data, FrozenData, Attrs, FrozenAttrs, Named])
def test_arrays_inside_containers_are_updated_once(holder):
    def step(state):
        assert type(state["held"]) is holder
        for array in [*state["arrays"], state["held"].array]:
            array += state["rate"]
        state["steps"] += 1

    state = {"arrays": [ramp(), ramp()], "held": holder(ramp()), "rate": 2, "steps": 0}
    lab = Lab()
    lab.execute(lab.set_of(a=(2, step), b=(1, step)), state)
    for array in [*state["arrays"], state["held"].array]:
        assert array.tolist() == (ramp() + 2).tolist()
    assert (state["steps"], lab.calls[-1]) == (1, "b")


def test_other_objects_pass_through_as_they_are():
    lab, token, seen = Lab(), object(), set()
    lab.execute(lab.set_of(a=(2, lambda t: seen.add(t)), b=(1, lambda t: seen.add(t))), token)
    assert seen == {token}


def test_a_candidate_that_writes_half_and_raises_leaves_no_trace():
    def half(x):
        x[:4] = -1
        raise RuntimeError

    def whole(x):
        assert x.tolist() == ramp().tolist()
        x *= 2

    lab, x = Lab(), ramp()
    tunables = lab.set_of(a=(3, whole), half=(1, half), b=(2, whole))
    lab.execute(tunables, x)
    assert x.tolist() == (2 * ramp()).tolist()
    assert lab.lookup(tunables).winner == "b"


def test_an_array_passed_twice_and_overlapping_views_overlap_in_the_copies():
    def probe(a, same, shifted, apart):
        assert a is same
        a[2] = -1
        assert shifted[0] == -1
        assert not np.shares_memory(a, apart)

    lab, base = Lab(), ramp(16)
    view = base[:6]
    decision = lab.tune(lab.set_of(a=(2, probe), b=(1, probe)), view, view, base[2:8], base[8:])
    assert set(statuses(decision).values()) == {"ok"}
    assert base.tolist() == ramp(16).tolist()


@given(
    st.lists(st.slices(6), min_size=3, max_size=3),
    st.permutations(range(3)),
    st.sampled_from(["i1", "f2", "f4", ">f8", "c16"]),
    st.integers(0, 7),
)
def test_a_copy_has_the_strides_alignment_and_values_of_any_view(slices, axes, dtype, offset):
    memory = np.zeros(216 * np.dtype(dtype).itemsize + offset, np.uint8)[offset:].view(dtype)
    memory[:] = np.arange(216) % 100
    view = memory.reshape(6, 6, 6)[tuple(slices)].transpose(axes)
    (copy,) = TrialCopies((view,), (), None).fresh()
    np.testing.assert_array_equal(copy, view, strict=True)
    assert copy.strides == view.strides
    assert not np.shares_memory(copy, memory)
    assert not view.size or copy.ctypes.data % 256 == view.ctypes.data % 256


@pytest.mark.parametrize(
    "array",
    [
        np.broadcast_to(ramp(), (3, 8)),
        np.array(3.0),
        np.empty((0, 3)),
        np.array([1, "a", None], object),
        np.ma.masked_array([1.0, 2.0], [0, 1]),
        np.array([(1, 2.0)], "i4,f8"),
        np.array(["a", "bc"]),
        np.array(["a", "b" * 40], np.dtypes.StringDType()),
        np.array(["2020-01-01", "NaT"], "datetime64[D]"),
        np.array([True, False]),
    ],
    ids=lambda array: f"{array.dtype}{array.shape}",
)
def test_unusual_arrays_tune(array):
    lab = Lab()
    decision = lab.tune(lab.set_of(a=(2, lambda x: x.copy()), b=(1, lambda x: x.copy())), array)
    assert decision.winner == "b"


def test_tensors_are_copied_like_arrays():
    torch = pytest.importorskip("torch")

    def add(x, out):
        assert x.stride() == (1, 3)
        return out.add_(x)

    x, out, lab = torch.arange(6.0).reshape(2, 3).T.bfloat16(), torch.ones(3, 2), Lab()
    tunables = lab.set_of(a=(3, add), b=(2, add), wrong=(1, lambda x, out: out.sub_(x)))
    assert lab.execute(tunables, x, out) is out
    assert torch.equal(out, x.float() + 1)
    assert lab.calls[-1] == "b"


def test_a_generator_ends_the_same_cold_and_warm_and_no_global_state_is_drawn_from():
    def noisy(x, generator):
        return x + generator.random(8)

    lab, ends = Lab(), []
    tunables = lab.set_of(a=(2, noisy), b=(1, noisy))
    before = random.getstate(), np.random.get_state()[1].tolist(), np.random.get_state()[2]
    for _ in range(2):
        generator = np.random.default_rng(1)
        ends.append((lab.execute(tunables, np.zeros(8), generator).tolist(), generator.random()))
    assert ends[0] == ends[1]
    assert lab.calls[-1] == "b"
    assert before == (
        random.getstate(),
        np.random.get_state()[1].tolist(),
        np.random.get_state()[2],
    )


def test_a_read_only_input_is_not_copied():
    def head(x, out):
        out[:] = x[:256]

    lab, x, out = Lab(), np.ones(16 * MB, np.float32), np.zeros(256, np.float32)
    tunables = lab.set_of(TunableSet(one_key, read_only=[0]), a=(2, head), b=(1, head))
    assert peak_of(lambda: lab.execute(tunables, x, out)) < 8 * MB
    assert out.all()


def test_peak_memory_does_not_grow_with_the_candidates():
    x = ramp(MB)

    def peak(count):
        lab = Lab(store="memory")
        return peak_of(lambda: lab.execute(lab.set_of(**{f"c{n}": 1 + n for n in range(count)}), x))

    assert peak(20) < 1.2 * peak(2)


@pytest.mark.parametrize("settings", [{}, {"cold_cache": True}])
@pytest.mark.parametrize("values", [ramp, lambda: np.zeros(8)])
def test_no_input_or_copy_outlives_the_call_with_the_collector_off(values, settings):
    lab, seen = Lab(**settings), []

    def watched(fn):
        def run(x):
            seen.extend(weakref.ref(array) for array in (x, x.base) if array is not None)
            return fn(x)

        return run

    tunables = lab.set_of(a=(2, watched(np.sqrt)), b=(1, watched(fail)), c=(1, watched(np.sqrt)))
    tunables = tunables.with_(lab.candidate("d", 1, prepare=fail))
    gc.disable()
    try:
        lab.execute(tunables, values())
        assert seen
        assert not [array for array in seen if array() is not None]
    finally:
        gc.enable()


def test_trials_run_on_copies_of_what_input_fn_returns():
    lab, kept, sizes = Lab(), ramp(4), []

    def negate(x):
        sizes.append(x.size)
        x *= -1

    base = TunableSet(len, lambda key, x: (kept[: key // 2],))
    tunables = lab.set_of(base.with_reset(list), a=(2, negate), b=(1, negate))
    lab.execute(tunables)
    assert (set(sizes[:-3]), sizes[-3:]) == ({4}, [8] * 3)  # a check, and then the call itself
    assert kept.tolist() == [1, 2, 3, 4]


def test_a_reset_runs_untimed_before_each_trial_and_after_the_last():
    lab = Lab()

    def reset():
        lab.calls.append("reset")
        lab.device.spend(5)

    tunables = lab.set_of(a=2, b=1).with_reset(reset)
    *trials, real = lab.runs(tunables)
    assert set(trials[::2]) == {"reset"} == {trials[-1]}
    assert (set(trials[1::2]), real) == ({"a", "b"}, "b")
    assert lab.lookup(tunables).trials[1].seconds == 0.001
    assert lab.runs(tunables) == ["b"]


@pytest.mark.parametrize(
    ("base", "error", "words"),
    [
        (TunableSet(one_key, lambda key, x: x), TypeError, "must return a tuple"),
        (TunableSet(one_key, read_only=[1]), ValueError, "names input 1"),
    ],
)
def test_a_set_that_does_not_fit_its_inputs_is_a_clear_error(base, error, words):
    lab = Lab()
    with pytest.raises(error, match=words):
        lab.execute(lab.set_of(base, a=1))


def test_inputs_may_hold_themselves_but_not_nest_without_end():
    lab, ring, deep = Lab(), [ramp()], []
    ring.append(ring)
    assert lab.execute(lab.set_of(a=(2, len), b=(1, len)), ring) == 2
    for _ in range(5000):
        deep = [deep]
    with pytest.raises(ValueError, match="nested more than 100 deep"):
        lab.tune(lab.set_of(a=(1, len)), deep, force=True)
