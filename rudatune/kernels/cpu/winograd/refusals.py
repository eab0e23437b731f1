"""Refusing the values on which Winograd's results would differ in kind from a direct sum's.

Its transforms mix all the pixels of a tile. So a NaN, an infinity or the rounding error of a huge
value reaches results whose window does not hold it, and a sum of positive terms can be negative.
"""

from __future__ import annotations

import ctypes
import math
from collections.abc import Callable
from typing import NamedTuple

import attrs
import numpy as np

from rudatune.errors import Unsupported
from rudatune.kernels.cpu.codegen.simd import Code
from rudatune.kernels.cpu.gemm.matrix import merge_axes, record_type
from rudatune.kernels.cpu.host import NO_EPILOGUE, Epilogue, Host, Kernel
from rudatune.kernels.cpu.limits import FILL_GAP, LARGEST_EXPONENT
from rudatune.kernels.cpu.panels import panels_of, reading
from rudatune.kernels.cpu.parallel.launch import Launch
from rudatune.kernels.cpu.parallel.partition import Dimension, split_work, useful_threads
from rudatune.kernels.cpu.views import float_type, view_of
from rudatune.kernels.tasks import ITEMSIZE, ConvTask, DType, Layout, dense

FIRST_WEIGHTS = 32  # these nearly always show both signs

_TOP_BIT = 63
_ITEM = record_type(["offset", "pixels"])


class _Line(NamedTuple):
    pixel_step: int
    channels: int


@attrs.frozen(kw_only=True)
class NoteMagnitudes:
    """A whole loop for `Launch`. For each pixel of `a` that is not zero, it sets a bit of `out`.

    The bit is the exponent of the pixel's largest channel. The top one is `LARGEST_EXPONENT` and
    above. A pixel has at least one vector of channels.
    """

    itemsize: int
    lanes: int
    arguments = 7

    def emit(self, code: Code) -> None:
        parameters, counter, a, _, _, out, _ = code.arguments
        pixel_step, channels, items, count = (code.entry(parameters, at) for at in range(4))
        info, last = np.finfo(float_type(self.itemsize)), (channels - self.lanes) * self.itemsize
        lowest = info.maxexp - 1 + LARGEST_EXPONENT - _TOP_BIT  # as a biased exponent
        found = code.variable(code.number(0))
        with code.each_item(counter, count) as item:
            start = a + code.entry(items, item * 2)
            with code.loop(0, code.entry(items, item * 2 + 1)) as index:
                pixel = start + index * pixel_step
                first = code.larger_magnitude(code.constant(0), code.load(pixel, last))
                largest = code.variable(first)
                with code.loop(0, last, code.vector_bytes) as offset:
                    largest.set(code.larger_magnitude(largest.get(), code.load(pixel, offset)))
                bits = code.largest_bits(largest.get())
                place = (bits // 2**info.nmant - lowest).at_least(0).at_most(_TOP_BIT)
                found.set(found.get() | bits.at_most(1) << place)
        code.atomically("or", out, found.get())


def refusing_unsafe_values(kernel: Kernel, task: ConvTask, host: Host) -> Kernel:
    """It refuses before anything is written."""
    panels, itemsize = panels_of(kernel), ITEMSIZE[task.dtype]
    check_a = _activation_check(task.a, task.dtype, host)
    if task.conv_pass == "wgrad":
        check_b = _activation_check(task.b, task.dtype, host)
    elif panels:
        check_b = _weight_check(panels.groups * panels.group_step // itemsize, task.dtype)
    else:
        check_b = _weight_check(math.prod(task.b.shape), task.dtype)

    def run(a: int, b: int, epilogue: Epilogue, out: int) -> None:
        check_b(b)
        check_a(a)
        kernel(a, b, epilogue, out)

    return reading(panels, run)


def _activation_check(layout: Layout, dtype: DType, host: Host) -> Callable[[int], None]:
    itemsize = ITEMSIZE[dtype]
    routine = NoteMagnitudes(itemsize=itemsize, lanes=host.vector_bytes // itemsize)
    grid = list(zip(layout.shape[:-1], layout.strides[:-1], strict=True))
    *outer, (pixels, pixel_step) = merge_axes(grid) or [(1, 0)]
    lines = np.zeros(1, np.int64)
    for size, step in outer:
        lines = np.add.outer(lines, np.arange(size) * step).ravel()
    # Reading a vector from a distant cache takes as long as several multiply-adds.
    threads = useful_threads(host, 8 * math.prod(layout.shape) // routine.lanes)
    (spans,) = split_work(threads if len(lines) < threads else 1, Dimension(pixels, 1, cost=8))
    items = np.empty((len(lines), len(spans)), _ITEM)
    items["offset"] = np.add.outer(lines, [first * pixel_step for first, _ in spans])
    items["pixels"] = [count for _, count in spans]
    launch = Launch(
        routine, (_Line(pixel_step, layout.shape[-1]),), items.ravel(), 0, threads, host
    )

    def check(address: int) -> None:
        found = ctypes.c_uint64()
        launch(address, 0, NO_EPILOGUE, ctypes.addressof(found))
        if found.value >> _TOP_BIT:
            raise Unsupported("it would spread a NaN, an infinity or a huge value over a tile")
        if "0" * FILL_GAP in f"{found.value:b}".rstrip("0"):
            raise Unsupported("some pixels are far larger than the rest, and would spoil a tile")

    return check


def _weight_check(count: int, dtype: DType) -> Callable[[int], None]:
    first, whole = (dense((size,), ITEMSIZE[dtype]) for size in (min(count, FIRST_WEIGHTS), count))

    def check(address: int) -> None:
        sample = view_of(address, first, dtype).tolist()
        if min(sample) < 0 < max(sample):
            return
        weights = view_of(address, whole, dtype)
        if (weights.min() < 0) != (weights.max() > 0):
            raise Unsupported("the weights are all of one sign, which its sums might not keep")

    return check
