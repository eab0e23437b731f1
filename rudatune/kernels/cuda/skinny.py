"""Matmul with only a few rows or columns. The time goes into reading the other operand, once.

A warp takes a few rows of the narrow operand and some columns of the wide one. Its lanes share
out k, so that every load is a coalesced chunk, and add up their sums by shuffles at the end.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import attrs

from rudatune.kernels.cuda import instructions as isa
from rudatune.kernels.cuda.compiler import Source
from rudatune.kernels.cuda.elements import Element
from rudatune.kernels.cuda.gemm.index_map import Job
from rudatune.kernels.cuda.gemm.matmul_map import BATCH_AXES, MatmulShape, locate_job, matmul_shape
from rudatune.kernels.cuda.instructions import WARP
from rudatune.kernels.cuda.matrices import fold_batch_into_rows, matrices, runs_along_k
from rudatune.kernels.cuda.parameters import (
    ADDRESS,
    Divisor,
    Int32,
    ceil_div,
    divisor,
    numba_type,
    unravel,
)
from rudatune.kernels.cuda.plans import Gpu, Plan, fit_leading_axes, require_32_bit_indices
from rudatune.kernels.cuda.repack import chunked, deliver, landing, split_sum
from rudatune.kernels.cuda.staging import Value, staged
from rudatune.kernels.tasks import MatmulTask

ROWS = (1, 4, 8)  # the candidates' rows per warp

_WARPS = 4
_WARPS_TO_FILL = 16  # on a multiprocessor, to keep enough loads in flight
_MIN_PART_STEPS = 4
_LONGEST_PART_STEPS = 1024  # bounds the rounding error of a lane's running sum


class Cover(NamedTuple):
    """How warps cover the result. Its offsets count elements, as it may have any strides."""

    m: Int32
    n: Int32
    row_tiles: Divisor
    column_tiles: Divisor
    warps: Int32
    out_column_stride: Int32
    in_parts: Int32


class Share(NamedTuple):
    """A lane's first row and column, and its distance along k from the warp's first lane."""

    job: Job
    row: Value
    column: Value
    k: Value


@attrs.frozen(kw_only=True)
class Skinny:
    rows: int
    k_major: bool  # of the wide operand; the narrow one always is
    element: Element
    threads = _WARPS * WARP
    shared_bytes = 0

    @property
    def arch(self) -> int:
        return self.element.arch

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

    def source(self) -> Source:
        locate, add_step, store = staged(self._locate), staged(self._add_step), staged(self._store)
        zeros = staged(lambda: [self.element.zeros(self.lane_columns)] * self.rows)

        def skinny(a: Value, b: Value, out: Value, cover: Cover, shape: MatmulShape) -> None:
            # a: [m, k]; b: [n, k] if k_major, else [k, n]; out: [parts, m, n]; all batched
            share, active = locate(cover, shape)
            if active:
                k, sums = share.job.k_begin, zeros()
                while k < share.job.k_end:
                    k, sums = add_step(a, b, cover, shape, share, k, sums)
                store(out, cover, shape, share, sums)

        shapes = numba_type(Cover), numba_type(MatmulShape, BATCH_AXES)
        return Source("skinny", skinny, (ADDRESS, ADDRESS, ADDRESS, *shapes))

    def _locate(self, cover: Cover, shape: MatmulShape) -> tuple[Share, Value]:
        warp = isa.block_index() * _WARPS + isa.thread_index() // WARP
        lane = isa.thread_index() % WARP
        index, column_tile, row_tile = unravel(warp, [cover.column_tiles, cover.row_tiles])
        column = column_tile * self.columns + lane % self.column_lanes * self.lane_columns
        k = lane // self.column_lanes * self.element.per_chunk
        return Share(locate_job(shape, index), row_tile * self.rows, column, k), warp < cover.warps

    def _add_step(
        self,
        a: Value,
        b: Value,
        cover: Cover,
        shape: MatmulShape,
        share: Share,
        warp_k: Value,
        sums: Sequence[Sequence[Value]],
    ) -> Any:
        job, k, width = share.job, warp_k + share.k, self.element.per_chunk

        def numbers(start: Value, offset: Value, valid: Value) -> list[Value]:
            return self.element.decode(isa.load_chunk(isa.chunk_address(start, offset), valid))

        def along_k(start: Value, first: Value, stride: Value, line: Value, lines: Value) -> Any:
            return numbers(
                start, first + line * stride + k // width, (line < lines) & (k < job.k_end)
            )

        if self.k_major:
            columns = [
                along_k(b, job.b_offset, shape.b_line_stride, share.column + index, cover.n)
                for index in range(self.lane_columns)
            ]
            b_rows = [list(row) for row in zip(*columns, strict=True)]
        else:
            first, has_column = job.b_offset + share.column // width, share.column < cover.n
            b_rows = [
                numbers(b, first + (k + i) * shape.b_line_stride, has_column & (k + i < job.k_end))
                for i in range(width)
            ]
        updated = []
        for index, row in enumerate(sums):
            a_row = along_k(a, job.a_offset, shape.a_line_stride, share.row + index, cover.m)
            for left, b_row in zip(a_row, b_rows, strict=True):
                row = [isa.fma(left, right, total) for right, total in zip(b_row, row, strict=True)]
            updated.append(row)
        return warp_k + self.step, updated

    def _store(
        self,
        out: Value,
        cover: Cover,
        shape: MatmulShape,
        share: Share,
        sums: Sequence[Sequence[Value]],
    ) -> None:
        result, parts = self.element, self.element.sums
        for down, row_sums in enumerate(sums):
            for across, lane_sum in enumerate(row_sums):
                total, row, column = (
                    self._add_lanes(lane_sum),
                    share.row + down,
                    share.column + across,
                )
                place = row * shape.out_row_stride + column * cover.out_column_stride
                place = (share.job.out_offset + place).wide()
                valid = share.k.equals(0) & (row < cover.m) & (column < cover.n)
                if parts != result:
                    parts.store(out + place * parts.size, total, valid & (cover.in_parts > 0))
                    valid &= cover.in_parts.equals(0)
                result.store(out + place * result.size, total, valid)

    def _add_lanes(self, total: Value) -> Value:
        sums, distance = self.element.sums, self.column_lanes
        while distance < WARP:
            total += sums.decode([isa.swap_with_lane(w, distance) for w in sums.encode([total])])[0]
            distance *= 2
        return total


def plan_skinny(gpu: Gpu, rows: int, task: MatmulTask) -> Plan:
    a, b, out = matrices(task)
    require_32_bit_indices(a, b, out)
    a, b, out = fold_batch_into_rows(a, b, out)
    if out.shape[-1] < out.shape[-2]:  # then compute the transpose
        a, b, out = b, a, out.moved(-1, -2)
    *batch, m, n = out.shape
    variant = Skinny(rows=rows, k_major=runs_along_k(b), element=Element(task.dtype, gpu.arch))

    plan = Plan(gpu)
    a, b = chunked(plan, a), chunked(plan, b if variant.k_major else b.moved(-1, -2))
    row_tiles, column_tiles = ceil_div(m, rows), ceil_div(n, variant.columns)
    steps = ceil_div(task.k, variant.step)
    room = gpu.multiprocessors * _WARPS_TO_FILL // (math.prod(batch) * row_tiles * column_tiles)
    wanted = max(min(room, steps // _MIN_PART_STEPS), ceil_div(steps, _LONGEST_PART_STEPS))
    parts, steps_each = split_sum(out, steps, wanted)
    landed = landing(plan, out, parts) if parts > 1 else out.with_axes(0, 1)

    for piece in fit_leading_axes([a, b, landed.first()], 2, BATCH_AXES):
        part_k, unit = steps_each * variant.step, landed.itemsize
        shape = matmul_shape(piece, landed.strides[0], task.k, part_k, out_unit=unit)
        warps = parts * math.prod(piece[2].shape[:-2]) * row_tiles * column_tiles
        tiles = divisor(row_tiles), divisor(column_tiles)
        cover = Cover(m, n, *tiles, warps, landed.strides[-1] // unit, in_parts=parts > 1)
        plan.launch(variant, ceil_div(warps, _WARPS), piece, cover, shape)
    deliver(plan, landed, out)
    return plan
