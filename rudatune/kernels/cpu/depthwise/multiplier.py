"""A depthwise layer with several filters for each channel, as a plain one over repeated channels.

The input's channels are repeated into a buffer, a few images at a time. dgrad writes such a
buffer, and adds up the repeats.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import attrs
import numpy as np

from rudatune.kernels.cpu.codegen.compiler import routine_address
from rudatune.kernels.cpu.codegen.intrinsics import call, fetch_and_increment
from rudatune.kernels.cpu.codegen.simd import WORD, Code
from rudatune.kernels.cpu.gemm.conv_maps import pixels
from rudatune.kernels.cpu.gemm.gather import list_rows
from rudatune.kernels.cpu.gemm.matrix import MATRIX, record_type
from rudatune.kernels.cpu.host import (
    NO_EPILOGUE,
    Epilogue,
    Host,
    Kernel,
    Planner,
    ceil_div,
    even_block,
)
from rudatune.kernels.cpu.panels import panels_of, reading
from rudatune.kernels.cpu.parallel.launch import Launch
from rudatune.kernels.cpu.parallel.partition import Dimension, split_work, useful_threads
from rudatune.kernels.cpu.staging import check_workspace
from rudatune.kernels.cpu.views import aligned_empty, float_type, view_of
from rudatune.kernels.tasks import ITEMSIZE, ConvTask, Layout, dense

BUFFER_BYTES = 1 << 20  # for each thread, unless one image is larger
MAX_BUFFER_BYTES = 8 << 20
PIXELS_PER_ITEM = 1024

_ITEM = record_type(["first_row", "rows"])


@attrs.frozen(kw_only=True)
class RepeatChannels:
    """`buffer[pixel, c * times + i] = x[pixel, c]`; or, if it `adds`, `x` is their sum over `i`."""

    itemsize: int
    lanes: int
    times: int
    adds: bool
    arguments = 4

    def emit(self, code: Code) -> None:
        rows, count, channels, buffer = code.arguments
        with code.loop(0, count) as pixel:
            x, done = code.entry(rows, pixel), code.number(0)
            for lanes in (self.lanes, 1):
                end, wide = channels // lanes * lanes, lanes * self.times
                with code.loop(done, end, lanes) as channel:
                    at = channel * self.itemsize
                    repeats = buffer + (pixel * channels + channel) * (self.times * self.itemsize)
                    if self.adds:
                        values = code.load(repeats, lanes=wide)
                        total, *others = (
                            code.shuffle(values, values, range(i, wide, self.times))
                            for i in range(self.times)
                        )
                        for other in others:
                            total = code.add(total, other)
                        code.store(total, x, at)
                    else:
                        values = code.load(x, at, lanes=lanes)
                        picks = [lane // self.times for lane in range(wide)]
                        code.store(code.shuffle(values, values, picks), repeats)
                done = end


class _Loop(NamedTuple):
    routine: int
    pixel_bytes: int  # in the buffer


def plan_multiplier(plan_plain: Planner, task: ConvTask, host: Host) -> Kernel:
    problem, itemsize, is_dgrad = task.problem, ITEMSIZE[task.dtype], task.conv_pass == "dgrad"
    channels, dtype = problem.out_channels, float_type(itemsize)
    image_shape = (*problem.in_spatial, channels)
    image_bytes = math.prod(image_shape) * itemsize
    check_workspace(image_bytes, [task.a, task.b, task.out], task.dtype)
    buffer_bytes = min(BUFFER_BYTES * host.threads, MAX_BUFFER_BYTES)
    chunk = even_block(problem.batch, buffer_bytes // image_bytes, 1)

    def planned(images: int) -> tuple[Kernel, Kernel]:
        a, b, out = (
            each._replace(shape=(images, *each.shape[1:])) for each in (task.a, task.b, task.out)
        )
        buffer = dense((images, *image_shape), itemsize)
        layouts: dict[str, Any] = {
            "forward": {"a": buffer, "out": out},
            "dgrad": {"a": a, "out": buffer},
            "wgrad": {"a": buffer, "b": b},
        }[task.conv_pass]
        plain = attrs.evolve(problem, batch=images, in_channels=channels, groups=channels)
        kernel = plan_plain(attrs.evolve(task, problem=plain, **layouts), host)
        return kernel, _plan_repeats(out if is_dgrad else a, task, host)

    kernels = {images: planned(images) for images in {chunk, problem.batch % chunk} - {0}}

    def run(a: int, b: int, epilogue: Epilogue, out: int) -> None:
        bias, residual = epilogue
        memory = aligned_empty((chunk, *image_shape), dtype)
        buffer = memory.ctypes.data
        for first in range(0, problem.batch, chunk):
            kernel, repeat = kernels[min(chunk, problem.batch - first)]
            a_at, out_at = a + first * task.a.strides[0], out + first * task.out.strides[0]
            if is_dgrad:
                kernel(a_at, b, NO_EPILOGUE, buffer)
                repeat(out_at, 0, NO_EPILOGUE, buffer)
                continue
            repeat(a_at, 0, NO_EPILOGUE, buffer)
            if task.conv_pass == "forward":
                kernel(buffer, b, (bias, residual and residual + out_at - out), out_at)
                continue
            total = view_of(out, task.out, task.dtype)
            earlier = total.copy() if first else 0
            kernel(buffer, b + first * task.b.strides[0], NO_EPILOGUE, out)
            with np.errstate(all="ignore"):
                total += earlier

    return reading(panels_of(kernels[chunk][0]), run)


def _plan_repeats(x: Layout, task: ConvTask, host: Host) -> Kernel:
    problem, itemsize = task.problem, ITEMSIZE[task.dtype]
    routine = RepeatChannels(
        itemsize=itemsize,
        lanes=host.vector_bytes // itemsize,
        times=problem.out_channels // problem.in_channels,
        adds=task.conv_pass == "dgrad",
    )
    matrix = pixels(x, 1, itemsize)
    threads = useful_threads(host, 8 * matrix.rows * problem.out_channels // routine.lanes)
    parts = ceil_div(matrix.rows, PIXELS_PER_ITEM)
    (spans,) = split_work(threads, Dimension(matrix.rows, 1, cost=8, parts=parts))
    loop = _Loop(routine_address(routine, host.folder), problem.out_channels * itemsize)
    fixed, items = (loop, np.array([matrix], MATRIX)), np.array(spans, _ITEM)
    return Launch(_repeat_items, fixed, items, PIXELS_PER_ITEM * WORD, threads, host)


def _repeat_items(
    loop: _Loop,
    matrices: Any,
    items: Any,
    counter: int,
    x: int,
    b: int,
    epilogue: int,
    buffer: int,
    rows: int,
) -> None:
    while True:
        index = fetch_and_increment(counter)
        if index >= len(items):
            return
        first, count = items[index].first_row, items[index].rows
        list_rows(matrices[0], x, first, count, rows, 0)
        call(loop.routine, (rows, count, matrices[0].run, buffer + first * loop.pixel_bytes))
