"""No candidate answers a kind of call that it has not passed on."""

import dataclasses
import gc
import json
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import rudatune
from rudatune import TunableSet, configure
from rudatune.tuner import call_policy
from rudatune.tuner.hit import signature_table
from rudatune.values.signature import atoms
from tests.scripted import Lab, double, one_key, ramp, statuses, stored_files, trial_of


def affine(x, out, scale, options):
    out[:] = (x[::-1] if options["reverse"] else x) * scale + x


def planted(fault):
    """`affine`, but wrong where `fault` of the arguments is true."""

    def run(x, out, scale, options):
        is_wrong = fault(x, out, scale, options)
        affine(x, out, scale, options)
        out[-1] += is_wrong

    return run


FAULTS = {
    "odd size": lambda x, out, scale, options: len(x) % 2,
    "remainder of 4": lambda x, out, scale, options: len(x) % 4 > 0,
    "one size": lambda x, out, scale, options: len(x) == 12,
    "stride": lambda x, out, scale, options: x.strides != (x.itemsize,),
    "reversed": lambda x, out, scale, options: x.strides[0] < 0,
    "dtype": lambda x, out, scale, options: x.dtype == "f4",
    "scalar": lambda x, out, scale, options: scale == 0.5,
    "type of scalar": lambda x, out, scale, options: type(scale) is int,
    "flag": lambda x, out, scale, options: options["reverse"],
    "overlap": lambda x, out, scale, options: np.shares_memory(x, out),
    "both": lambda x, out, scale, options: len(x) == 9 and scale == 3.0,
    "not constant": lambda x, out, scale, options: x.min() != x.max(),
    "none": lambda x, out, scale, options: False,
}
CALLS = st.tuples(
    st.sampled_from([8, 8, 16, 12, 9, 10, 7]),  # fewer than eight, so that each is checked
    st.sampled_from([1, 1, 2, -1]),
    st.sampled_from(["f8", "f8", "f4"]),
    st.sampled_from([1.0, 1.0, 0.5, 3.0, 1]),
    st.booleans(),
    st.sampled_from(["apart", "apart", "same", "shifted"]),
    st.sampled_from([1, 1, 0]),
)


def arguments(size, step, dtype, scale, reverse, overlap, slope):
    memory = 1 + slope * np.arange(2 * size + 1, dtype=dtype)
    x = memory[::step][:size]
    out = {"apart": -ramp(size, dtype), "same": x, "shifted": memory[::step][1 : size + 1]}[overlap]
    return memory, (x, out, scale, {"reverse": reverse})


def test_a_fault_that_a_signature_shows_never_reaches_the_caller():
    caught, answered = set(), set()

    @settings(max_examples=200)
    @given(
        st.sampled_from(sorted(FAULTS)),
        st.lists(CALLS, min_size=3, max_size=14),
        st.sampled_from(["tune", "adaptive"]),
    )
    def check(fault, calls, mode):
        lab = Lab(store="memory", mode=mode, overhead=20)
        tunables = lab.set_of(a=(9, affine), faulty=(1, planted(FAULTS[fault])), right=(2, affine))
        for call in [(8, 1, "f8", 1.0, False, "apart", fault != "not constant")] * 9 + calls * 2:
            (memory, inputs), (wanted_memory, wanted) = arguments(*call), arguments(*call)
            answered.add(lab.runs(tunables, *inputs)[-1])
            affine(*wanted)
            assert (inputs[1].tolist(), memory.tolist()) == (
                wanted[1].tolist(),
                wanted_memory.tolist(),
            )
        if statuses(lab.lookup(tunables, *inputs)).get("faulty") == "wrong":
            caught.add(fault)

    every_fault = [(9, 1, "f8", 3.0, True, "same", 1), (12, -1, "f4", 1, False, "apart", 1)]
    for fault in FAULTS:
        check = example(fault, [*every_fault, (8, 1, "f8", 0.5, False, "apart", 1)], "tune")(check)
    check()
    assert caught == FAULTS.keys() - {"none"} and answered == {"a", "faulty", "right"}


def by_fours(x):
    return np.concatenate([x[: len(x) // 4 * 4] * 2, x[len(x) // 4 * 4 :]])


def test_a_mismatch_is_stored_with_its_call_and_the_next_best_is_checked(warned):
    def candidates(lab):
        return lab.set_of(a=9, fours=(1, by_fours), b=2)

    lab = Lab()
    tunables = candidates(lab)
    assert lab.runs(tunables, ramp(64))[-1] == "fours"
    assert lab.execute(tunables, ramp(33)).tolist() == (2 * ramp(33)).tolist()
    assert lab.calls[-2:] == ["b", "b"] and len(warned()) == 1
    for each in lab, Lab():
        assert each.runs(candidates(each), ramp(64)) == ["b"]
    assert "(on ndarray float32[33])" in trial_of(lab.lookup(tunables), "fours").reason


def test_a_size_varies_freely_after_eight_values_with_an_odd_one_among_them():
    lab = Lab()
    tunables = lab.set_of(a=200, b=1)

    def checked(sizes):
        return [size for size in sizes if "a" in lab.runs(tunables, ramp(size))]

    assert checked(range(2, 22, 2)) == [*range(2, 22, 2)]
    assert checked([23, 25, 26]) == [23]
    assert "a" in lab.runs(tunables, ramp(54)[::2])


def test_a_scalar_that_varies_freely_stays_on_the_hit_path(monkeypatch):
    lab = Lab()
    tunables = lab.set_of(a=(2000, np.multiply), b=(1, np.multiply))
    assert all("a" in lab.runs(tunables, ramp(), rate / 8) for rate in range(8))
    monkeypatch.setattr(lab.tuner, "_miss", None)
    assert lab.runs(tunables, ramp(), 0.3) == lab.runs(tunables, ramp(), 0.7) == ["b"]


def test_another_process_repeats_no_check_and_the_store_holds_no_scalar(cache_dir):
    calls = [(ramp(size), rate, "a secret word") for size in (8, 9) for rate in (0.987, 654321)]
    for lab in Lab(), Lab():
        scale = lambda x, rate, word: x * rate  # noqa: E731
        tunables = lab.set_of(a=(200, scale), b=(1, scale))
        ran = [lab.runs(tunables, *call) for call in calls]
    assert ran == [["b"]] * 4
    text = stored_files(cache_dir)[0].read_text()
    assert not any(word in text for word in ("0.987", "654321", "secret"))


def test_a_checked_call_gives_the_same_bits_as_an_unchecked_one():
    lab = Lab()
    tunables = lab.set_of(a=(2, lambda x: x / 3), b=(1, lambda x: x * (1 / 3)))
    for size in (50, 50, 51, 51):
        assert lab.execute(tunables, ramp(size)).tolist() == (ramp(size) * (1 / 3)).tolist()


@pytest.mark.parametrize("make", [np.array, list, lambda values: {"x": np.array(values)}])
@pytest.mark.parametrize("fill", [0, 1])
def test_agreement_on_a_constant_array_holds_only_while_it_is_constant(fill, make):
    def values(x):
        return np.asarray(x["x"] if isinstance(x, dict) else x)

    for lab in Lab(), Lab():
        tunables = lab.set_of(a=(900, lambda x: values(x).max()), b=(1, lambda x: values(x)[0]))
        for _ in range(3):
            assert lab.execute(tunables, make([fill] * 100)) == fill and lab.calls[-1] == "b"
    assert lab.execute(tunables, make([fill] * 37 + [5] + [fill] * 62)) == 5


def test_arguments_that_are_constant_in_turn_are_raced_again_only_once():
    lab = Lab()
    tunables = lab.set_of(a=(2, np.add), b=(1, np.add))
    for _ in range(5):
        lab.execute(tunables, ramp(), ramp() * 0)
        lab.execute(tunables, ramp() * 0, ramp())
    assert lab.tuner.stats.tunings == 2


@dataclasses.dataclass
class Options:
    negate: bool


class Settings:
    def __init__(self, negate):
        self.options, self._negate = Options(negate), negate


@pytest.mark.parametrize(
    ("make", "read"),
    [
        (Options, lambda each: each.negate),
        (Settings, lambda each: each._negate),
        (Settings, lambda each: each.options.negate),
        (lambda negate: [(negate,)], lambda each: each[0][0]),
        (lambda negate: np.negative if negate else np.copy, lambda each: each is np.negative),
        (lambda negate: "ab"[negate], lambda each: each == "b"),
        (lambda negate: ramp() if negate else None, lambda each: each is not None),
    ],
)
def test_shallow_fields_are_part_of_the_signature(make, read):
    lab = Lab()
    tunables = lab.set_of(a=(9, lambda x, how: -x if read(how) else +x), b=(1, lambda x, how: +x))
    assert lab.runs(tunables, ramp(), make(False))[-1] == "b"
    assert lab.execute(tunables, ramp(), make(True))[0] == -1


def test_so_is_a_number_that_the_reference_captures():
    device = Lab().device
    power = 2

    @rudatune.tuned(device=device)
    def raised(x):
        device.spend(9)
        return x**power

    raised.candidate(np.square)
    assert (raised(ramp())[1], raised.lookup(ramp()).winner) == (4, "square")
    power = 3
    assert raised(ramp())[1] == 8


@pytest.mark.parametrize("inputs", [(1, 2.5, None, "a", "b" * 999), (ramp(), ramp()[1:], True)])
def test_the_written_out_signature_is_the_one_that_is_read(inputs):
    text = signature_table._unrolled(tuple(map(type, inputs)), [])
    names = {f"v{at}": each for at, each in enumerate(inputs)} | {"_rt_overlaps": atoms.overlaps}
    assert eval(text, names) == atoms.read(inputs)[0]


def test_sampling_finds_a_fault_in_the_values_within_its_share_of_the_time():
    lab, x = Lab(), ramp()
    tunables = lab.set_of(a=(3, np.nanmean), b=(1, np.mean))
    lab.execute(tunables, x)
    started = lab.device.now
    for _ in range(5000):
        lab.execute(tunables, x)
    assert 0 < lab.device.now - started - 5 <= 0.02 * lab.device.now
    x[3] = np.nan
    assert any(lab.execute(tunables, x) > 0 for _ in range(12_000))
    assert lab.runs(tunables, x) == ["a"]


@pytest.mark.parametrize("settings", [{"verify": False}, {"mode": "frozen"}, {"mode": "strict"}])
def test_these_trust_the_key(settings):
    author = Lab()
    author.tune(author.set_of(a=9, b=1))
    lab = Lab(**settings)
    assert lab.runs(lab.set_of(a=9, b=1), ramp(9)) == ["b"]


@pytest.mark.parametrize("mode", ["tune", "adaptive", "predict", "frozen", "strict"])
@pytest.mark.parametrize("is_shipped", [False, True])
@pytest.mark.parametrize("is_right", [False, True])
def test_an_edited_winner_is_checked_once_in_every_mode(is_right, is_shipped, mode, tmp_path):
    author = Lab(store="memory" if is_shipped else None)
    author.tune(author.set_of(a=9, b=1))
    author.tuner.export(path := tmp_path / "tuned.json")
    edited = (lambda x: x + x) if is_right else (lambda x: x * x)
    for lab in [Lab(mode=mode, shipped=path if is_shipped else None) for _ in range(2)]:
        tunables = lab.set_of(a=9, b=(1, edited))
        for _ in range(300):
            assert lab.execute(tunables).tolist() == (2 * ramp()).tolist()
        assert lab.calls[-1] == "ab"[is_right] == lab.lookup(tunables).winner
    assert lab.calls[:5] == ["ab"[is_right]] * 5


def test_a_verdict_on_made_up_inputs_has_passed_nothing():
    lab = Lab()
    tunables = lab.set_of(TunableSet(one_key, lambda key, x: (ramp(8),)), a=9, b=(1, by_fours))
    assert lab.tune(tunables, ramp(7)).winner == "b"
    assert lab.execute(tunables, ramp(7))[-1] == 14


def test_a_record_in_doubt_opens_and_has_passed_nothing(cache_dir):
    author = Lab()
    author.tune(author.set_of(a=9, b=1))
    (path,) = stored_files(cache_dir)
    record = json.loads(path.read_text())
    del record["passed"]
    doubt = {
        "kind": "blank inputs",
        "candidates": ["a", "b"],
        "inputs": ["inputs[0]"],
        "retries": 0,
    }
    path.write_text(json.dumps(record | {"doubt": doubt}))
    strict, lab = Lab(mode="strict"), Lab()
    assert strict.runs(strict.set_of(a=9, b=1)) == ["b"]
    assert set(lab.runs(lab.set_of(a=9, b=1))) == {"a", "b"}


def test_signatures_that_never_repeat_cost_a_bounded_time_and_memory(monkeypatch, cache_dir):
    monkeypatch.setattr(signature_table, "MAX_SIGNATURES", 16)
    monkeypatch.setattr(call_policy, "FREE_CHECKS", 8)
    lab, first = Lab(), lambda flags: flags[0]
    tunables = lab.set_of(a=(2, first), b=(1, first))
    for number in range(1000):
        assert lab.execute(tunables, [bool(number >> bit & 1) for bit in range(10)]) == number % 2
    assert lab.device.now < 1.05 * 2 and stored_files(cache_dir)[0].stat().st_size < 12_000
    (origin,) = lab.tuner._routes._sets[tunables._token].origins.values()
    assert len(origin.table._plain) <= 16


@pytest.mark.parametrize("mode", ["tune", "adaptive", "predict"])
def test_no_table_keeps_a_set_or_an_input_alive(mode):
    lab, alive = Lab(mode=mode), []
    gc.disable()
    try:
        for _ in range(40):
            weights, x = ramp(), ramp()
            dot = lambda x, weights=weights: x @ weights  # noqa: E731
            lab.execute(lab.set_of(a=(2, dot), b=(1, dot)), x)
            alive += [weakref.ref(weights), weakref.ref(x)]
        del weights, x, dot
        assert sum(each() is not None for each in alive) <= 2
    finally:
        gc.enable()


def test_threads_that_meet_new_signatures_together_get_right_answers():
    lab = Lab()
    tunables = lab.set_of(a=900, fours=(1, by_fours), b=50)
    lab.execute(tunables, ramp(64))
    sizes = [*range(4, 40, 4), 5, 6, 7] * 20
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda size: lab.execute(tunables, ramp(size)), sizes))
    assert [result[-1] for result in results] == [2 * size for size in sizes]


def test_a_function_that_calls_itself_is_checked_without_end_or_blow_up():
    device = Lab().device

    @rudatune.tuned(key=lambda x: 0, device=device)
    def total(x):
        device.spend(1)
        return x[0] if len(x) == 1 else total(x[: len(x) // 2]) + total(x[len(x) // 2 :])

    total.candidate(np.sum)
    assert [total(ramp(size)) for size in (16, 23)] == [136, 276] and device.now < 500


def test_the_default_key_is_skipped_once_a_signature_is_known(monkeypatch):
    function = rudatune.tuned(double)
    function.candidate(lambda x: x + x, name="add")
    for size in (7, 8, 7, 8):
        function(ramp(size))
    with monkeypatch.context() as patch:
        patch.setattr(function.tuner, "execute", None)
        assert [function(ramp(size))[-1] for size in (7, 8)] == [14, 16]
    with configure(mode="strict", cache_dir="/nonexistent"), pytest.raises(rudatune.NotTuned):
        function(ramp(7))


def test_show_and_the_report_say_what_has_passed_and_which_call_was_wrong(cli, tmp_path):
    lab = Lab()
    tunables = lab.set_of(a=900, fours=(1, by_fours), b=2)
    for size in (64, 33):
        lab.execute(tunables, ramp(size))
    cli("report", "--output", tmp_path / "report.html")
    for text in cli("show", "--explain").out, (tmp_path / "report.html").read_text():
        assert "passed on: ndarray float32[64]" in text and "(on ndarray float32[33])" in text
