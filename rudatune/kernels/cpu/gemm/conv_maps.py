"""Each convolution pass as matrix products: the index maps, written once.

The tasks here have contiguous channels, and contiguous weights.
"""

from __future__ import annotations

import itertools
import math
from typing import NamedTuple

from rudatune.errors import Unsupported
from rudatune.kernels.cpu.gemm.main_loop import K_IN_COLUMNS, K_IN_ROWS
from rudatune.kernels.cpu.gemm.matrix import Axis, Matrix, gathered, plain
from rudatune.kernels.cpu.gemm.product import Product
from rudatune.kernels.tasks import ITEMSIZE, ConvProblem, ConvTask, Layout

MAX_PHASES = 1024
FEW_CHANNELS = 32  # below this, one tap is too short a loop
MAX_MERGED_RUN = 256


def forward_product(task: ConvTask) -> Product:
    """`[pixel, (tap, c_in)] @ [c_out, (tap, c_in)].T`"""
    problem, itemsize = task.problem, ITEMSIZE[task.dtype]
    return Product(
        a=patches(task.a, problem, itemsize),
        b=_filters(problem, itemsize),
        out=pixels(task.out, problem.groups, itemsize),
        a_order=K_IN_COLUMNS,
        b_order=K_IN_COLUMNS,
        bias_step=problem.out_channels // problem.groups * itemsize,
    )


def wgrad_product(task: ConvTask) -> Product:
    """`[pixel, c_out].T @ [pixel, (tap, c_in)]`"""
    problem, itemsize = task.problem, ITEMSIZE[task.dtype]
    return Product(
        a=pixels(task.b, problem.groups, itemsize),
        b=patches(task.a, problem, itemsize),
        out=_filters(problem, itemsize),
        a_order=K_IN_ROWS,
        b_order=K_IN_ROWS,
    )


class Phase(NamedTuple):
    """The input positions on one axis that are equal modulo the stride, and so share their taps."""

    start: int
    size: int
    taps: range  # from last to first, so that their sources ascend
    first_source: int  # the output position that `taps[0]` brings to `start`
    source_shift: int  # from one of these taps to the next


def phases_by_axis(problem: ConvProblem) -> list[tuple[Phase, ...]]:
    count = math.prod(map(min, problem.stride, problem.in_spatial))
    if count > MAX_PHASES:
        raise Unsupported(f"the strides cut the input into {count} phases, over {MAX_PHASES}")
    axes = zip(
        problem.in_spatial,
        problem.kernel,
        problem.stride,
        problem.padding,
        problem.dilation,
        strict=True,
    )
    return list(itertools.starmap(_axis_phases, axes))


def dgrad_product(task: ConvTask, phases: tuple[Phase, ...]) -> Product:
    """`[pixel, (tap, c_out)] @ [(tap, c_out), c_in]` for one phase, so no zero is multiplied."""
    problem, itemsize = task.problem, ITEMSIZE[task.dtype]
    c_in, c_out = problem.in_channels // problem.groups, problem.out_channels // problem.groups
    grad_steps, weight_steps, out_steps = (
        each.strides[1:-1] for each in (task.a, task.b, task.out)
    )
    sources = [
        Axis(
            size=phase.size,
            step=step,
            taps=len(phase.taps),
            tap_step=phase.source_shift * step,
            first=phase.first_source,
            scale=1,
            tap_shift=phase.source_shift,
            limit=limit,
        )
        for phase, step, limit in zip(phases, grad_steps, problem.out_spatial, strict=True)
    ]
    taps = list(zip(phases, weight_steps, strict=True))
    targets = list(zip(phases, out_steps, problem.stride, strict=True))
    return Product(
        a=_over_taps(task.a, sources, c_out, itemsize, merges=problem.stride[-1] == 1),
        b=plain(
            [
                *((len(phase.taps), phase.taps.step * step) for phase, step in taps),
                (c_out, task.b.strides[0]),
            ],
            c_in,
            offset=sum(phase.taps.start * step for phase, step in taps),
            group_step=c_out * task.b.strides[0],
        ),
        out=plain(
            [
                (problem.batch, task.out.strides[0]),
                *((phase.size, stride * step) for phase, step, stride in targets),
            ],
            c_in,
            offset=sum(phase.start * step for phase, step, _ in targets),
            group_step=c_in * itemsize,
        ),
        a_order=K_IN_COLUMNS,
        b_order=K_IN_ROWS,
    )


def pixels(layout: Layout, groups: int, itemsize: int) -> Matrix:
    """`[pixel, channel]` of one group of an activation."""
    channels = layout.shape[-1] // groups
    grid = list(zip(layout.shape[:-1], layout.strides[:-1], strict=True))
    return plain(grid, channels, group_step=channels * itemsize)


def patches(layout: Layout, problem: ConvProblem, itemsize: int, *, merges: bool = True) -> Matrix:
    """`[output pixel, (tap, c_in)]` of one group of the input."""
    axes = [
        Axis(
            size=problem.out_spatial[axis],
            step=problem.stride[axis] * step,
            taps=problem.kernel[axis],
            tap_step=problem.dilation[axis] * step,
            first=-problem.padding[axis][0],
            scale=problem.stride[axis],
            tap_shift=problem.dilation[axis],
            limit=problem.in_spatial[axis],
        )
        for axis, step in enumerate(layout.strides[1:-1])
    ]
    return _over_taps(layout, axes, problem.in_channels // problem.groups, itemsize, merges)


def _over_taps(
    layout: Layout, axes: list[Axis], channels: int, itemsize: int, merges: bool
) -> Matrix:
    """If it `merges`, a row of taps whose few channels adjoin becomes one longer run."""
    x, span = axes[-1], 1
    adjoin = x.tap_shift == 1 and x.tap_step == channels * itemsize
    if merges and adjoin and channels < FEW_CHANNELS and x.taps * channels <= MAX_MERGED_RUN:
        axes, span = [*axes[:-1], x._replace(taps=1)], x.taps
    return gathered(
        Axis(layout.shape[0], layout.strides[0]),
        axes,
        channels * span,
        offset=sum(axis.first * step for axis, step in zip(axes, layout.strides[1:], strict=False)),
        group_step=channels * itemsize,
        span=span,
    )


def _filters(problem: ConvProblem, itemsize: int) -> Matrix:
    """`[c_out, (tap, c_in)]` of one group of the weights."""
    count, length = problem.out_channels // problem.groups, math.prod(problem.weight_shape[1:])
    return plain([(count, length * itemsize)], length, group_step=count * length * itemsize)


def _axis_phases(
    size: int, kernel: int, stride: int, padding: tuple[int, int], dilation: int
) -> tuple[Phase, ...]:
    period = stride // math.gcd(stride, dilation)
    first_taps = {(tap * dilation - padding[0]) % stride: tap for tap in range(min(period, kernel))}
    phases = []
    for start in range(min(stride, size)):
        taps = range(first_taps.get(start, kernel), kernel, period)[::-1]
        phases.append(
            Phase(
                start=start,
                size=len(range(start, size, stride)),
                taps=taps,
                first_source=(start + padding[0] - taps.start * dilation) // stride,
                source_shift=period * dilation // stride,
            )
        )
    return tuple(phases)
