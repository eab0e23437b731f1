"""Moving the channels of an operand from first to last, or back: a transpose of each image.

NumPy's strided copy can take longer than the convolution, most of all where a side is a power of
two, and it runs on one thread.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import attrs
import numpy as np

from rudatune.kernels.cpu.codegen.simd import Code
from rudatune.kernels.cpu.gemm.matrix import merge_axes, record_type
from rudatune.kernels.cpu.gemm.packing import SHUFFLE_BYTES, load_column, load_columns
from rudatune.kernels.cpu.host import Host, Kernel
from rudatune.kernels.cpu.parallel.launch import Launch
from rudatune.kernels.cpu.parallel.partition import useful_threads
from rudatune.kernels.tasks import Layout

MAX_VECTOR_BYTES = 32  # so that the nine taps of a 3x3 filter fill a vector
MIN_IMAGE_ELEMENTS = 256  # each image is at least one work item, and tiny items are slow
BLOCK_ROWS, BLOCK_COLUMNS = 256, 64  # of one work item, so that what it writes stays in the cache

_ITEM = record_type(["source", "target", "rows", "columns"])


class _Steps(NamedTuple):
    source_row: int
    target_row: int


@attrs.frozen(kw_only=True)
class TransposeBlocks:
    """A whole loop for `Launch`: each item's rows of `a` become columns of `out`.

    It takes `lanes` rows at a time. If fewer are left, it starts earlier and copies some rows
    twice. Those may belong to another thread's item, which is harmless: both write the same values.
    """

    itemsize: int
    lanes: int
    arguments = 7

    def emit(self, code: Code) -> None:
        parameters, counter, a, _, _, out, _ = code.arguments
        source_row, target_row, items, count = (code.entry(parameters, at) for at in range(4))
        side = SHUFFLE_BYTES // self.itemsize
        with code.each_item(counter, count) as item:
            source, target, rows, columns = (code.entry(items, item * 4 + at) for at in range(4))
            squares_end = columns // side * side
            with code.loop(0, rows, self.lanes) as strip:
                first = strip.at_most(rows - self.lanes)
                sources = [a + source + (first + lane) * source_row for lane in range(self.lanes)]
                start = out + target + first * self.itemsize
                with code.loop(0, squares_end, side) as column:
                    vectors = load_columns(code, sources, code.opaque(column * self.itemsize))
                    for index, vector in enumerate(vectors):
                        code.store(vector, start, (column + index) * target_row)
                with code.loop(squares_end, columns) as column:
                    vector = load_column(code, sources, column * self.itemsize)
                    code.store(vector, start, column * target_row)


def plan_transpose(source: Layout, target: Layout, itemsize: int, host: Host) -> Kernel | None:
    """A kernel that copies `a` to `out`, both `[images, *pixels, channels]` and of aligned floats.

    `None` unless one has contiguous channels and the other contiguous pixels.
    """
    shape, lanes = source.shape, min(host.vector_bytes, MAX_VECTOR_BYTES) // itemsize
    pixel_axes = [
        merge_axes(list(zip(shape[1:-1], each.strides[1:-1], strict=True)))
        for each in (source, target)
    ]
    if any(len(axes) != 1 for axes in pixel_axes) or math.prod(shape[1:]) < MIN_IMAGE_ELEMENTS:
        return None
    ((pixels, source_pixel),), ((_, target_pixel),) = pixel_axes
    if source_pixel == target.strides[-1] == itemsize:
        rows, columns, steps = shape[-1], pixels, _Steps(source.strides[-1], target_pixel)
    elif source.strides[-1] == target_pixel == itemsize:
        rows, columns, steps = pixels, shape[-1], _Steps(source_pixel, target.strides[-1])
    else:
        return None
    if rows < lanes:
        return None
    image, row, column = np.ogrid[: shape[0], :rows:BLOCK_ROWS, :columns:BLOCK_COLUMNS]
    items = np.empty((image.size, row.size, column.size), _ITEM)
    items["source"] = image * source.strides[0] + row * steps.source_row + column * itemsize
    items["target"] = image * target.strides[0] + column * steps.target_row + row * itemsize
    items["rows"] = np.minimum(rows - row, BLOCK_ROWS)
    items["columns"] = np.minimum(columns - column, BLOCK_COLUMNS)
    # Moving a vector between distant caches takes as long as several multiply-adds.
    threads = useful_threads(host, 8 * math.prod(shape) // lanes)
    routine = TransposeBlocks(itemsize=itemsize, lanes=lanes)
    return Launch(routine, (steps,), items.ravel(), 0, threads, host)
