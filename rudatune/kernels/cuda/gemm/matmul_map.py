"""A batched matmul as a GEMM: one problem for each batch entry."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import attrs

from rudatune.kernels.cuda.gemm.index_map import Access, Box, GemmProblem, Params
from rudatune.kernels.cuda.parameters import Divisor, Int32, divisor, unravel
from rudatune.kernels.cuda.plans import View
from rudatune.kernels.cuda.tracing import Value, constant, select

BATCH_AXES = 2


class BatchAxis(NamedTuple):
    length: Divisor
    a_stride: Int32
    b_stride: Int32
    out_stride: Int32


class MatmulShape(NamedTuple):
    """The sizes of a batched matmul. Strides are in chunks."""

    batch: tuple[BatchAxis, ...]
    k: Int32
    a_line_stride: Int32
    b_line_stride: Int32
    out_row_stride: Int32


def matmul_shape(views: Sequence[View], k: int, *, out_unit: int) -> MatmulShape:
    """For chunked `a` and `b`. The strides of `out` are given in units of `out_unit` bytes."""
    a, b, out = views
    *out_strides, out_row_stride = (stride // out_unit for stride in out.strides[:-1])
    *a_strides, a_line_stride = a.chunk_strides
    *b_strides, b_line_stride = b.chunk_strides
    axes = zip(map(divisor, out.shape[:-2]), a_strides, b_strides, out_strides, strict=True)
    batch = tuple(BatchAxis(*axis) for axis in axes)
    return MatmulShape(batch, k, a_line_stride, b_line_stride, out_row_stride)


def locate_problem(shape: MatmulShape, index: Value) -> GemmProblem:
    """The problem's details are its batch coordinates."""
    entry = unravel(index, [axis.length for axis in shape.batch[1:]])
    a_offset = b_offset = out_offset = constant(0)
    for axis, coordinate in zip(shape.batch, entry, strict=True):
        a_offset += coordinate * axis.a_stride
        b_offset += coordinate * axis.b_stride
        out_offset += coordinate * axis.out_stride
    return GemmProblem(constant(0), shape.k, a_offset, b_offset, out_offset, entry)


@attrs.frozen
class MatmulMap:
    """The index map of a batched matmul."""

    k_major: tuple[bool, bool]
    width: int  # elements in a chunk
    b_consecutive_k = False
    has_epilogue = True
    shape_type = MatmulShape
    rank = BATCH_AXES

    def problem(self, shape: MatmulShape, index: Value) -> GemmProblem:
        return locate_problem(shape, index)

    def a_chunk(self, params: Params, problem: GemmProblem, row: Value, k: Value) -> Access:
        offset = self._offset(0, problem.a_offset, params.shape.a_line_stride, row, k)
        return offset, k < select(row < params.grid.m, problem.k_end, 0)

    def b_chunk(
        self, params: Params, problem: GemmProblem, column: Value, k: Value, extra: int = 0
    ) -> Access:
        offset = self._offset(1, problem.b_offset, params.shape.b_line_stride, column, k)
        return offset, k < select(column < params.grid.n, problem.k_end, 0)

    def out_row(self, params: Params, problem: GemmProblem, row: Value) -> Access:
        return problem.out_offset + row * params.shape.out_row_stride, row < params.grid.m

    def out_column(self, params: Params, column: Value) -> tuple[Value, Value]:
        return column, column < params.grid.n

    def bias_offset(self, params: Params, problem: GemmProblem) -> Value:
        return constant(0)

    def a_box(self, params: Params, problem: GemmProblem, row: Value, k: Value) -> Box:
        return self._box(0, problem, [axis.a_stride for axis in params.shape.batch], row, k)

    def b_box(self, params: Params, problem: GemmProblem, column: Value, k: Value) -> Box:
        return self._box(1, problem, [axis.b_stride for axis in params.shape.batch], column, k)

    def _offset(self, operand: int, first: Value, stride: Value, across: Value, k: Value) -> Value:
        if self.k_major[operand]:
            return first + across * stride + k // self.width
        return first + across // self.width + k * stride

    def _box(
        self, operand: int, problem: GemmProblem, strides: list[Value], across: Value, k: Value
    ) -> Box:
        # The tensor map gives a broadcast axis the length 1.
        entry = [
            select(~stride.equals(0), coordinate, 0)
            for coordinate, stride in zip(problem.details, strides, strict=True)
        ]
        return Box([*((k, across) if self.k_major[operand] else (across, k)), *reversed(entry)])
