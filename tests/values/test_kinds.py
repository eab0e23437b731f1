"""Whatever holds the caller's data sees one run, and a wrong result of any type does not pass."""

import array
import collections
import ctypes
import fractions
import io
import json
import threading
import types

import numpy as np
import pytest

from rudatune import TunableSet, TuningError, get_device, register_type
from rudatune.offline.recording.input_description import describe_inputs
from rudatune.offline.replay.inputs import make_inputs
from rudatune.values.trees import walk
from tests.scripted import Lab, one_key, ramp, statuses, stored_files, trial_of
from tests.values.holders import HOLDERS, ByPointer, Image, Wrapper


@pytest.fixture(params=HOLDERS)
def holder(request):
    return HOLDERS[request.param]()


def test_an_input_sees_one_run_of_the_fastest_right_candidate(holder, warned):
    lab, value = Lab(), holder.make([1, 2, 3])
    tunables = lab.set_of(
        a=(3, lambda x: holder.add(x, 1)),
        b=(2, lambda x: holder.add(x, 1)),
        wrong=(1, lambda x: holder.add(x, 5)),
    )
    assert lab.runs(tunables, value)[-1] == "b"
    assert holder.read(value) == [2, 3, 4]
    assert ["'wrong' is wrong" in message for message in warned()] == [True]


def test_a_result_is_compared_by_its_values_also_if_candidates_reuse_it(holder):
    lab, reused = Lab(), holder.make([1, 1, 1])

    def gives(value):
        return lambda x: holder.add(reused, value - holder.read(reused)[0]) or reused

    decision = lab.tune(lab.set_of(a=(3, gives(7)), b=(2, gives(7)), wrong=(1, gives(8))))
    assert statuses(decision) == {"a": "ok", "b": "ok", "wrong": "wrong"}


def test_a_wrapper_of_a_known_array_is_copied_and_one_of_a_bare_pointer_is_restored():
    for value, is_copied in [(Wrapper(ramp()), True), (ByPointer(ramp()), False)]:
        lab, seen = Lab(store="memory"), []
        lab.tune(lab.set_of(a=(2, seen.append), b=(1, seen.append)), value)
        assert {each is not value for each in seen} == {is_copied}
        assert {type(each) for each in seen} == {type(value)}


def test_an_interrupt_puts_back_an_array_that_could_not_be_copied():
    def interrupted(x):
        np.asarray(x)[:] = 0
        raise KeyboardInterrupt

    lab, value = Lab(), ByPointer(ramp())
    with pytest.raises(KeyboardInterrupt):
        lab.execute(lab.set_of(a=(2, lambda x: None), b=(1, interrupted)), value)
    assert np.asarray(value).tolist() == ramp().tolist()


class Convertible:
    def __array__(self, dtype=None, copy=None):
        return np.ones(3)


@pytest.mark.parametrize(
    "make", [lambda: iter([1, 2]), lambda: (n for n in [1, 2]), lambda: {"x": [Convertible()]}]
)
def test_data_that_cannot_be_copied_runs_untuned_with_one_warning(make, warned, cache_dir):
    lab = Lab()
    tunables = lab.set_of(a=(2, list), b=(1, list))
    for _ in range(50):
        assert lab.execute(tunables, make()) == list(make())
    assert set(lab.calls) == {"a"} and not stored_files(cache_dir)
    (warning,) = warned()
    assert all(words in warning for words in ("inputs[0]", "read_only", "register_type"))
    with pytest.raises(TuningError, match="cannot be copied"):
        lab.tune(tunables, make())


def test_a_later_call_with_inputs_that_can_be_copied_tunes():
    lab = Lab()
    tunables = lab.set_of(a=(2, sum), b=(1, sum))
    assert lab.runs(tunables, iter([1, 2])) == ["a"]
    assert lab.runs(tunables, [1, 2])[-1] == "b"


@pytest.mark.parametrize("value", [Convertible(), np.array([threading.Lock()]), [1.0] * 100])
def test_a_read_only_input_is_the_callers_own(value):
    lab, seen = Lab(), []
    base = TunableSet(one_key, read_only=[0])
    assert lab.tune(lab.set_of(base, a=(2, seen.append), b=(1, seen.append)), value).winner == "b"
    assert all(each is value for each in seen)


class Slots:
    __slots__ = ("values",)

    def __init__(self, values):
        self.values = values


class Cached:
    def __init__(self, values):
        self.total, self.made_at = int(values.sum()), object().__repr__() + str(id(self))

    def __eq__(self, other):
        return self.total == other.total


@pytest.mark.parametrize(
    "wrap",
    [
        Slots,
        Cached,
        lambda v: fractions.Fraction(int(v.sum()), 7),
        lambda v: set(v.tolist()),
        lambda v: np.tile(v, 20).tolist(),
        lambda v: [(float(x), 1) for x in np.tile(v, 20)],
        lambda v: [[float(x), 1] for x in np.tile(v, 20)],
        lambda v: ... if v[0] == 2 else NotImplemented,
        lambda v: [str(x) for x in np.tile(v, 20)],
        lambda v: dict(enumerate(np.tile(v, 20).tolist())),
        lambda v: io.BytesIO(v.tobytes()),
        lambda v: v.astype(">f8"),
        lambda v: np.rec.fromarrays([v, v]),
    ],
)
def test_results_of_other_types_are_compared(wrap):
    lab = Lab()
    tunables = lab.set_of(
        a=(3, lambda x: wrap(x * 2)), b=(2, lambda x: wrap(x + x)), c=(1, lambda x: wrap(x * 3))
    )
    assert statuses(lab.tune(tunables)) == {"a": "ok", "b": "ok", "c": "wrong"}


@pytest.mark.parametrize("wrap", [iter, lambda v: (x for x in v), lambda v: [lambda: v]])
def test_what_cannot_be_compared_neither_passes_nor_is_wrong(wrap, warned):
    lab = Lab()
    tunables = lab.set_of(a=(2, lambda x: wrap(x * 2)), b=(1, lambda x: wrap(x * 3)))
    decision = lab.tune(tunables)
    assert (decision.winner, statuses(decision)["b"]) == ("a", "unsupported")
    assert ["cannot be compared" in message for message in warned()] == [True]
    checked = lab.set_of(a=(2, lambda x: wrap(x)), b=(1, lambda x: wrap(x)))
    assert (
        Lab().tune(checked.with_check(lambda key, got, want: True), ramp()).trials[1].seconds == 0
    )


def test_labels_count():
    pd = pytest.importorskip("pandas")

    def frame(index=(1, 2), columns=("x", "y"), kind="category", missing=None):
        data = [[1.0, "a"], [np.nan, missing]]
        return lambda x: pd.DataFrame(data, list(index), list(columns)).astype({columns[1]: kind})

    lab = Lab()
    others = {
        "index": frame(index=(2, 1)),
        "columns": frame(columns=("x", "z")),
        "dtype": frame(kind="string"),
        "missing": frame(missing="a"),
    }
    tunables = lab.set_of(a=(3, frame()), b=(2, frame()), **{n: (1, f) for n, f in others.items()})
    assert statuses(lab.tune(tunables)) == {"a": "ok", "b": "ok"} | dict.fromkeys(others, "wrong")


@pytest.mark.parametrize("size", [4, 4000])
def test_sparse_results_agree_whatever_their_order_and_explicit_zeros(size):
    sparse = pytest.importorskip("scipy.sparse")

    def gives(values, rows):
        return lambda x: sparse.coo_array((values, (rows, rows)), (size, size))

    lab = Lab()
    tunables = lab.set_of(
        a=(3, gives([1.0, 2.0], [0, 1])),
        b=(2, gives([1.5, 0.0, 1.0, 0.5], [1, 2, 0, 1])),
        c=(1, gives([1.0, 2.0], [0, 2])),
    )
    assert statuses(lab.tune(tunables)) == {"a": "ok", "b": "ok", "c": "wrong"}


@pytest.mark.parametrize("dtype", ["float8_e4m3fn", "float8_e5m2", ">f4"])
def test_float8_and_big_endian_floats_compare_as_floats(dtype):
    pytest.importorskip("ml_dtypes")
    step = {"float8_e4m3fn": 1.125, "float8_e5m2": 1.25, ">f4": 1.00001}[dtype]

    def gives(first):
        return lambda x: np.array([first, 4, 0], "f4").astype(dtype)

    lab = Lab()
    tunables = lab.set_of(a=(3, gives(1)), b=(2, gives(step)), c=(1, gives(3)))
    assert statuses(lab.tune(tunables)) == {"a": "ok", "b": "ok", "c": "wrong"}


def test_the_rows_of_a_long_table_and_the_cells_of_a_frame_are_copied():
    pd = pytest.importorskip("pandas")

    def grow(table, repeated, frame, series):
        for cells in table[0], repeated[0], repeated[1], frame["x"][0], series[0]:
            cells.append(1)

    cells = [[[] for _ in range(50)], [[]] * 50, pd.DataFrame({"x": [[]]}), pd.Series([[]])]
    lab = Lab()
    assert lab.runs(lab.set_of(a=(2, grow), b=(1, grow)), *cells)[-1] == "b"
    assert [cells[0][0], cells[1][0], cells[2]["x"][0], cells[3][0]] == [[1], [1, 1], [1], [1]]


def test_a_long_list_of_numbers_is_one_value_to_the_tuner():
    assert len(list(walk(([1.0] * 100_000, [(1, 2)] * 100_000), "inputs"))) == 3


def test_the_clock_stops_only_when_jax_has_computed(monkeypatch):
    jax = pytest.importorskip("jax")
    lab, x = Lab(), jax.numpy.arange(4.0)
    slow = x * 2
    wait = type(x).block_until_ready
    monkeypatch.setattr(
        type(x), "block_until_ready", lambda self: lab.device.spend(self is slow) or wait(self)
    )
    tunables = lab.set_of(a=(2, lambda x: {"y": x * 2}), late=(1, lambda x: {"y": slow}))
    assert trial_of(lab.tune(tunables, x), "late").seconds > 1


def test_a_jax_array_survives_trials_that_donate_it_and_a_jit_stores_nothing(cache_dir):
    jax = pytest.importorskip("jax")
    lab, x = Lab(), jax.numpy.arange(4.0)
    donating = jax.jit(lambda x: x + x, donate_argnums=0)
    tunables = lab.set_of(a=(2, donating), b=(1, donating))
    assert jax.jit(lambda y: lab.execute(tunables, y))(x + 0).tolist() == [0, 2, 4, 6]
    assert jax.jit(lambda: lab.execute(lab.set_of(a=2, b=1), x))().tolist() == [0, 2, 4, 6]
    assert not stored_files(cache_dir)
    assert lab.tune(tunables, x).winner == "b"
    assert x.tolist() == [0, 1, 2, 3]


def test_any_host_array_is_on_the_cpu():
    assert get_device(Wrapper(ramp())) is get_device(Convertible()) is get_device("cpu")


@pytest.mark.parametrize(
    "name", sorted(HOLDERS.keys() - {"wrapper", "pointer", "ctypes", "user list"})
)
def test_a_recorded_miss_gives_a_value_of_the_same_type_and_size(name):
    holder = HOLDERS[name]()
    value = holder.make([101, 102, 103])
    text = json.dumps(describe_inputs([value]))
    if name == "objects":
        with pytest.raises(ValueError, match="dtype"):
            make_inputs(json.loads(text), "cpu")
        return
    (made,) = make_inputs(json.loads(text), "cpu")
    assert type(made) is type(value)
    assert len(holder.read(made)) == 3
    assert name in ("list", "dict") or holder.read(made) != [101, 102, 103]


def test_a_bad_registration_names_the_cause():
    class Broken(Image):
        pass

    with pytest.raises(TypeError, match="takes a class"):
        register_type(3, list, list)
    register_type(Broken, lambda value: value.pixels, list)
    lab = Lab()
    with pytest.raises(TypeError, match=r"must return \(parts, static\)"):
        lab.execute(lab.set_of(a=(1, id)), Broken(ramp(), "rgb"))


def test_standard_containers_keep_their_class_and_options():
    inputs = (
        collections.deque([ramp()], maxlen=3),
        collections.defaultdict(list, x=ramp()),
        collections.ChainMap({"x": ramp()}),
        types.MappingProxyType({"x": ramp()}),
        array.array("h", [1]),
        ctypes.c_double(1),
    )

    def probe(deque, default, chain, proxy, shorts, double):
        assert (deque.maxlen, default.default_factory, shorts.typecode) == (3, list, "h")
        for values in deque[0], default["x"], chain["x"], proxy["x"]:
            values += 1
        double.value += 1

    lab = Lab()
    assert lab.runs(lab.set_of(a=(2, probe), b=(1, probe)), *inputs)[-1] == "b"
    firsts = [inputs[0][0][0], *(each["x"][0] for each in inputs[1:4]), inputs[5].value]
    assert firsts == [2] * 5
