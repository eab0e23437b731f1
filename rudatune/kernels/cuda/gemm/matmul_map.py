"""A batched matmul as a GEMM: one job for each batch entry and part of the sum."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import attrs

from rudatune.kernels.cuda.gemm.index_map import Box, Call, Job
from rudatune.kernels.cuda.parameters import Divisor, Int32, divisor, numba_type, unravel
from rudatune.kernels.cuda.plans import View
from rudatune.kernels.cuda.staging import Value, constant, minimum, select

BATCH_AXES = 2


class BatchAxis(NamedTuple):
    length: Divisor
    a_stride: Int32
    b_stride: Int32
    out_stride: Int32


class MatmulShape(NamedTuple):
    batch: tuple[BatchAxis, ...]
    k: Int32
    part_k: Int32
    a_line_stride: Int32
    b_line_stride: Int32
    out_row_stride: Int32
    part_stride: Int32


def matmul_shape(
    views: Sequence[View], part_stride: int, k: int, part_k: int, *, out_unit: int
) -> MatmulShape:
    """For chunked `a` and `b`. The strides of `out` are given in units of `out_unit` bytes."""
    a, b, out = views
    *out_strides, out_row_stride = (stride // out_unit for stride in out.strides[:-1])
    *a_strides, a_line_stride = a.chunk_strides
    *b_strides, b_line_stride = b.chunk_strides
    axes = zip(map(divisor, out.shape[:-2]), a_strides, b_strides, out_strides, strict=True)
    batch = tuple(BatchAxis(*axis) for axis in axes)
    return MatmulShape(
        batch, k, part_k, a_line_stride, b_line_stride, out_row_stride, part_stride // out_unit
    )


def locate_job(shape: MatmulShape, index: Value) -> Job:
    """The job's details are its batch coordinates."""
    part, *entry = unravel(index, [axis.length for axis in shape.batch])
    a_offset, b_offset, out_offset = constant(0), constant(0), part * shape.part_stride
    for axis, coordinate in zip(shape.batch, entry, strict=True):
        a_offset += coordinate * axis.a_stride
        b_offset += coordinate * axis.b_stride
        out_offset += coordinate * axis.out_stride
    begin = minimum(part * shape.part_k, shape.k)
    end = begin + minimum(shape.part_k, shape.k - begin)
    return Job(begin, end, a_offset, b_offset, out_offset, entry)


@attrs.frozen
class MatmulMap:
    k_major: tuple[bool, bool]
    width: int  # elements in a chunk
    b_in_runs = False
    has_bias = False
    splits_k = True

    def shape_type(self) -> Any:
        return numba_type(MatmulShape, BATCH_AXES)

    def job(self, shape: MatmulShape, index: Value) -> Job:
        return locate_job(shape, index)

    def a_chunk(self, call: Call, job: Job, row: Value, k: Value) -> tuple[Value, Value]:
        offset = self._offset(0, job.a_offset, call.shape.a_line_stride, row, k)
        return offset, k < select(row < call.grid.m, job.k_end, 0)

    def b_chunk(
        self, call: Call, job: Job, column: Value, k: Value, further: int = 0
    ) -> tuple[Value, Value]:
        offset = self._offset(1, job.b_offset, call.shape.b_line_stride, column, k)
        return offset, k < select(column < call.grid.n, job.k_end, 0)

    def out_row(self, call: Call, job: Job, row: Value) -> tuple[Value, Value]:
        return job.out_offset + row * call.shape.out_row_stride, row < call.grid.m

    def a_box(self, call: Call, job: Job, row: Value, k: Value) -> Box:
        return self._box(0, job, [axis.a_stride for axis in call.shape.batch], row, k)

    def b_box(self, call: Call, job: Job, column: Value, k: Value) -> Box:
        return self._box(1, job, [axis.b_stride for axis in call.shape.batch], column, k)

    def _offset(self, operand: int, first: Value, stride: Value, across: Value, k: Value) -> Value:
        if self.k_major[operand]:
            return first + across * stride + k // self.width
        return first + across // self.width + k * stride

    def _box(self, operand: int, job: Job, strides: list[Value], across: Value, k: Value) -> Box:
        # The tensor map gives a broadcast axis the length 1.
        entry = [
            select(~stride.equals(0), coordinate, 0)
            for coordinate, stride in zip(job.details, strides, strict=True)
        ]
        return Box([*((k, across) if self.k_major[operand] else (across, k)), *reversed(entry)])
