"""The three convolution passes as GEMMs. Channels are those of one group, in whole chunks.

| pass    | a job per    | m            | n                | k                 |
| forward | group        | output pixel | out channel      | tap, in channel   |
| dgrad   | group, phase | input pixel  | in channel       | tap, out channel  |
| wgrad   | group, part  | out channel  | tap, in channel  | output pixel      |
"""

from __future__ import annotations

from typing import Any, NamedTuple

import attrs

from rudatune.kernels.cuda import window
from rudatune.kernels.cuda.gemm.index_map import Box, Call, Job
from rudatune.kernels.cuda.parameters import Divisor, Int32, divide, numba_type
from rudatune.kernels.cuda.staging import Value, constant, minimum, select, settled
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

    def shape_type(self) -> Any:
        return numba_type(WindowShape, self.rank)

    def _job(self, shape: WindowShape, group: Value, phases: list[Phase]) -> Job:
        return Job(
            k_begin=constant(0),
            k_end=window.tap_count(phases) * shape.tap_chunks.value * self.width,
            a_offset=group * shape.source.group,
            b_offset=group * shape.weights.group,
            out_offset=group * shape.result.group,
            details=GroupAndPhases(group, phases),
        )

    def _unravel_k(self, call: Call, job: Job, k: Value) -> tuple[list[Value], Value]:
        """The tap along each axis, and the chunk of channels."""
        tap, chunk = divide(k // self.width, call.shape.tap_chunks)
        return window.unravel_tap(job.details.phases, tap), chunk

    def a_chunk(self, call: Call, job: Job, row: Value, k: Value) -> tuple[Value, Value]:
        image, pixel = window.unravel_pixel(call.shape.axes, row)
        tap, chunk = self._unravel_k(call, job, k)
        return window.source_chunk(
            call.shape.axes,
            job.details.phases,
            (job.a_offset + image * call.shape.source.outer, pixel, row < call.grid.m),
            (chunk, tap, k < job.k_end),
        )

    def out_row(self, call: Call, job: Job, row: Value) -> tuple[Value, Value]:
        image, pixel = window.unravel_pixel(call.shape.axes, row)
        offset, exists = window.result_chunk(call.shape.axes, job.details.phases, pixel)
        offset += job.out_offset + image * call.shape.result.outer
        return offset, exists & (row < call.grid.m)

    def a_box(self, call: Call, job: Job, row: Value, k: Value) -> Box:
        image, pixel = window.unravel_pixel(call.shape.axes, row)
        tap, chunk = self._unravel_k(call, job, k)
        starts, reaches = [], []
        for axis, own_pixel, own_tap in zip(call.shape.axes, pixel, tap, strict=True):
            # TMA's taps only reach forward, so a dgrad's window starts at its last tap.
            back = minimum((axis.fewer_taps.value - 1) * axis.tap_step, 0)
            starts.append(axis.origin + back + own_pixel * axis.pixel_step)
            reaches.append(own_tap * axis.tap_step - back)
        channel = job.details.group * call.shape.source_channels + chunk * self.width
        return Box([channel, *reversed(starts), image], reaches[::-1])

    def _tap_and_channel(self, call: Call, k: Value) -> tuple[Value, Value]:
        tap, chunk = divide(k // self.width, call.shape.tap_chunks)
        return tap, chunk * self.width


class ForwardMap(_WindowMap):
    k_major = (True, True)
    b_in_runs = False
    has_bias = True

    def job(self, shape: WindowShape, index: Value) -> Job:
        return self._job(shape, index, window.only_phase(shape.axes))

    def b_chunk(
        self, call: Call, job: Job, column: Value, k: Value, further: int = 0
    ) -> tuple[Value, Value]:
        offset = job.b_offset + column * call.shape.weights.outer
        return offset + k // self.width, k < select(column < call.grid.n, job.k_end, 0)

    def b_box(self, call: Call, job: Job, column: Value, k: Value) -> Box:
        tap, channel = self._tap_and_channel(call, k)
        return Box([channel, tap, job.details.group * call.shape.out_channels + column])

    def bias_offset(self, call: Call, job: Job) -> Value:
        offset: Value = job.details.group * call.shape.bias_group_stride
        return offset


class DgradMap(_WindowMap):
    k_major = (True, False)
    b_in_runs = True
    has_bias = False

    def job(self, shape: WindowShape, index: Value) -> Job:
        return self._job(shape, *window.locate_phase(shape.axes, index))

    def b_chunk(
        self, call: Call, job: Job, column: Value, k: Value, further: int = 0
    ) -> tuple[Value, Value]:
        shape = call.shape
        tap, chunk = self._unravel_k(call, job, k)
        channel = chunk * self.width + k % self.width
        offset = job.b_offset + column // self.width
        offset += window.weight_offset(shape.axes, job.details.phases, tap)
        offset += channel * shape.weights.outer
        # The out channels of A are padded to whole chunks, and those of the weights are not.
        exists = k < select(column < call.grid.n, job.k_end, 0)
        valid = exists & (channel < shape.out_channels - further)
        return settled(offset) + further * shape.weights.outer, valid

    def b_box(self, call: Call, job: Job, column: Value, k: Value) -> Box:
        tap, channel = self._tap_and_channel(call, k)
        return Box([column, tap, job.details.group * call.shape.out_channels + channel])


class WgradShape(NamedTuple):
    axes: tuple[Axis, ...]  # of the forward pass
    tap_chunks: Divisor  # of n, in one tap
    groups: Divisor
    pixels: Int32
    part_pixels: Int32
    x: Strides
    out_grad: Strides  # its outer axis is the pixel, counted through all images
    result: Strides
    part_stride: Int32


@attrs.frozen
class WgradMap:
    rank: int
    width: int
    k_major = (False, False)
    b_in_runs = False
    has_bias = False
    splits_k = True

    def shape_type(self) -> Any:
        return numba_type(WgradShape, self.rank)

    def job(self, shape: WgradShape, index: Value) -> Job:
        part, group = divide(index, shape.groups)
        begin = minimum(part * shape.part_pixels, shape.pixels)
        return Job(
            k_begin=begin,
            k_end=begin + minimum(shape.part_pixels, shape.pixels - begin),
            a_offset=group * shape.out_grad.group,
            b_offset=group * shape.x.group,
            out_offset=part * shape.part_stride + group * shape.result.group,
            details=(),
        )

    def a_chunk(self, call: Call, job: Job, row: Value, k: Value) -> tuple[Value, Value]:
        offset = job.a_offset + row // self.width + k * call.shape.out_grad.outer
        return offset, k < select(row < call.grid.m, job.k_end, 0)

    def b_chunk(
        self, call: Call, job: Job, column: Value, k: Value, further: int = 0
    ) -> tuple[Value, Value]:
        axes, phases = call.shape.axes, window.only_phase(call.shape.axes)
        tap, chunk = divide(column // self.width, call.shape.tap_chunks)
        image, pixel = window.unravel_pixel(axes, k)
        return window.source_chunk(
            axes,
            phases,
            (image * call.shape.x.outer, pixel, k < job.k_end),
            (job.b_offset + chunk, window.unravel_tap(phases, tap), column < call.grid.n),
        )

    def out_row(self, call: Call, job: Job, row: Value) -> tuple[Value, Value]:
        return job.out_offset + row * call.shape.result.outer, row < call.grid.m
