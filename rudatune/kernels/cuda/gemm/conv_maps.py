"""The three convolution passes as GEMMs. Channels are those of one group, in whole chunks.

| pass    | a GEMM per   | m            | n                | k                 |
| forward | group        | output pixel | out channel      | tap, in channel   |
| dgrad   | group, phase | input pixel  | in channel       | tap, out channel  |
| wgrad   | group, split | out channel  | tap, in channel  | output pixel      |
"""

from __future__ import annotations

from typing import Any, NamedTuple

import attrs

from rudatune.kernels.cuda import window
from rudatune.kernels.cuda.gemm.index_map import Access, Box, GemmProblem, Params
from rudatune.kernels.cuda.parameters import Divisor, Int32, divide
from rudatune.kernels.cuda.tracing import Value, constant, minimum, opaque, select
from rudatune.kernels.cuda.window import Axis, Phase


class Strides(NamedTuple):
    """In chunks. The outer axis is the image of an activation, the out channel of a weight."""

    outer: Int32
    group: Int32


class WindowShape(NamedTuple):
    """The sizes of a forward pass or a dgrad."""

    axes: tuple[Axis, ...]
    tap_chunks: Divisor  # of k, in one tap
    source_channels: Int32  # of one group
    out_channels: Int32
    source: Strides
    weights: Strides
    result: Strides
    bias_group_stride: Int32


class GroupAndPhases(NamedTuple):
    group: Value
    phases: Any


@attrs.frozen
class _WindowMap:
    """What forward and dgrad share: A is gathered from a window that slides over the source."""

    rank: int
    width: int  # elements in a chunk
    splits_k = False
    shape_type = WindowShape

    def _job(self, shape: WindowShape, group: Value, phases: list[Phase]) -> GemmProblem:
        return GemmProblem(
            k_begin=constant(0),
            k_end=window.tap_count(phases) * shape.tap_chunks.value * self.width,
            a_offset=group * shape.source.group,
            b_offset=group * shape.weights.group,
            out_offset=group * shape.result.group,
            details=GroupAndPhases(group, phases),
        )

    def _unravel_k(
        self, params: Params, problem: GemmProblem, k: Value
    ) -> tuple[list[Value], Value]:
        """The tap along each axis, and the chunk of channels."""
        tap, chunk = divide(k // self.width, params.shape.tap_chunks)
        return window.unravel_tap(problem.details.phases, tap), chunk

    def a_chunk(self, params: Params, problem: GemmProblem, row: Value, k: Value) -> Access:
        image, pixel = window.unravel_pixel(params.shape.axes, row)
        tap, chunk = self._unravel_k(params, problem, k)
        return window.source_chunk(
            params.shape.axes,
            problem.details.phases,
            (problem.a_offset + image * params.shape.source.outer, pixel, row < params.grid.m),
            (chunk, tap, k < problem.k_end),
        )

    def out_row(self, params: Params, problem: GemmProblem, row: Value) -> Access:
        image, pixel = window.unravel_pixel(params.shape.axes, row)
        offset, exists = window.result_chunk(params.shape.axes, problem.details.phases, pixel)
        offset += problem.out_offset + image * params.shape.result.outer
        return offset, exists & (row < params.grid.m)

    def a_box(self, params: Params, problem: GemmProblem, row: Value, k: Value) -> Box:
        image, pixel = window.unravel_pixel(params.shape.axes, row)
        tap, chunk = self._unravel_k(params, problem, k)
        starts, reaches = [], []
        for axis, own_pixel, own_tap in zip(params.shape.axes, pixel, tap, strict=True):
            # TMA's taps only reach forward, so a dgrad's window starts at its last tap.
            back = minimum((axis.fewer_taps.value - 1) * axis.tap_step, 0)
            starts.append(axis.origin + back + own_pixel * axis.pixel_step)
            reaches.append(own_tap * axis.tap_step - back)
        channel = problem.details.group * params.shape.source_channels + chunk * self.width
        return Box([channel, *reversed(starts), image], reaches[::-1])

    def _tap_and_channel(self, params: Params, k: Value) -> Access:
        tap, chunk = divide(k // self.width, params.shape.tap_chunks)
        return tap, chunk * self.width


class ForwardMap(_WindowMap):
    """The index map of the forward pass."""

    k_major = (True, True)
    b_consecutive_k = False
    has_bias = True

    def problem(self, shape: WindowShape, index: Value) -> GemmProblem:
        return self._job(shape, index, window.only_phase(shape.axes))

    def b_chunk(
        self, params: Params, problem: GemmProblem, column: Value, k: Value, extra: int = 0
    ) -> Access:
        offset = problem.b_offset + column * params.shape.weights.outer
        return offset + k // self.width, k < select(column < params.grid.n, problem.k_end, 0)

    def b_box(self, params: Params, problem: GemmProblem, column: Value, k: Value) -> Box:
        tap, channel = self._tap_and_channel(params, k)
        return Box([channel, tap, problem.details.group * params.shape.out_channels + column])

    def bias_offset(self, params: Params, problem: GemmProblem) -> Value:
        offset: Value = problem.details.group * params.shape.bias_group_stride
        return offset


class DgradMap(_WindowMap):
    """The index map of the input's gradient."""

    k_major = (True, False)
    b_consecutive_k = True
    has_bias = False

    def problem(self, shape: WindowShape, index: Value) -> GemmProblem:
        return self._job(shape, *window.locate_phase(shape.axes, index))

    def b_chunk(
        self, params: Params, problem: GemmProblem, column: Value, k: Value, extra: int = 0
    ) -> Access:
        shape = params.shape
        tap, chunk = self._unravel_k(params, problem, k)
        channel = chunk * self.width + k % self.width
        offset = problem.b_offset + column // self.width
        offset += window.weight_offset(shape.axes, problem.details.phases, tap)
        offset += channel * shape.weights.outer
        # The out channels of A are padded to whole chunks, and those of the weights are not.
        exists = k < select(column < params.grid.n, problem.k_end, 0)
        valid = exists & (channel < shape.out_channels - extra)
        return opaque(offset) + extra * shape.weights.outer, valid

    def b_box(self, params: Params, problem: GemmProblem, column: Value, k: Value) -> Box:
        tap, channel = self._tap_and_channel(params, k)
        return Box([column, tap, problem.details.group * params.shape.out_channels + channel])


class WgradShape(NamedTuple):
    """The sizes of a wgrad."""

    axes: tuple[Axis, ...]  # of the forward pass
    tap_chunks: Divisor  # of n, in one tap
    groups: Divisor
    pixels: Int32
    split_pixels: Int32
    x: Strides
    out_grad: Strides  # its outer axis is the pixel, counted through all images
    result: Strides
    split_stride: Int32


@attrs.frozen
class WgradMap:
    """The index map of the weights' gradient. B is gathered from the input."""

    rank: int
    width: int
    k_major = (False, False)
    b_consecutive_k = False
    has_bias = False
    splits_k = True
    shape_type = WgradShape

    def problem(self, shape: WgradShape, index: Value) -> GemmProblem:
        split, group = divide(index, shape.groups)
        begin = minimum(split * shape.split_pixels, shape.pixels)
        return GemmProblem(
            k_begin=begin,
            k_end=begin + minimum(shape.split_pixels, shape.pixels - begin),
            a_offset=group * shape.out_grad.group,
            b_offset=group * shape.x.group,
            out_offset=split * shape.split_stride + group * shape.result.group,
            details=(),
        )

    def a_chunk(self, params: Params, problem: GemmProblem, row: Value, k: Value) -> Access:
        offset = problem.a_offset + row // self.width + k * params.shape.out_grad.outer
        return offset, k < select(row < params.grid.m, problem.k_end, 0)

    def b_chunk(
        self, params: Params, problem: GemmProblem, column: Value, k: Value, extra: int = 0
    ) -> Access:
        axes, phases = params.shape.axes, window.only_phase(params.shape.axes)
        tap, chunk = divide(column // self.width, params.shape.tap_chunks)
        image, pixel = window.unravel_pixel(axes, k)
        return window.source_chunk(
            axes,
            phases,
            (image * params.shape.x.outer, pixel, k < problem.k_end),
            (problem.b_offset + chunk, window.unravel_tap(phases, tap), column < params.grid.n),
        )

    def out_row(self, params: Params, problem: GemmProblem, row: Value) -> Access:
        return problem.out_offset + row * params.shape.result.outer, row < params.grid.m
