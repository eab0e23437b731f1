import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rudatune import anchor, pointer_align, pow2_factor, stride_align


@pytest.mark.parametrize(
    ("x", "options", "bucket"),
    [
        (0, {}, 0),
        (1, {"base": 7}, 1),
        (3, {}, 4),
        (np.int32(1000), {}, 1024),
        (2**29, {}, 2**29),
        (2**80 + 1, {"base": 2}, 2**81),
        (125, {"base": 5}, 125),
        (126, {"base": 5}, 625),
        (1000, {"max": 100}, 100),
        (0, {"min": 16}, 16),
        (1000, {"max": 8, "min": 16}, 16),
        (5, {"base": 1.5}, 6),
        (7, {"base": 1.5}, 8),
    ],
)
def test_anchor_rounds_up_then_caps_then_raises(x, options, bucket):
    assert anchor(x, **options) == bucket
    assert type(anchor(x, **options)) is int


@given(st.integers(2, 10**6), st.sampled_from([1.1, 1.25, 1.5, 2.5, 3, 10]))
def test_an_anchor_is_the_first_power_whose_ceiling_reaches_x(x, base):
    ceilings = (math.ceil(base**exponent) for exponent in range(200))
    assert anchor(x, base=base) == next(ceiling for ceiling in ceilings if ceiling >= x)


@pytest.mark.parametrize(("x", "base"), [(-1, None), (4, 1), (4, 0.5), (4, math.nan)])
def test_anchor_refuses_what_has_no_bucket(x, base):
    with pytest.raises(ValueError, match="anchor needs"):
        anchor(x, base=base)


@pytest.mark.parametrize(
    ("strides", "itemsize", "exponent"),
    [
        ((150528, 672, 3, 1), 4, 2),
        ((4096, 4), 1, 10),
        ((-96, 1), 1, 5),
        ((0, 48, 1), 1, 4),
        ((1,), 1, 10),
        ((), 1, 10),
    ],
)
def test_stride_align_ignores_the_last_stride(strides, itemsize, exponent):
    assert stride_align(strides, itemsize=itemsize) == exponent


def test_pow2_factor_is_at_most_four():
    assert [pow2_factor(n) for n in (0, 1, 12, 16, 1024)] == [4, 0, 2, 4, 4]


def test_pointer_align_reads_the_address():
    memory = np.zeros(64, np.uint8)
    aligned = memory[-memory.ctypes.data % 16 :]
    assert [pointer_align(aligned[offset:]) for offset in (0, 1, 4, 8)] == [4, 0, 2, 3]
    with pytest.raises(TypeError, match="not list"):
        pointer_align([1])
