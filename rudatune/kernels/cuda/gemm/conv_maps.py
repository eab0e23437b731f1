"""The three convolution passes as GEMMs. Channels are those of one group, in whole chunks.

| pass    | a GEMM per   | m            | n                | k                 |
| forward | group        | output pixel | out channel      | tap, in channel   |
| dgrad   | group, phase | input pixel  | in channel       | tap, out channel  |
| wgrad   | group        | out channel  | tap, in channel  | output pixel      |
"""

from __future__ import annotations

from typing import Any, NamedTuple

import attrs

from rudatune.kernels.cuda import window
from rudatune.kernels.cuda.gemm.index_map import Access, Box, GemmProblem, Params
from rudatune.kernels.cuda.parameters import Divisor, Int32, divide
from rudatune.kernels.cuda.tracing import Value, constant, opaque, select
from rudatune.kernels.cuda.window import Axis, Phase


class Strides(NamedTuple):
    """In chunks. The outer axis is the image of an activation, the out channel of a weight."""

    outer: Int32
    group: Int32


class WindowShape(NamedTuple):
    """The sizes of a forward pass or a dgrad."""

    axes: tuple[Axis, ...]
    corner: tuple[Int32, ...]  # TMA only: the lower corner of the im2col tensor map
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
    shape_type = WindowShape

    def _problem(self, shape: WindowShape, group: Value, phases: list[Phase]) -> GemmProblem:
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

    def out_column(self, params: Params, column: Value) -> tuple[Value, Value]:
        return column, column < params.grid.n

    def a_box(self, params: Params, problem: GemmProblem, row: Value, k: Value) -> Box:
        tap, chunk = self._unravel_k(params, problem, k)
        channel = problem.details.group * params.shape.source_channels + chunk * self.width
        return _im2col_box(params.shape, problem.details.phases, row, tap, channel)

    def _tap_and_channel(self, params: Params, problem: GemmProblem, k: Value) -> list[Value]:
        """The index among all of the filter's taps. For TMA, `weight_stride` counts taps."""
        tap, chunk = self._unravel_k(params, problem, k)
        index = window.weight_offset(params.shape.axes, problem.details.phases, tap)
        return [index, chunk * self.width]


def _im2col_box(
    shape: Any, phases: list[Phase], pixel: Value, tap: list[Value], channel: Value
) -> Box:
    """The copy that gathers one tap of consecutive pixels.

    TMA's offsets are unsigned, so they count from the lowest position that any tap of any phase
    reads. One tensor map then serves every phase of a strided dgrad.
    """
    image, coordinates = window.unravel_pixel(shape.axes, pixel)
    starts, offsets = [], []
    for index, (axis, phase, corner) in enumerate(
        zip(shape.axes, phases, shape.corner, strict=True)
    ):
        starts.append(corner + coordinates[index] * axis.pixel_step)
        offsets.append(phase.origin + tap[index] * axis.tap_step - corner)
    return Box([channel, *reversed(starts), image], offsets[::-1])


class ForwardMap(_WindowMap):
    """The index map of the forward pass."""

    k_major = (True, True)
    b_consecutive_k = False
    has_epilogue = True

    def problem(self, shape: WindowShape, index: Value) -> GemmProblem:
        return self._problem(shape, index, window.only_phase(shape.axes))

    def b_chunk(
        self, params: Params, problem: GemmProblem, column: Value, k: Value, extra: int = 0
    ) -> Access:
        offset = problem.b_offset + column * params.shape.weights.outer
        return offset + k // self.width, k < select(column < params.grid.n, problem.k_end, 0)

    def b_box(self, params: Params, problem: GemmProblem, column: Value, k: Value) -> Box:
        tap, channel = self._tap_and_channel(params, problem, k)
        return Box([channel, tap, problem.details.group * params.shape.out_channels + column])

    def bias_offset(self, params: Params, problem: GemmProblem) -> Value:
        offset: Value = problem.details.group * params.shape.bias_group_stride
        return offset


class DgradMap(_WindowMap):
    """The index map of the input's gradient."""

    k_major = (True, False)
    b_consecutive_k = True
    has_epilogue = False

    def problem(self, shape: WindowShape, index: Value) -> GemmProblem:
        return self._problem(shape, *window.locate_phase(shape.axes, index))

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
        tap, channel = self._tap_and_channel(params, problem, k)
        return Box([column, tap, problem.details.group * params.shape.out_channels + channel])


class WgradShape(NamedTuple):
    """The sizes of a wgrad."""

    axes: tuple[Axis, ...]  # of the forward pass
    corner: tuple[Int32, ...]  # TMA only: the lower corner of the im2col tensor map
    tap_chunks: Divisor  # of n, in one tap; for TMA, rounded up to whole panels
    channel_chunks: Int32  # of one group of x
    pixels: Int32
    x: Strides
    out_grad: Strides  # its outer axis is the pixel, counted through all images
    result: Strides


@attrs.frozen
class WgradMap:
    """The index map of the weights' gradient. B is gathered from the input."""

    rank: int
    width: int
    k_major = (False, False)
    b_consecutive_k = False
    has_epilogue = False
    shape_type = WgradShape

    def problem(self, shape: WgradShape, index: Value) -> GemmProblem:
        return GemmProblem(
            k_begin=constant(0),
            k_end=shape.pixels,
            a_offset=index * shape.out_grad.group,
            b_offset=index * shape.x.group,
            out_offset=index * shape.result.group,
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

    def out_column(self, params: Params, column: Value) -> tuple[Value, Value]:
        tap, chunk = divide(column // self.width, params.shape.tap_chunks)
        exists = (column < params.grid.n) & (chunk < params.shape.channel_chunks)
        return (tap * params.shape.channel_chunks + chunk) * self.width, exists

    # A copy may run into the next group's channels, which only reach results that are not stored.
    # The groups lie side by side, so an operand's offset also gives its first channel.

    def a_box(self, params: Params, problem: GemmProblem, row: Value, k: Value) -> Box:
        return Box([problem.a_offset * self.width + row, k])

    def b_box(self, params: Params, problem: GemmProblem, column: Value, k: Value) -> Box:
        # A panel past the last tap is never stored, but its offsets must still fit their bits.
        column = select(column < params.grid.n, column, 0)
        tap, chunk = divide(column // self.width, params.shape.tap_chunks)
        phases, channel = (
            window.only_phase(params.shape.axes),
            (problem.b_offset + chunk) * self.width,
        )
        return _im2col_box(params.shape, phases, k, window.unravel_tap(phases, tap), channel)
