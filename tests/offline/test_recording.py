import collections
import dataclasses
import enum
import json
import math

import attrs
import numpy as np
import pytest

from rudatune import LocalTuner, NotTuned, Tunable, TunableSet, configure
from rudatune.offline.recording.input_description import describe_inputs
from rudatune.offline.replay.inputs import make_inputs
from rudatune.ops import ConvOptions
from rudatune.testing import FakeDevice
from tests.cli.running import finish, start

DEVICE = FakeDevice()
LENGTHS = TunableSet(lambda x, *rest: len(x)).with_(Tunable("length", lambda x, *rest: len(x)))

Pair = collections.namedtuple("Pair", "left right")


class Edge(enum.Enum):
    WRAP = 1


@dataclasses.dataclass(frozen=True)
class Window:
    size: int
    edge: Edge


@attrs.define
class Batch:
    array: np.ndarray


@pytest.fixture
def path(tmp_path):
    return tmp_path / "misses.jsonl"


def miss(path, *inputs, mode="frozen"):
    return LocalTuner("lengths", mode=mode, record=path).execute(DEVICE, LENGTHS, inputs)


def keys_in(path):
    return [json.loads(line)["key"] for line in path.read_text().splitlines()]


def remade(*inputs):
    return make_inputs(json.loads(json.dumps(describe_inputs(inputs), allow_nan=False)), "cpu")


@pytest.mark.parametrize("mode", ["tune", "frozen", "off"])
def test_each_miss_is_written_once(path, mode):
    assert [miss(path, np.ones(n), mode=mode) for n in (3, 4, 3, 3)] == [3, 4, 3, 3]
    assert keys_in(path) == [3, 4]


def test_a_strict_miss_is_written_before_it_raises(path):
    with pytest.raises(NotTuned):
        miss(path, np.ones(3), mode="strict")
    assert keys_in(path) == [3]


def test_a_stored_key_is_no_miss(path):
    miss(None, np.ones(3), mode="tune")
    miss(path, np.ones(3))
    assert not path.exists()


def test_processes_that_miss_the_same_keys_write_each_once(path):
    program = (
        "import numpy as np; from tests.cli import toylib\n"
        "for n in np.random.permutation(range(1, 31)): toylib.double(np.ones(n))"
    )
    ranks = [start("-c", program, RUDATUNE_MODE="frozen", RUDATUNE_RECORD=path) for _ in range(4)]
    assert [finish(rank).status for rank in ranks] == [0] * 4
    assert sorted(keys_in(path)) == list(range(1, 31))


def test_data_is_never_written(path):
    secret = 31337.25
    others = [secret] * 100, [[secret] * 10] * 10, "31337" * 100, b"31337"
    miss(path, np.full(3, secret), *others, dict.fromkeys(range(100), secret), np.array(secret))
    assert keys_in(path) == [3] and "31337" not in path.read_text()


def test_what_a_killed_writer_left_is_mended(path):
    miss(path, np.ones(3))
    with path.open("ab") as file:
        file.write(path.read_bytes()[:40])
    miss(path, np.ones(4))
    assert keys_in(path) == [3, 4]


def test_a_file_that_was_taken_away_starts_afresh(path):
    miss(path, np.ones(3))
    miss(path, np.ones(4))
    path.unlink()
    miss(path, np.ones(3))
    assert keys_in(path) == [3]


@pytest.mark.parametrize("place", ["notes.txt", "notes.txt/misses.jsonl", "."])
def test_a_place_that_cannot_take_misses_is_one_warning_and_loses_nothing(tmp_path, caplog, place):
    (tmp_path / "notes.txt").write_text("my notes")
    assert [miss(tmp_path / place, np.ones(n), mode="off") for n in (3, 4)] == [3, 4]
    assert len(caplog.messages) == 1 and "cannot record" in caplog.text
    assert (tmp_path / "notes.txt").read_text() == "my notes"


def test_recording_may_begin_after_a_key_was_missed(path):
    tuner = LocalTuner("lengths", mode="frozen")
    tuner.execute(DEVICE, LENGTHS, (np.ones(3),))
    with configure(record=path):
        tuner.execute(DEVICE, LENGTHS, (np.ones(3),))
    assert keys_in(path) == [3]


def test_plain_values_come_back_as_they_were():
    values = (
        *(None, True, 7, 0.5, -math.inf, 1 + 2j, "same", np.float16(2), np.int8(3), np.float32),
        *(np.dtype("int16"), (1, [2, {"array": {3}}]), Pair(1, 2), Window(3, Edge.WRAP)),
        ConvOptions(stride=(2, 1)),
    )
    made = remade(*values)
    assert made == values and list(map(type, made)) == list(map(type, values))
    assert hash(made[-1]) == hash(values[-1])


@pytest.mark.parametrize("dtype", ["float16", "float64", "complex64", "int32", "bool"])
def test_arrays_come_back_with_their_layout_and_alignment(dtype):
    whole = np.zeros((6, 10), dtype)
    for view in whole.T, whole[::-1, 1::3], np.broadcast_to(whole[1], (4, 10)), whole[:0]:
        (made,) = remade(view)
        assert (made.shape, made.strides, made.dtype) == (view.shape, view.strides, view.dtype)
        assert made.ctypes.data % 256 == view.ctypes.data % 256
        assert np.isfinite(made).all() and (made.any() or not made.size)


def test_arrays_come_back_overlapping_as_they_did():
    x, other = np.zeros(10), np.zeros(10)
    first, again, batch, apart = remade(x, x, Batch(x[4:]), other)
    assert first is again and not np.shares_memory(first, apart)
    assert batch.array.ctypes.data == first[4:].ctypes.data
    assert not np.array_equal(first, apart)


def test_tensors_come_back_as_tensors():
    torch = pytest.importorskip("torch")
    tensor = torch.zeros(4, 6, dtype=torch.bfloat16).T[1:]
    made, dtype = remade(tensor, torch.float16)
    assert (made.shape, made.stride(), made.dtype) == (tensor.shape, tensor.stride(), tensor.dtype)
    assert 0 < made.abs().max() <= 1 and dtype is torch.float16


def test_long_values_come_back_with_their_length():
    floats, text, data = remade([0.5] * 100, "long" * 100, b"abc")
    assert (len(floats), type(floats[0]), len(text), len(data)) == (100, float, 400, 3)


@pytest.mark.parametrize(
    ("value", "cause"),
    [(object(), "was a object"), (dict, "a file may not choose"), (np.array([None]), "dtype")],
)
def test_what_cannot_be_made_up_is_named(value, cause):
    with pytest.raises(ValueError, match=cause):
        remade(value)


def test_inputs_that_hold_themselves_are_a_warning_and_the_call_is_answered(path, caplog):
    loop = []
    loop.append(loop)
    assert miss(path, np.ones(3), loop, mode="off") == 3
    assert "32 levels" in caplog.text
