"""The problems of the checks, their arrays in any library, and their float64 answers."""

import functools
import os

import numpy as np
import pytest

from rudatune import get_device, ops
from rudatune.offline import arrays
from rudatune.offline.problems.networks import resnet50
from tests.answers import BOUNDS, convolve, operand_shapes, problem, random

IS_REHEARSAL = "RUDATUNE_TEST_REHEARSAL" in os.environ
OPERATIONS = ("forward", "dgrad", "wgrad", "matmul")
VENDORS = ("torch", "cublas")

# Between them, some family of every kind takes each.
SMALL_CONVS = {
    "3x3": problem((6, 5), (64, 64), 3, padding=1),
    "depthwise": problem((6, 5), (16, 16), 3, padding=1, groups=16),
}
SMALL_GEMMS = {"square": (72, 64, 128), "skinny": (4, 72, 64)}  # m, n, k

_LAYERS = resnet50(batch=16)
LARGE_CONVS = {
    "3x3": _LAYERS["res2a_branch2b"],
    "depthwise": problem((56, 56), (128, 128), 3, padding=1, groups=128, batch=16),
    "stem": _LAYERS["conv1"],
    "strided": _LAYERS["res3a_branch2b"],
    "1x1": _LAYERS["res4a_branch2c"],
    "7x7 image": _LAYERS["res5b_branch2b"],
}
# Two of the 1x1 layers as products, and the classifier.
LARGE_GEMMS = {"square": (784, 512, 2048), "skinny": (4, 1000, 2048), "tall": (50176, 256, 64)}


def problems_of(operation, large):
    if large and not IS_REHEARSAL:
        return LARGE_GEMMS if operation == "matmul" else LARGE_CONVS
    return SMALL_GEMMS if operation == "matmul" else SMALL_CONVS


def own_families(operation):
    return [name for name in ops.algorithms(operation, "cuda") if name not in VENDORS]


def gpu_library(name):
    """The module of `"torch"` or `"cupy"`. Skips the check if that cannot use the GPU."""
    if IS_REHEARSAL:
        pytest.skip(f"{name} needs a real GPU")
    module = pytest.importorskip(name)
    if not module.cuda.is_available():
        pytest.skip(f"this build of {name} cannot use the GPU")
    return module


def to_device(values, library="numba"):
    get_device("cuda")
    buffer = arrays.upload(values.ravel().view(np.uint8), library, "cuda:0")
    return arrays.view(buffer, values.dtype.name, values.shape, values.strides, 0)


class Case:
    """One operation on one problem, with random operands on the host."""

    def __init__(self, operation, sizes, precision, seed=0):
        self.operation, self.sizes, self.precision = operation, sizes, precision
        if operation == "matmul":
            m, n, k = sizes
            *shapes, self.shape = (m, k), (k, n), (m, n)
        else:
            *shapes, self.shape = operand_shapes(operation, sizes)
        self.operands = [random(shape, precision, seed + i) for i, shape in enumerate(shapes)]

    def upload(self, library="numba"):
        return [to_device(values, library) for values in self.operands]

    def nans(self, library="numba"):
        return to_device(np.full(self.shape, np.nan, self.operands[0].dtype), library)

    def run(self, a, b, **keywords):
        keywords["tf32"] = self.precision == "tf32"
        if self.operation == "matmul":
            return ops.matmul(a, b, **keywords)
        conv = self.sizes
        options = ops.ConvOptions(conv.stride, conv.padding, conv.dilation, conv.groups)
        if self.operation == "forward":
            return ops.conv_forward(a, b, options, **keywords)
        backward = ops.conv_dgrad if self.operation == "dgrad" else ops.conv_wgrad
        return backward(a, b, self.shape, options, **keywords)

    @functools.cached_property
    def answer(self):
        if self.operation == "matmul":
            return np.matmul(*(values.astype(np.float64) for values in self.operands))
        return convolve(self.operation, self.sizes, *self.operands)

    def check(self, result):
        """Returns the largest error, as a share of the largest value."""
        got = result if isinstance(result, np.ndarray) else arrays.to_host(result)
        assert got.shape == self.shape
        error = float(np.abs(got - self.answer).max() / np.abs(self.answer).max())
        # The tests' bounds are for short sums. 5e-5 is what the docs promise for float32.
        assert error <= 2 * BOUNDS[self.precision] + 5e-5, f"off by {error:.2g}"
        return error
