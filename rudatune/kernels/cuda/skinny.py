"""Matmul with only a few rows or columns. The time goes into reading the other operand, once.

A warp takes a few rows of the narrow operand and some columns of the wide one. Its lanes divide
k between them, so that every load is a coalesced chunk, and reduce by shuffles at the end.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import attrs

from rudatune.kernels.cuda import instructions as isa
from rudatune.kernels.cuda.activation import Epilogue, activated
from rudatune.kernels.cuda.compiler import KernelSource
from rudatune.kernels.cuda.elements import Element
from rudatune.kernels.cuda.gemm.index_map import GemmProblem, take_split
from rudatune.kernels.cuda.gemm.matmul_map import (
    BATCH_AXES,
    MatmulShape,
    locate_problem,
    matmul_shape,
)
from rudatune.kernels.cuda.instructions import WARP
from rudatune.kernels.cuda.matrices import bias_row, fold_batch_into_rows, matrices, runs_along_k
from rudatune.kernels.cuda.parameters import Divisor, Int32, ceil_div, divisor, unravel
from rudatune.kernels.cuda.plans import (
    Gpu,
    LaunchPlan,
    PlannedEpilogue,
    fit_leading_axes,
    require_32_bit_indices,
)
from rudatune.kernels.cuda.repack import (
    chunked,
    limit_splits,
    output_with_residual,
    split_activation,
    unpack_output,
)
from rudatune.kernels.cuda.tracing import Value, changed_if, traced
from rudatune.kernels.tasks import MatmulTask

ROWS = (1, 4, 8)  # the candidates' rows per warp

_WARPS = 4
_WARPS_TO_FILL = 16  # on a multiprocessor, to keep enough loads in flight
_MIN_SPLIT_STEPS = 4
_MAX_SPLIT_STEPS = 1024  # bounds the rounding error of a lane's running sum


class WarpGrid(NamedTuple):
    """How warps cover the result. Its offsets count elements, as it may have any strides."""

    m: Int32
    n: Int32
    splits: Divisor
    row_tiles: Divisor
    column_tiles: Divisor
    warps: Int32
    out_column_stride: Int32
    split_stride: Int32
    bias_row_stride: Int32  # the bias runs down the rows if the product is transposed
    bias_column_stride: Int32


class ThreadWork(NamedTuple):
    """A lane's first row and column, and its distance along k from the warp's first lane."""

    problem: GemmProblem
    row: Value
    column: Value
    k: Value


@attrs.frozen(kw_only=True)
class Skinny:
    """The kernel for `rows` rows of the narrow operand per warp."""

    rows: int
    k_major: bool  # of the wide operand; the narrow one always is
    element: Element
    threads = _WARPS * WARP
    shared_bytes = 0

    @property
    def column_lanes(self) -> int:
        return 1 if self.k_major else 8

    @property
    def lane_columns(self) -> int:
        return 4 if self.k_major else self.element.per_chunk

    @property
    def columns(self) -> int:
        return self.column_lanes * self.lane_columns

    @property
    def step(self) -> int:
        """The k that a warp covers at once."""
        return WARP // self.column_lanes * self.element.per_chunk

    def source(self) -> KernelSource:
        locate, add_step, store = traced(self._locate), traced(self._add_step), traced(self._store)
        zeros = traced(lambda: [self.element.zeros(self.lane_columns)] * self.rows)

        def skinny(
            a: Value, b: Value, out: Value, epilogue: Epilogue, grid: WarpGrid, shape: MatmulShape
        ) -> None:
            # a: [m, k]; b: [n, k] if k_major, else [k, n]; out: [splits, m, n]; all batched
            work, active = locate(grid, shape)
            if active:
                k, accum = work.problem.k_begin, zeros()
                while k < work.problem.k_end:
                    k, accum = add_step(a, b, grid, shape, work, k, accum)
                store(out, epilogue, grid, shape, work, accum)

        return KernelSource("skinny", skinny, 3, (Epilogue, WarpGrid, MatmulShape), BATCH_AXES)

    def _locate(self, grid: WarpGrid, shape: MatmulShape) -> tuple[ThreadWork, Value]:
        warp = isa.block_index() * _WARPS + isa.thread_index() // WARP
        lane = isa.thread_index() % WARP
        lengths = grid.splits, grid.column_tiles, grid.row_tiles
        index, split, column_tile, row_tile = unravel(warp, lengths)
        problem = locate_problem(shape, index)
        problem = take_split(problem, split, grid.splits, grid.split_stride, self.step)
        column = column_tile * self.columns + lane % self.column_lanes * self.lane_columns
        k = lane // self.column_lanes * self.element.per_chunk
        return ThreadWork(problem, row_tile * self.rows, column, k), warp < grid.warps

    def _add_step(
        self,
        a: Value,
        b: Value,
        grid: WarpGrid,
        shape: MatmulShape,
        work: ThreadWork,
        warp_k: Value,
        accum: Sequence[Sequence[Value]],
    ) -> Any:
        problem, k, width = work.problem, warp_k + work.k, self.element.per_chunk

        def numbers(start: Value, offset: Value, valid: Value) -> list[Value]:
            return self.element.decode(isa.load_chunk(isa.chunk_address(start, offset), valid))

        def along_k(start: Value, first: Value, stride: Value, line: Value, lines: Value) -> Any:
            return numbers(
                start, first + line * stride + k // width, (line < lines) & (k < problem.k_end)
            )

        if self.k_major:
            columns = [
                along_k(b, problem.b_offset, shape.b_line_stride, work.column + index, grid.n)
                for index in range(self.lane_columns)
            ]
            b_rows = [list(row) for row in zip(*columns, strict=True)]
        else:
            first, has_column = problem.b_offset + work.column // width, work.column < grid.n
            b_rows = [
                numbers(
                    b, first + (k + i) * shape.b_line_stride, has_column & (k + i < problem.k_end)
                )
                for i in range(width)
            ]
        updated = []
        for index, row in enumerate(accum):
            a_row = along_k(a, problem.a_offset, shape.a_line_stride, work.row + index, grid.m)
            for left, b_row in zip(a_row, b_rows, strict=True):
                row = [isa.fma(left, right, total) for right, total in zip(b_row, row, strict=True)]
            updated.append(row)
        return warp_k + self.step, updated

    def _store(
        self,
        out: Value,
        epilogue: Epilogue,
        grid: WarpGrid,
        shape: MatmulShape,
        work: ThreadWork,
        accum: Any,
    ) -> None:
        result, splits = self.element, self.element.accum
        for down, row_sums in enumerate(accum):
            row, columns = work.row + down, [work.column + j for j in range(len(row_sums))]
            first = work.problem.out_offset + row * shape.out_row_stride
            places = [(first + column * grid.out_column_stride).wide() for column in columns]
            exist = [work.k.equals(0) & (row < grid.m) & (column < grid.n) for column in columns]
            totals = list(map(self._add_lanes, row_sums))
            in_bias = [
                (row * grid.bias_row_stride + j * grid.bias_column_stride).wide() for j in columns
            ]
            for start, offsets in (epilogue.bias, in_bias), (epilogue.residual, places):
                totals = self._plus(start, offsets, exist, work, totals)
            totals = activated(epilogue.activation, totals)
            for place, total, valid in zip(places, totals, exist, strict=True):
                if splits != result:
                    splits.store(out + place * splits.size, total, valid & (grid.splits.value > 1))
                    valid &= grid.splits.value.equals(1)
                result.store(out + place * result.size, total, valid)

    def _plus(
        self,
        start: Value,
        offsets: list[Value],
        exist: list[Value],
        work: ThreadWork,
        totals: list[Value],
    ) -> list[Value]:
        """Adds the elements at these offsets, unless `start` is null or this is a later split."""

        def added() -> list[Value]:
            addresses = (start + offset * self.element.size for offset in offsets)
            terms = map(self.element.load, addresses, exist)
            return [total + term for total, term in zip(totals, terms, strict=True)]

        return changed_if(~start.equals(0) & work.problem.k_begin.equals(0), totals, added)

    def _add_lanes(self, total: Value) -> Value:
        accum, distance = self.element.accum, self.column_lanes
        while distance < WARP:
            total += accum.decode([isa.shuffle_xor(w, distance) for w in accum.encode([total])])[0]
            distance *= 2
        return total


def plan_skinny(gpu: Gpu, rows: int, task: MatmulTask) -> LaunchPlan:
    a, b, out, residual = matrices(task)
    bias = bias_row(task)
    require_32_bit_indices(a, b, out, bias, residual)
    a, b, out, residual = fold_batch_into_rows(a, b, out, residual)
    bias_strides = [0, bias.strides[0] // bias.itemsize if bias else 0]
    if out.shape[-1] < out.shape[-2]:  # then compute the transpose
        a, b, out, residual = b, a, out.moved(-1, -2), residual and residual.moved(-1, -2)
        bias_strides = bias_strides[::-1]
    *batch, m, n = out.shape
    variant = Skinny(rows=rows, k_major=runs_along_k(b), element=Element(task.dtype, gpu.arch))

    plan = LaunchPlan(gpu)
    a, b = chunked(plan, a), chunked(plan, b if variant.k_major else b.moved(-1, -2))
    row_tiles, column_tiles = ceil_div(m, rows), ceil_div(n, variant.columns)
    steps = ceil_div(task.k, variant.step)
    room = gpu.multiprocessors * _WARPS_TO_FILL // (math.prod(batch) * row_tiles * column_tiles)
    wanted = max(min(room, steps // _MIN_SPLIT_STEPS), ceil_div(steps, _MAX_SPLIT_STEPS))
    splits = limit_splits(out, wanted)
    output, residual = output_with_residual(plan, out, residual, splits, in_chunks=False)
    now, later = split_activation(task.activation, splits)

    views = [a, b, output.first(), residual or output.first()]
    for *piece, addend in fit_leading_axes(views, 2, BATCH_AXES):
        unit = output.itemsize
        shape = matmul_shape(piece, task.k, out_unit=unit)
        warps = splits * math.prod(piece[2].shape[:-2]) * row_tiles * column_tiles
        tiles = divisor(splits), divisor(row_tiles), divisor(column_tiles)
        out_strides = output.strides[-1] // unit, output.strides[0] // unit
        grid = WarpGrid(m, n, *tiles, warps, *out_strides, *bias_strides)
        epilogue = PlannedEpilogue(bias, residual and addend, now)
        plan.launch(variant, ceil_div(warps, _WARPS), piece, grid, shape, epilogue=epilogue)
    unpack_output(plan, output, out, later)
    return plan
