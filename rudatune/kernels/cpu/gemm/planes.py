"""A pointwise convolution of channels-first images, as one matrix product for each image.

That is `weights @ x` or `weights.T @ out_grad`, where a row of the second is a channel's plane. So
nothing has to be transposed.
"""

from __future__ import annotations

import functools
import math
from typing import Any

from rudatune.kernels.cpu.gemm.implicit_gemm import swapped
from rudatune.kernels.cpu.gemm.matmul import plan_gemm, plan_staged_matmul
from rudatune.kernels.cpu.gemm.matrix import merge_axes
from rudatune.kernels.cpu.host import Host, Kernel, Planner
from rudatune.kernels.tasks import ITEMSIZE, ConvTask, Layout, MatmulTask


def plan_by_planes_or(other: Planner, task: ConvTask, host: Host, **tile: Any) -> Kernel:
    """`other` plans any task that is not of this kind."""
    problem, itemsize = task.problem, ITEMSIZE[task.dtype]
    is_pointwise = {*problem.kernel, *problem.stride, problem.groups} == {1}
    if task.conv_pass == "wgrad" or not is_pointwise or any(map(any, problem.padding)):
        return other(task, host)
    source, out, residual = (
        _by_planes(each, itemsize) for each in (task.a, task.out, task.residual or task.out)
    )
    if not (source and out and residual):
        return other(task, host)
    shape = problem.batch, problem.out_channels, problem.in_channels
    weights = Layout(shape, (0, task.b.strides[0], task.b.strides[-1]), task.b.pointer_align)
    product = MatmulTask(
        batch=(problem.batch,),
        m=out.shape[1],
        n=out.shape[2],
        k=source.shape[1],
        dtype=task.dtype,
        tf32=False,
        a=weights if task.conv_pass == "forward" else weights.transposed(),
        b=source,
        out=out,
        bias=task.bias and Layout(out.shape, (0, *task.bias.strides, 0), task.bias.pointer_align),
        residual=task.residual and residual,
        activation=task.activation,
        in_place=task.in_place,
    )
    return swapped(plan_staged_matmul(functools.partial(plan_gemm, **tile), product, host))


def _by_planes(layout: Layout, itemsize: int) -> Layout | None:
    """As `[image, channel, pixel]`, if each channel's pixels are contiguous and several."""
    (batch, *spatial, channels), (image_step, *steps, plane_step) = layout[:2]
    pixels = math.prod(spatial)
    if channels == 1 or merge_axes(list(zip(spatial, steps, strict=True))) != [(pixels, itemsize)]:
        return None
    return Layout(
        (batch, channels, pixels), (image_step, plane_step, itemsize), layout.pointer_align
    )
