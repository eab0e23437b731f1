"""Planning a Winograd pass: its matrices, block sizes, scratch memory and work items."""

from __future__ import annotations

import functools
import itertools
import math
from typing import Any, NamedTuple

import numpy as np

from rudatune.errors import Unsupported
from rudatune.kernels.cpu.activation import activation_words
from rudatune.kernels.cpu.codegen.compiler import routine_address
from rudatune.kernels.cpu.codegen.simd import WORD
from rudatune.kernels.cpu.epilogue import with_residual_apart
from rudatune.kernels.cpu.gemm.conv_maps import phases_by_axis
from rudatune.kernels.cpu.gemm.implicit_gemm import product_tile
from rudatune.kernels.cpu.gemm.matrix import record_type
from rudatune.kernels.cpu.gemm.packing import CopyRows, TransposeRows
from rudatune.kernels.cpu.gemm.register_tile import UNROLL, ProductTile
from rudatune.kernels.cpu.host import Host, Kernel, ceil_div, even_block, odd_lines, register_tiles
from rudatune.kernels.cpu.panels import Panels, panel_width, reading
from rudatune.kernels.cpu.parallel.launch import Launch, PartialSums
from rudatune.kernels.cpu.parallel.partition import Dimension, split_work, useful_threads
from rudatune.kernels.cpu.parallel.scratch import lay_out
from rudatune.kernels.cpu.winograd.loops import Loop, Scratch, Windows, convolve_items, wgrad_items
from rudatune.kernels.cpu.winograd.matrices import (
    AxisMatrices,
    Rows,
    dgrad_matrices,
    forward_matrices,
    transposed,
)
from rudatune.kernels.cpu.winograd.refusals import refusing_unsafe_values
from rudatune.kernels.cpu.winograd.transforms import Transform
from rudatune.kernels.cpu.winograd.volumes import plan_volume
from rudatune.kernels.tasks import ITEMSIZE, ConvTask, Layout

WORKSPACE_BYTES = 40 << 20  # over the threads
THREAD_BYTES = 12 << 20
KEPT_FILTER_BYTES = 4 << 20
TILES_WITH_KEPT_FILTERS = 24
TILES_PER_FILTER_TRANSFORM = 128
DEPTH_BLOCK = 256
MIN_DEPTH_BLOCK = 64
COLUMN_BLOCK = 64
MAX_CHAIN = 256  # blocks of tiles added one after another

_ITEM = record_type(["out_offset", "group", "first_tile", "tiles", "first_column", "columns"])


class _BlockSizes(NamedTuple):
    """The cache blocking: tiles, summed channels and result channels in one block."""

    tiles: int
    depth: int
    columns: int
    keeps_filters: bool = False


def plan_winograd(task: ConvTask, host: Host, *, tile: int) -> Kernel:
    """`tile` is the results along each axis, for each phase of a strided dgrad."""
    plan = functools.partial(_plan_planes, tile)
    is_volume = len(task.problem.kernel) == 3
    kernel = plan_volume(plan, task, host) if is_volume else plan(task, host, False)
    return refusing_unsafe_values(kernel, task, host)


def _plan_planes(tile: int, task: ConvTask, host: Host, accumulates: bool) -> Kernel:
    planner = _Planner(task, host, tile, accumulates)
    return planner.wgrad() if task.conv_pass == "wgrad" else planner.convolution()


def _matrices(task: ConvTask, tile: int) -> tuple[AxisMatrices, AxisMatrices]:
    problem = task.problem
    if max(problem.dilation) > 1:
        raise Unsupported("it takes no dilation")
    if all(kernel <= stride for kernel, stride in zip(problem.kernel, problem.stride, strict=True)):
        raise Unsupported("the windows do not overlap, so no multiplication can be saved")
    if any(
        stride > 2 or kernel > 5
        for kernel, stride in zip(problem.kernel, problem.stride, strict=True)
    ):
        raise Unsupported("it takes kernels up to 5, and strides up to 2")
    matrices = [forward_matrices(1, 1, 1, 0)]
    for axis, (kernel, stride) in enumerate(zip(problem.kernel, problem.stride, strict=True)):
        size = 1 if kernel == 1 else tile
        if task.conv_pass == "dgrad":
            matrices.append(dgrad_matrices(size, kernel, stride, phases_by_axis(problem)[axis]))
        else:
            matrices.append(forward_matrices(size, kernel, stride, problem.padding[axis][0]))
    return matrices[-2], matrices[-1]


class _Planner:
    """The sizes that the plans of all three passes start from."""

    def __init__(self, task: ConvTask, host: Host, tile: int, accumulates: bool) -> None:
        self.task, self.host, self.itemsize = task, host, ITEMSIZE[task.dtype]
        self.down, self.across = _matrices(task, tile)
        self.tile: ProductTile = product_tile(
            self.itemsize, host, *register_tiles(host.registers)[0]
        )
        self.tiled = task.b if task.conv_pass == "wgrad" else task.out
        self.groups = task.problem.groups
        self.depth = task.a.shape[-1] // self.groups
        self.columns = self.tiled.shape[-1] // self.groups
        if min(self.depth, self.columns) < self.tile.lanes:
            raise Unsupported(f"it needs at least {self.tile.lanes} channels in a group")
        self.accumulates = accumulates
        if accumulates and self.columns % self.tile.lanes:  # a ragged vector is stored twice
            raise Unsupported(f"with three axes, channels must be multiples of {self.tile.lanes}")
        height, width = (1, *self.tiled.shape[1:-1])[-2:]
        self.grid = (
            ceil_div(height, len(self.down.result)),
            ceil_div(width, len(self.across.result)),
        )
        self.tiles = task.problem.batch * math.prod(self.grid)
        self.products = len(self.down.data) * len(self.across.data)
        self.filter_values = len(self.down.filter) * len(self.across.filter)
        self.taps = math.prod(task.problem.kernel)
        work = self.groups * self.tiles * self.products * self.depth * self.columns
        self.threads = useful_threads(host, work // self.tile.lanes)
        self.thread_bytes = min(THREAD_BYTES, WORKSPACE_BYTES // self.threads)
        self.finishes = bool(task.residual or task.activation)
        self.is_ragged = self.columns % self.tile.lanes != 0
        # Packed filters are not kept transformed. That would take up to four times the memory,
        # and reading so much from memory takes longer than the transform does.
        self.panels, self.panel_width = None, self.tile.width
        if task.packed and not self.is_ragged:
            self.panel_width = panel_width(self.columns, self.tile.width, self.tile.lanes)
            sizes = self.groups, self.columns, self.taps * self.depth, self.panel_width
            self.panels = Panels(*sizes, self.itemsize)

    def convolution(self) -> Kernel:
        tile, is_forward = self.tile, self.task.conv_pass == "forward"
        filter_bytes = self.filter_values * self.depth * self.columns * self.itemsize
        keeps_filters = self.tiles > TILES_PER_FILTER_TRANSFORM and filter_bytes <= min(
            KEPT_FILTER_BYTES, self.thread_bytes // 2
        )
        parts = split_work(
            self.threads,
            Dimension(self.groups, 1, cost=0, parts=self.groups),
            Dimension(self.tiles, tile.rows, cost=1 if keeps_filters else 6),
            Dimension(self.columns // tile.lanes, tile.vectors, cost=3),
        )
        tile_bytes = self.products * (self.depth + COLUMN_BLOCK) * self.itemsize
        max_tiles = TILES_WITH_KEPT_FILTERS if keeps_filters else TILES_PER_FILTER_TRANSFORM
        if keeps_filters and self.panels:
            # Filters that fit in the L2 cache should stay there, and others be read less often.
            fits = filter_bytes <= self.host.l2_bytes // 2
            max_tiles = max_tiles // 2 if fits else max_tiles * 2
        max_tiles = min(max_tiles, self.thread_bytes // 2 // tile_bytes)
        tiles = even_block(max(count for _, count in parts[1]), max_tiles, tile.rows)
        # Shallow blocks keep the transformed filters in the L2 cache, but pass over the sums more
        # often. That pays where there are fewer tiles than such a block is deep.
        row_bytes = self.filter_values * COLUMN_BLOCK * self.itemsize
        shallow = min(max(self.host.l2_bytes // 2 // row_bytes, MIN_DEPTH_BLOCK), DEPTH_BLOCK)
        is_shallow = self.panels and not keeps_filters and tiles <= shallow
        blocks = _BlockSizes(
            tiles=tiles,
            depth=even_block(self.depth, shallow if is_shallow else DEPTH_BLOCK, UNROLL),
            columns=even_block(self.columns, COLUMN_BLOCK, tile.width),
            keeps_filters=keeps_filters,
        )
        pack = (TransposeRows if is_forward else CopyRows)(
            itemsize=self.itemsize, lanes=tile.lanes, width=tile.width
        )
        loop, tables = self._loop(
            blocks,
            data_row=self.depth,
            sum_rows=blocks.tiles,
            pack_filters=0 if self.panels else routine_address(pack, self.host.folder),
            transform_filters=self._transform(self.down.filter, self.across.filter),
        )
        slots = ceil_div(self.depth, blocks.depth) * ceil_div(self.columns, blocks.columns)
        floats = (
            self.products * loop.data_step,
            (slots if keeps_filters else 1) * self.filter_values * loop.filter_step,
            self.products * loop.sum_step,
            self.taps * loop.filter_step,
        )
        results = self._transform(self.down.result, self.across.result, True, self.finishes)
        target, items = self._result_windows(results), self._items(parts, 0)
        kernel = reading(
            self.panels, self._launch(convolve_items, loop, target, floats, items, tables)
        )
        return with_residual_apart(kernel, self.task) if self.is_ragged else kernel

    def wgrad(self) -> Kernel:
        tile = self.tile
        if self.depth % tile.lanes or self.columns % tile.lanes:
            raise Unsupported(f"a group's channels must be multiples of {tile.lanes}")
        out_bytes = math.prod(self.task.out.shape) * self.itemsize
        max_parts = PartialSums.max_parts(out_bytes)
        chains = ceil_div(self.tiles, TILES_PER_FILTER_TRANSFORM * MAX_CHAIN)
        parts = split_work(
            self.threads,
            Dimension(self.groups, 1, cost=0, parts=self.groups),
            Dimension(
                self.tiles, UNROLL, cost=8, parts=min(chains, max_parts), max_parts=max_parts
            ),
            Dimension(self.columns // tile.lanes, tile.vectors, cost=3),
        )
        items = self._items(parts, out_bytes)
        block = max(COLUMN_BLOCK, tile.width)
        channel_blocks = ceil_div(self.depth, block), ceil_div(int(items["columns"].max()), block)
        tile_bytes = self.products * sum(channel_blocks) * odd_lines(block * self.itemsize)
        max_tiles = min(TILES_PER_FILTER_TRANSFORM, self.thread_bytes * 3 // 4 // tile_bytes)
        blocks = _BlockSizes(even_block(int(items["tiles"].max()), max_tiles, UNROLL), block, block)
        filters = transposed(self.down.filter), transposed(self.across.filter)
        loop, tables = self._loop(
            blocks,
            data_row=block,
            sum_rows=block,
            pack_filters=0,
            transform_filters=self._transform(*filters, True),
        )
        operands = (count * self.products * loop.data_step for count in channel_blocks)
        floats = (*operands, self.filter_values * loop.sum_step, 0)
        results = transposed(self.down.result), transposed(self.across.result)
        grad = self._result_windows(self._transform(*results))
        launch = self._launch(wgrad_items, loop, grad, floats, items, tables)
        if len(parts[1]) == 1:
            return launch
        shape, strides = self.task.out[:2]
        return PartialSums(launch, len(parts[1]), shape, strides, self.itemsize)

    def _transform(
        self, down: Rows, across: Rows, adds: bool = False, finishes: bool = False
    ) -> int:
        vectors = {"itemsize": self.itemsize, "lanes": self.tile.lanes}
        routine = Transform(**vectors, down=down, across=across, adds=adds, finishes=finishes)
        return routine_address(routine, self.host.folder)

    def _items(self, parts: list[list[tuple[int, int]]], part_bytes: int) -> Any:
        groups, tiles, vectors = parts
        starts = [first * self.tile.lanes for first, _ in vectors]
        columns = [(low, high - low) for low, high in itertools.pairwise([*starts, self.columns])]
        choices = itertools.product(groups, columns, enumerate(tiles))
        items = [
            (part * part_bytes, group, *tile_span, *column_span)
            for (group, _), column_span, (part, tile_span) in choices
        ]
        return np.array(items, _ITEM)

    def _loop(
        self, blocks: _BlockSizes, *, data_row: int, sum_rows: int, **routines: int
    ) -> tuple[Loop, tuple[Any, ...]]:
        """The loop, and the arrays whose addresses it holds."""
        pairs = itertools.product(self.down.filter_of, self.across.filter_of)
        values = [down * len(self.across.filter) + across for down, across in pairs]
        filter_of = np.array(
            [(each, each in values[:at]) for at, each in enumerate(values)], np.int64
        )
        zeros = np.zeros(max(self.depth, self.columns) * self.itemsize, np.uint8)
        data_pitch, sum_pitch = (
            odd_lines(row * self.itemsize) for row in (data_row, blocks.columns)
        )
        panel_step = odd_lines(blocks.depth * self.panel_width * self.itemsize)
        plain_group_step = self.columns * self.taps * self.depth * self.itemsize
        loop = Loop(
            tile=routine_address(self.tile, self.host.folder),
            **routines,
            zeros=zeros.ctypes.data,
            filter_of=filter_of.ctypes.data,
            itemsize=self.itemsize,
            lanes=self.tile.lanes,
            tile_rows=self.tile.rows,
            tile_width=self.tile.width,
            tiles_down=self.grid[0],
            tiles_across=self.grid[1],
            products=self.products,
            filter_values=self.filter_values,
            taps=self.taps,
            is_forward=int(self.task.conv_pass == "forward"),
            accumulates=int(self.accumulates),
            finishes=int(self.finishes),
            keeps_filters=int(blocks.keeps_filters),
            tile_block=blocks.tiles,
            depth_block=blocks.depth,
            column_block=blocks.columns,
            data_pitch=data_pitch,
            data_step=odd_lines(blocks.tiles * data_pitch),
            sum_pitch=sum_pitch,
            sum_step=odd_lines(sum_rows * sum_pitch),
            panel_width=self.panel_width,
            panel_step=panel_step,
            filter_step=odd_lines(ceil_div(blocks.columns, self.tile.width) * panel_step),
            weights_group_step=self.panels.group_step if self.panels else plain_group_step,
        )
        return loop, (zeros, filter_of)

    def _result_windows(self, transform: int) -> Windows:
        size = len(self.down.result), len(self.across.result)
        return _windows(self.tiled, transform, self.columns, (0, 0, *size, *size))

    def _launch(
        self,
        function: Any,
        loop: Loop,
        second: Windows,
        floats: tuple[int, ...],
        items: Any,
        tables: tuple[Any, ...],
    ) -> Launch:
        down, across = self.down, self.across
        geometry = (
            *(down.window_start, across.window_start, down.window_step, across.window_step),
            *(len(down.data[0]), len(across.data[0])),
        )
        source = _windows(
            self.task.a, self._transform(down.data, across.data), self.depth, geometry
        )
        entries = max(self.products, loop.tile_block, loop.depth_block, loop.column_block) + 32
        offsets, size = lay_out([*floats, *[entries * WORD] * (len(Scratch._fields) - len(floats))])
        if size > WORKSPACE_BYTES:
            raise Unsupported(f"these channels would need {size >> 20} MB of workspace")
        threads = min(self.threads, WORKSPACE_BYTES // size)
        fixed = (loop, source, second, Scratch(*offsets))
        activation = activation_words(self.task, self.host)
        return Launch(
            function,
            fixed,
            items,
            size,
            threads,
            self.host,
            keep_alive=tables,
            activation=activation,
        )


def _windows(layout: Layout, transform: int, channels: int, geometry: tuple[int, ...]) -> Windows:
    sizes, steps = (1, *layout.shape[1:-1])[-2:], (0, *layout.strides[1:-1])[-2:]
    return Windows(transform, channels, layout.strides[0], *steps, *sizes, *geometry)
