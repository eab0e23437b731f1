"""Passes that go along the lines of the wide activation, and read the narrow one by its taps.

The narrow activation is small, so it is copied with its padding. Then every term of the sum, a
tap and a narrow channel, lies at one fixed offset from its pixel, and no tile meets an edge.

With few input channels, that gives the forward pass and wgrad. With few output channels and no
stride, it gives dgrad and wgrad.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from rudatune.errors import Unsupported
from rudatune.kernels.cpu.activation import BIAS, CLAMP, RESIDUAL, SILU, activation_words
from rudatune.kernels.cpu.codegen.compiler import compiled_part, routine_address
from rudatune.kernels.cpu.codegen.intrinsics import call, fetch_and_increment, table_at
from rudatune.kernels.cpu.codegen.simd import WORD
from rudatune.kernels.cpu.epilogue import with_residual_apart
from rudatune.kernels.cpu.few_channels.routines import WidenPixels
from rudatune.kernels.cpu.gemm.matrix import record_type
from rudatune.kernels.cpu.gemm.product import MAX_CHAIN
from rudatune.kernels.cpu.gemm.register_tile import SEGMENT_WORDS, ProductTile
from rudatune.kernels.cpu.host import NO_EPILOGUE, Epilogue, Host, Kernel, ceil_div
from rudatune.kernels.cpu.limits import MAX_NARROW_CHANNELS, MAX_NARROW_TERMS
from rudatune.kernels.cpu.panels import Panels, reading
from rudatune.kernels.cpu.parallel.launch import Launch, PartialSums
from rudatune.kernels.cpu.parallel.partition import Dimension, split_work, useful_threads
from rudatune.kernels.cpu.staging import check_workspace
from rudatune.kernels.cpu.views import Array, aligned_empty, float_type, view_of
from rudatune.kernels.tasks import ITEMSIZE, ConvTask, dense

PIECE_BYTES = 24 << 10  # of the wide activation; wgrad reads a piece once for each tile of terms
MIN_PIECE = 64  # pixels

_ITEM = record_type(["out_offset", "first_piece", "pieces"])
_AXIS = record_type(["size", "narrow_step", "wide_step"])


class _Loop(NamedTuple):
    """The parameters that all work items of a kernel share."""

    routine: int
    offsets: int  # a table: of each term, from its pixel in the narrow activation
    terms: int
    channels: int  # the wide ones
    itemsize: int
    pieces: int  # in a line
    tile_rows: int
    tile_width: int


def plan_few_channels(task: ConvTask, host: Host, *, rows: int, vectors: int) -> Kernel:
    planner = _Planner(task, host)
    return (
        planner.wgrad(rows, vectors) if task.conv_pass == "wgrad" else planner.widen(rows, vectors)
    )


class _Planner:
    """Which operand is the narrow one, and where each term lies in its padded copy."""

    def __init__(self, task: ConvTask, host: Host) -> None:
        problem, self.task, self.host = task.problem, task, host
        self.itemsize = ITEMSIZE[task.dtype]
        self.lanes = host.vector_bytes // self.itemsize
        self.narrow_is_x = task.conv_pass == "forward" or (
            task.conv_pass == "wgrad" and problem.in_channels <= problem.out_channels
        )
        self.narrow, self.wide = task.a, task.b if task.conv_pass == "wgrad" else task.out
        if task.conv_pass == "wgrad" and not self.narrow_is_x:
            self.narrow, self.wide = self.wide, self.narrow
        few, self.channels = self.narrow.shape[-1], self.wide.shape[-1]
        self.terms = math.prod(problem.kernel) * few
        if problem.groups > 1 or few > MAX_NARROW_CHANNELS or self.channels < self.lanes:
            raise Unsupported(
                f"it takes one group, with up to {MAX_NARROW_CHANNELS} channels on the side that "
                f"it reads by taps, and {self.lanes} or more on the other"
            )
        if self.terms > MAX_NARROW_TERMS:
            raise Unsupported(f"its sum would have {self.terms} terms, over {MAX_NARROW_TERMS}")
        if not self.narrow_is_x and max(problem.stride) > 1:
            raise Unsupported("with few output channels it takes no stride")
        self._map_terms()
        self.threads = useful_threads(
            host, math.prod(self.wide.shape) // self.lanes * (self.terms + 4)
        )

    def _map_terms(self) -> None:
        problem, narrow = self.task.problem, self.narrow
        taps, shape, self.inside = [], [narrow.shape[0]], [slice(None)]
        for axis, size in enumerate(narrow.shape[1:-1]):
            # The positions that the first wide pixel reads, and the last one that any does.
            reads = np.arange(problem.kernel[axis]) * problem.dilation[axis]
            reads = (reads - problem.padding[axis][0]) * (1 if self.narrow_is_x else -1)
            last = int(reads.max()) + (self.wide.shape[axis + 1] - 1) * problem.stride[axis]
            before = max(-int(reads.min()), 0)
            taps.append(reads + before)
            shape.append(before + max(size, last + 1))
            self.inside.append(slice(before, before + size))
        self.padded_shape, steps = (*shape, narrow.shape[-1]), narrow.strides
        if self.padded_shape != narrow.shape:
            needed = math.prod(self.padded_shape) * self.itemsize
            check_workspace(needed, [narrow, self.wide], self.task.dtype)
            steps = dense(self.padded_shape, self.itemsize).strides
        positions = np.ix_(*taps, np.arange(narrow.shape[-1]))
        offsets: Any = sum(each * step for each, step in zip(positions, steps[1:], strict=True))
        self.offsets = offsets.ravel().astype(np.int64)
        pixel_steps = [step * by for step, by in zip(steps, (1, *problem.stride), strict=False)]
        axes = list(zip(self.wide.shape[:-1], pixel_steps, self.wide.strides[:-1], strict=True))
        self.axes = np.array([(1, 0, 0)] * (4 - len(axes)) + axes, _AXIS)

    def padded(self, address: int) -> Array:
        view = view_of(address, self.narrow, self.task.dtype)
        if self.padded_shape == view.shape:
            return view
        copy = np.zeros(self.padded_shape, view.dtype)
        copy[tuple(self.inside)] = view
        return copy

    def widen(self, rows: int, vectors: int) -> Kernel:
        task, dtype = self.task, float_type(self.itemsize)
        tile = WidenPixels(
            itemsize=self.itemsize,
            lanes=self.lanes,
            rows=min(rows, self.wide.shape[-2]),
            vectors=min(vectors, self.channels // self.lanes),
        )
        launch, _ = self._launch(_widen_items, tile, 16 * PIECE_BYTES, 0)
        taps, zeros = math.prod(task.problem.kernel), np.zeros(self.channels, dtype)
        order = (1, 2, 0) if self.narrow_is_x else (1, 0, 2)  # to [tap, narrow, wide]

        def run(a: int, b: int, epilogue: Epilogue, out: int) -> None:
            if not task.packed:
                weights = view_of(b, task.b, task.dtype).reshape(task.b.shape[0], taps, -1)
                packed = aligned_empty((self.terms, self.channels), dtype)
                packed.reshape(taps, -1, self.channels)[...] = weights.transpose(order)
                b = packed.ctypes.data
            narrow = self.padded(a)
            launch(narrow.ctypes.data, b, (epilogue[0] or zeros.ctypes.data, epilogue[1]), out)

        panels = Panels(1, self.channels, self.terms, self.channels, self.itemsize)
        return with_residual_apart(reading(panels if task.packed else None, run), task)

    def wgrad(self, rows: int, vectors: int) -> Kernel:
        """The GEMM tile, with terms as its rows. It reads both operands in place."""
        task, dtype = self.task, float_type(self.itemsize)
        if self.channels % self.lanes:
            raise Unsupported(f"the wide side's channels must be a multiple of {self.lanes}")
        tile = ProductTile(
            itemsize=self.itemsize, lanes=self.lanes, rows=rows, vectors=vectors, streams_b=True
        )
        part_bytes = self.terms * self.channels * self.itemsize
        launch, parts = self._launch(_sum_items, tile, PIECE_BYTES, part_bytes)
        taps = math.prod(task.problem.kernel)
        order = (2, 0, 1) if self.narrow_is_x else (1, 0, 2)  # from [tap, narrow, wide]

        def run(x: int, grad: int, epilogue: Epilogue, out: int) -> None:
            narrow, wide = (self.padded(x), grad) if self.narrow_is_x else (self.padded(grad), x)
            partials = aligned_empty((parts, taps, self.terms // taps, self.channels), dtype)
            partials[...] = 0
            launch(narrow.ctypes.data, wide, NO_EPILOGUE, partials.ctypes.data)
            with np.errstate(all="ignore"):
                total = partials.sum(axis=0).transpose(order)
            view_of(out, task.out, task.dtype).reshape(total.shape)[...] = total

        return run

    def _launch(
        self, loop: Callable[..., None], tile: Any, piece_bytes: int, part_bytes: int
    ) -> tuple[Launch, int]:
        """Each line is cut into pieces of about one size. Also returns the number of items."""
        piece = max(piece_bytes // (self.channels * self.itemsize), MIN_PIECE)
        pieces = ceil_div(self.wide.shape[-2], piece)
        total = math.prod(self.wide.shape[:-2]) * pieces
        dimension = Dimension(total, 1, cost=0.1)
        if part_bytes:
            max_parts = PartialSums.max_parts(part_bytes)
            parts = min(ceil_div(total, MAX_CHAIN), max_parts)
            dimension = Dimension(total, 1, cost=1, parts=parts, max_parts=max_parts)
        (spans,) = split_work(self.threads, dimension)
        items = np.array([(part * part_bytes, *span) for part, span in enumerate(spans)], _ITEM)
        parameters = _Loop(
            *(routine_address(tile, self.host.folder), self.offsets.ctypes.data, self.terms),
            *(self.channels, self.itemsize, pieces, tile.rows, tile.vectors * self.lanes),
        )
        size = max(2 * tile.rows + SEGMENT_WORDS, piece) * WORD
        launch = Launch(
            loop,
            (parameters, self.axes),
            items,
            size,
            self.threads,
            self.host,
            keep_alive=self.offsets,
            activation=activation_words(self.task, self.host),
        )
        return launch, len(items)


def _widen_items(
    loop: _Loop,
    axes: Any,
    items: Any,
    counter: int,
    narrow: int,
    weights: int,
    epilogue: int,
    out: int,
    scratch: int,
) -> None:
    x, block = axes[3], table_at(epilogue)
    while True:
        index = fetch_and_increment(counter)
        if index >= len(items):
            return
        item = items[index]
        for piece in range(item.first_piece, item.first_piece + item.pieces):
            narrow_at, wide_at, pixels = _locate(loop, axes, piece)
            line = (narrow + narrow_at, x.narrow_step, out + wide_at, x.wide_step, pixels)
            terms = (loop.channels, loop.offsets, loop.terms, weights)
            residual = block[RESIDUAL] + wide_at if block[RESIDUAL] else 0
            call(loop.routine, (*line, *terms, block[BIAS], residual, block[CLAMP]))
            if block[SILU]:
                for pixel in range(pixels):
                    table_at(scratch)[pixel] = out + pixel * x.wide_step
                call(block[SILU], (scratch, pixels, wide_at, loop.channels))


def _sum_items(
    loop: _Loop,
    axes: Any,
    items: Any,
    counter: int,
    narrow: int,
    wide: int,
    epilogue: int,
    out: int,
    scratch: int,
) -> None:
    x, row_bytes, rows = axes[3], loop.channels * loop.itemsize, loop.tile_rows
    a_rows, out_rows, segment = scratch, scratch + rows * WORD, scratch + 2 * rows * WORD
    while True:
        index = fetch_and_increment(counter)
        if index >= len(items):
            return
        item = items[index]
        for piece in range(item.first_piece, item.first_piece + item.pieces):
            narrow_at, wide_at, pixels = _locate(loop, axes, piece)
            table_at(segment)[0], table_at(segment)[1] = narrow_at, pixels
            for first in range(0, loop.terms, rows):
                for row in range(rows):
                    term = min(first + row, loop.terms - 1)
                    table_at(a_rows)[row] = narrow + table_at(loop.offsets)[term]
                    table_at(out_rows)[row] = out + term * row_bytes
                left = (a_rows, 0, x.narrow_step, segment, 1)
                right = (wide + wide_at, x.wide_step, loop.tile_width * loop.itemsize)
                result = (out_rows, item.out_offset, min(rows, loop.terms - first), loop.channels)
                call(loop.routine, (*left, *right, *result, 0, 1, 0, 0, a_rows, 0, 0))


@compiled_part
def _locate(loop: _Loop, axes: Any, piece: int) -> tuple[int, int, int]:
    """A piece's offsets in the narrow and the wide activation, and its number of pixels."""
    rest, part = divmod(piece, loop.pieces)
    start, end = axes[3].size * part // loop.pieces, axes[3].size * (part + 1) // loop.pieces
    narrow, wide = start * axes[3].narrow_step, start * axes[3].wide_step
    for axis in range(2, -1, -1):
        rest, at = divmod(rest, axes[axis].size)
        narrow, wide = narrow + at * axes[axis].narrow_step, wide + at * axes[axis].wide_step
    return narrow, wide, end - start
