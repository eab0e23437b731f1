"""Running a convolution pass with every candidate, on operands that fault if they are overrun."""

import ctypes
import mmap
import sys

import numpy as np

from rudatune.ops import ConvOptions, conv_dgrad, conv_forward, conv_wgrad
from rudatune.testing import each_candidate
from tests.answers import convolve, operand_shapes, random

PASSES = ["forward", "dgrad", "wgrad"]
# Of the largest value. A 16-bit result is rounded once.
BOUNDS = {"float16": 6e-4, "bfloat16": 4e-3, "float32": 5e-5, "float64": 1e-12}


def fenced(array):
    """A copy that ends right at a page which cannot be touched."""
    if sys.platform == "win32":
        return array.copy()
    size = -(-array.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    pages = np.frombuffer(mmap.mmap(-1, size + 2 * mmap.PAGESIZE), np.uint8)
    for fence in (pages[: mmap.PAGESIZE], pages[-mmap.PAGESIZE :]):
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(fence.ctypes.data), len(fence), 0) == 0
    end = mmap.PAGESIZE + size
    copy = pages[end - array.nbytes : end].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


def options_of(conv):
    return ConvOptions(conv.stride, conv.padding, conv.dilation, conv.groups)


def run_pass(conv_pass, conv, a, b, **keywords):
    if conv_pass == "forward":
        return conv_forward(a, b, options_of(conv), **keywords)
    if conv_pass == "dgrad":
        return conv_dgrad(a, b, conv.input_shape, options_of(conv), **keywords)
    return conv_wgrad(a, b, conv.weight_shape, options_of(conv), **keywords)


def assert_close(got, want, dtype, name):
    assert got.shape == want.shape, name
    error = np.abs(got.astype(np.float64) - want).max()
    assert error <= BOUNDS[dtype] * np.abs(want).max(), f"{name}: off by {error}"


def check_every_candidate(conv_pass, conv, dtype="float32", view=fenced):
    """Returns the names of those that ran. `view` lays out each operand, and the result."""
    a_shape, b_shape, out_shape = operand_shapes(conv_pass, conv)
    a, b = view(random(a_shape, dtype, 1)), view(random(b_shape, dtype, 2))
    keywords = {}
    if conv_pass == "forward" and conv.batch % 2 == 0:
        keywords["bias"] = view(random((conv.out_channels,), dtype, 3))
    want = convolve(conv_pass, conv, a, b, **keywords)

    def call():
        out = view(np.full(out_shape, np.nan, a.dtype))
        return run_pass(conv_pass, conv, a, b, **keywords, out=out if out.flags.writeable else None)

    names = []
    for name, got in each_candidate(call):
        assert_close(got, want, dtype, name)
        names.append(name)
    assert names[0] == "fallback"
    return names


def _sliced(array):
    larger = np.zeros(
        [2 * size + 1 for size in array.shape[:-1]] + [array.shape[-1] + 3], array.dtype
    )
    view = larger[(*[slice(1, None, 2)] * (array.ndim - 1), slice(2, -1))]
    view[...] = array
    return view


def _odd_offset(array):
    view = np.zeros(array.nbytes + 1, np.uint8)[1:].view(array.dtype).reshape(array.shape)
    view[...] = array
    return view


def _read_only(array):
    array.flags.writeable = False
    return array


VIEWS = {
    "transposed": np.asfortranarray,
    "sliced": _sliced,
    "reversed": lambda array: np.flip(fenced(np.flip(array))),
    "reversed pixels": lambda array: np.flip(fenced(array), range(array.ndim - 1)),
    "broadcast": lambda array: np.broadcast_to(array[:1], array.shape),
    "read-only": _read_only,
    "odd offset": _odd_offset,
}
