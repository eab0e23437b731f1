"""Which source pixels, and which taps, make up each pixel of a convolution's result.

Along one axis, forward and dgrad are the same sum:

    result[pixel * phases + residue] = sum over j of
        source[origin + pixel * pixel_step + j * tap_step] * weights[first_tap + j * period]

Forward has one phase. A dgrad of stride s has s of them, one per position modulo s, and each
takes only the taps that reach it, so that no inserted zero is ever multiplied.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from rudatune.errors import Unsupported
from rudatune.kernels.cuda.parameters import Divisor, Int32, ceil_div, divide, divisor, unravel
from rudatune.kernels.cuda.plans import Buffer, View, require_32_bit_indices
from rudatune.kernels.cuda.tracing import Value, constant, opaque, select
from rudatune.kernels.tasks import ConvProblem, ConvTask, Layout

# Added to a position to put it outside any image. Adding it twice does not overflow.
FAR_OUTSIDE = -(2**30)
_MAX_EXTENT = 2**29


class Axis(NamedTuple):
    """The terms of the sum above for one spatial axis. Strides are in chunks."""

    pixels: Divisor  # of the result, in each phase
    phases: Divisor
    period: Divisor  # between the taps of one phase
    long_phases: Int32  # those that start at a tap before this one have `more_taps`
    more_taps: Divisor
    fewer_taps: Divisor
    dilation: Int32
    shift: Int32  # the padding, negated, modulo the phases
    origin: Int32
    pixel_step: Int32
    tap_step: Int32
    source_size: Int32
    source_stride: Int32
    result_size: Int32
    result_stride: Int32
    weight_stride: Int32


class Phase(NamedTuple):
    """The terms of the sum that differ between the phases of an axis."""

    residue: Value
    origin: Value
    first_tap: Value
    taps: Divisor


class Operands(NamedTuple):
    """A task's arrays, with one spatial axis padded to two, and the channels split by group."""

    x: View  # [N, *in_spatial, G, C_in / G], or its gradient
    weights: View  # [G, C_out / G, *kernel, C_in / G], or their gradient
    y: View  # [N, *out_spatial, G, C_out / G], or its gradient
    bias: View | None  # [G, C_out / G]
    residual: View | None  # as y


def kernel_rank(spatial_axes: int) -> int:
    """The number of axes that kernels are compiled for: a line is an image of one row."""
    return max(2, spatial_axes)


def operands(task: ConvTask, rank: int) -> Operands:
    def padded(buffer: Buffer, layout: Layout) -> View:
        return View.of(buffer, layout, task.dtype).with_axes(1, rank - len(task.problem.kernel))

    a, b, out = map(padded, (Buffer.A, Buffer.B, Buffer.OUT), (task.a, task.b, task.out))
    roles = {"forward": (a, b, out), "dgrad": (out, b, a), "wgrad": (a, out, b)}
    x, weights, y = roles[task.conv_pass]
    groups = task.problem.groups
    bias = task.bias and View.of(Buffer.BIAS, task.bias, task.dtype).split(0, groups)
    residual = task.residual and padded(Buffer.RESIDUAL, task.residual).split(-1, groups)
    return Operands(
        x.split(-1, groups), weights.split(0, groups), y.split(-1, groups), bias, residual
    )


def axis_options(problem: ConvProblem, rank: int) -> list[tuple[int, int, int, int, int]]:
    """Kernel size, stride, dilation, and padding before and after, for each of `rank` axes."""
    given = zip(problem.kernel, problem.stride, problem.dilation, problem.padding, strict=True)
    options = [(kernel, stride, dilation, *padding) for kernel, stride, dilation, padding in given]
    return [(1, 1, 1, 0, 0)] * (rank - len(options)) + options


def require_32_bit_window(problem: ConvProblem, views: Operands) -> None:
    require_32_bit_indices(*views)
    for size, padding, stride in zip(
        problem.in_spatial, problem.padding, problem.stride, strict=True
    ):
        if size + sum(padding) + stride > _MAX_EXTENT:
            raise Unsupported("it takes spatial axes of up to 2**29 positions, padding included")


def plan_axes(
    problem: ConvProblem,
    source: View,
    result: View,
    weight_strides: Sequence[int],
    *,
    backward: bool,
) -> tuple[Axis, ...]:
    """The axes from `source` to `result`, both `[N, *spatial, …]`: dgrad's if `backward`."""
    axes = []
    options = axis_options(problem, len(weight_strides))
    for index, (kernel, stride, dilation, before, _) in enumerate(options, start=1):
        common = math.gcd(stride, dilation)
        phases, period = (stride, stride // common) if backward else (1, 1)
        axis = Axis(
            pixels=divisor(ceil_div(result.shape[index], phases)),
            phases=divisor(phases),
            period=divisor(period),
            long_phases=kernel % period,
            more_taps=divisor(kernel // period + 1),
            fewer_taps=divisor(kernel // period) if kernel >= period else Divisor(0, 0, 0, 0),
            dilation=dilation,
            shift=-before % phases,
            origin=ceil_div(before, stride) if backward else -before,
            pixel_step=1 if backward else stride,
            tap_step=-(dilation // common) if backward else dilation,
            source_size=source.shape[index],
            source_stride=source.chunk_strides[index],
            result_size=result.shape[index],
            result_stride=result.chunk_strides[index],
            weight_stride=weight_strides[index - 1],
        )
        axes.append(axis)
    return tuple(axes)


def locate_phase(axes: Sequence[Axis], index: Value) -> tuple[Value, list[Phase]]:
    """Unravels `index` as `[rest, *phase of each axis]`. Returns `rest` and the phases."""
    rest, *numbers = unravel(index, [axis.phases for axis in axes])
    phases = []
    for axis, number in zip(axes, numbers, strict=True):
        # Phases are numbered by their first tap. Where stride and dilation share a factor, some
        # positions lie between those that taps reach, and are only to be zeroed.
        between, first_tap = divide(number, axis.period)
        carry, residue = divide(first_tap * axis.dilation + between + axis.shift, axis.phases)
        is_long = first_tap < axis.long_phases
        count, *rest_of_divisor = (
            select(is_long, more, fewer)
            for more, fewer in zip(axis.more_taps, axis.fewer_taps, strict=True)
        )
        taps = Divisor(select(between.equals(0), count, 0), *rest_of_divisor)
        phases.append(Phase(residue, axis.origin - carry, first_tap, taps))
    return rest, phases


def only_phase(axes: Sequence[Axis]) -> list[Phase]:
    """What `locate_phase` gives for a forward pass, with no instructions."""
    return [Phase(constant(0), axis.origin, constant(0), axis.fewer_taps) for axis in axes]


def tap_count(phases: Sequence[Phase]) -> Value:
    return math.prod((phase.taps.value for phase in phases), start=constant(1))


def unravel_pixel(axes: Sequence[Axis], index: Value) -> tuple[Value, list[Value]]:
    """The image, and the pixel within the phase along each axis."""
    image, *pixel = unravel(index, [axis.pixels for axis in axes])
    return image, pixel


def unravel_tap(phases: Sequence[Phase], index: Value) -> list[Value]:
    return unravel(index, [phase.taps for phase in phases[1:]])


def source_chunk(
    axes: Sequence[Axis],
    phases: Sequence[Phase],
    pixel: tuple[Value, Sequence[Value], Value],
    tap: tuple[Value, Sequence[Value], Value],
) -> tuple[Value, Value]:
    """The source's offset for a pixel and a tap, and whether it lies in the image.

    Each is given as an offset to add, coordinates, and whether it exists. Their terms are summed
    apart: in a main loop one of the two stays the same, and so is computed only once.
    """
    pixel_offset, pixel_coordinates, pixel_exists = pixel
    tap_offset, tap_coordinates, tap_exists = tap
    inside = constant(True, "b")
    for index, (axis, phase) in enumerate(zip(axes, phases, strict=True)):
        start = opaque(phase.origin + pixel_coordinates[index] * axis.pixel_step)
        reach = opaque(tap_coordinates[index] * axis.tap_step)
        pixel_offset += start * axis.source_stride
        tap_offset += reach * axis.source_stride
        if index == 0:
            start = select(pixel_exists, start, FAR_OUTSIDE)
            reach = select(tap_exists, reach, FAR_OUTSIDE)
        inside &= (start + reach).within(axis.source_size)
    return opaque(pixel_offset) + opaque(tap_offset), inside


def weight_offset(axes: Sequence[Axis], phases: Sequence[Phase], tap: Sequence[Value]) -> Value:
    first = step = constant(0)
    for axis, phase, coordinate in zip(axes, phases, tap, strict=True):
        first += phase.first_tap * axis.weight_stride
        step += coordinate * opaque(axis.period.value * axis.weight_stride)
    return first + step


def result_chunk(
    axes: Sequence[Axis], phases: Sequence[Phase], pixel: Sequence[Value]
) -> tuple[Value, Value]:
    """The result's offset for a pixel, and whether it exists: phases may differ in length."""
    offset, exists = constant(0), constant(True, "b")
    for axis, phase, coordinate in zip(axes, phases, pixel, strict=True):
        position = coordinate * axis.phases.value + phase.residue
        offset += position * axis.result_stride
        exists &= position < axis.result_size
    return offset, exists
