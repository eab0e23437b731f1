import enum

import numpy as np
import pytest

from rudatune import tuned
from rudatune.decorator import default_key
from rudatune.store.key_format import encode_key


class Colour(enum.Enum):
    RED = 1


@tuned
def ignore(value, *rest, **options):
    pass


def key_of(*args, **kwargs):
    spec, inputs = ignore.tunables._spec, ignore._request(*args, **kwargs)[2]
    key = spec.key_fn(*inputs)
    assert spec.quick_key_fn(*inputs) == key
    encode_key(key)  # it can be stored
    return key


@pytest.mark.parametrize(
    "value", [None, True, "same", Colour.RED, np.dtype("int8"), np.float32, 0, 7, 16, -16]
)
def test_options_stay_as_they_are(value):
    assert key_of(value).value == value


@pytest.mark.parametrize(
    ("value", "field"),
    [
        (17, 32),
        (np.int64(1000), 1024),
        (-100, -128),
        (np.True_, True),
        ((3, (100, "a")), (3, (128, "a"))),
        ([1, 2.5], (1, float)),
        (float("nan"), float),
        (np.float32(1), np.float32),
        (np.timedelta64(1, "s"), np.timedelta64),
        ({"a": 1}, dict),
        (b"bytes", bytes),
        (len, type(len)),
        (list(range(100)), list),
        (tuple(range(100_000)), tuple),
        ("text" * 1000, str),
    ],
    ids=lambda each: f"{each!r:.20}",
)
def test_sizes_are_anchored_and_data_gives_only_its_type(value, field):
    assert key_of(value).value == field


def test_a_list_that_holds_itself_ends():
    circle = []
    circle.append(circle)
    assert key_of(circle).value == (((list,),),)


def test_the_order_of_keywords_does_not_count():
    key = key_of(0, 20, b=1, a="x")
    assert key == key_of(0, 30, a="x", b=1) == (0, (32,), (("a", "x"), ("b", 1)))


@pytest.mark.parametrize(
    ("array", "field"),
    [
        (np.ones((3, 100), np.float32), ("numpy", "float32", (4, 128), "axis 1")),
        (np.ones((3, 100), order="F"), ("numpy", "float64", (4, 128), "axis 0")),
        (np.ones((3, 200))[:, :100], ("numpy", "float64", (4, 128), "axis 1")),
        (np.ones((3, 200))[:, ::2], ("numpy", "float64", (4, 128), None)),
        (np.ones((100, 1)), ("numpy", "float64", (128, 1), "axis 0")),
        (np.ones((0, 5)), ("numpy", "float64", (0, 8), None)),
        (np.array(1, np.int8), ("numpy", "int8", (), None)),
        (np.ma.ones(3), ("numpy.MaskedArray", "float64", (4,), "axis 0")),
    ],
)
def test_an_array_gives_its_library_dtype_anchored_shape_and_contiguous_axis(array, field):
    assert key_of(array).value == key_of(array).value == field


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_tensors_of_every_layout_have_a_field():
    torch = pytest.importorskip("torch")
    x = torch.ones(3, 5)
    assert key_of(x.T).value == ("torch", "float32", (8, 4), "axis 0")
    assert key_of(torch.nn.Parameter(x)) == key_of(x)
    assert key_of(x.to_sparse()).value.library == "torch.sparse_coo"
    assert key_of(x.to_sparse_csr()).value.library == "torch.sparse_csr"
    for layout in (torch.strided, torch.jagged):
        nested = torch.nested.nested_tensor([x, x[:2]], layout=layout)
        assert key_of(nested).value.library == "torch.nested"
    assert key_of(torch.float16).value is torch.float16


def test_sparse_formats_do_not_share_a_key():
    sparse = pytest.importorskip("scipy.sparse")
    matrix = sparse.csr_array(np.eye(5))
    assert key_of(matrix).value == ("scipy.csr_array", "float64", (8, 8), None)
    assert key_of(matrix.tocsc()) != key_of(matrix)


def test_what_is_remembered_stays_bounded():
    for size in range(10_000):
        default_key.field_of(size)
        default_key.field_of(np.empty((0, size)))
    assert max(len(default_key._integers), len(default_key._arrays)) <= 4096
