"""Three spatial axes, mapped onto the passes for two.

Each tap along the first axis is a convolution over a batch of planes, and their results add up.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import attrs
import numpy as np

from rudatune.kernels.cpu.epilogue import with_epilogue_after
from rudatune.kernels.cpu.host import NO_EPILOGUE, Epilogue, Host, Kernel
from rudatune.kernels.cpu.views import view_of
from rudatune.kernels.tasks import ITEMSIZE, ConvTask, Layout, dense, without_epilogue

_PER_AXIS = ("in_spatial", "kernel", "stride", "padding", "dilation")

# Takes a task of two axes, the host, and whether to add to the result.
PlanePlanner = Callable[[ConvTask, Host, bool], Kernel]


def plan_volume(plan_planes: PlanePlanner, task: ConvTask, host: Host) -> Kernel:
    if flat := _with_planes_as_lines(task):
        return plan_planes(flat, host, False)
    if task.residual or task.activation:  # no single launch sees the whole sum
        return with_epilogue_after(plan_volume(plan_planes, without_epilogue(task), host), task)
    problem, itemsize, is_wgrad = task.problem, ITEMSIZE[task.dtype], task.conv_pass == "wgrad"
    x, weights, y = _by_role(task)
    tap_layout = dense((weights.shape[0], *weights.shape[2:]), itemsize)
    stride = problem.stride[0]

    @functools.cache
    def kernel(planes: int) -> Kernel:
        axes = {name: getattr(problem, name)[1:] for name in _PER_AXIS}
        x_planes = Layout((planes, *x.shape[2:]), (stride * x.strides[1], *x.strides[2:]), 0)
        y_planes = Layout((planes, *y.shape[2:]), y.strides[1:], 0)
        part = _with_roles(task, x_planes, tap_layout, y_planes, batch=planes, **axes)
        return plan_planes(attrs.evolve(part, bias=None, packed=False), host, not is_wgrad)

    taps = []  # each with its kernel, and the offsets of its first planes of x and y
    for tap in range(problem.kernel[0]):
        shift = tap * problem.dilation[0] - problem.padding[0][0]
        first, end = max(-(shift // stride), 0), min(-((shift - x.shape[1]) // stride), y.shape[1])
        if first < end:
            x_offset = (first * stride + shift) * x.strides[1]
            taps.append((tap, kernel(end - first), x_offset, first * y.strides[1]))

    def convolve(a: int, b: int, epilogue: Epilogue, out: int) -> None:
        by_tap = view_of(b, weights, task.dtype).swapaxes(0, 1).copy()
        result = view_of(out, task.out, task.dtype)
        for image in range(problem.batch):
            result[image] = view_of(epilogue[0], task.bias, task.dtype) if task.bias else 0
            a_at, out_at = a + image * task.a.strides[0], out + image * task.out.strides[0]
            for tap, run, x_at, y_at in taps:
                source, target = (x_at, y_at) if task.conv_pass == "forward" else (y_at, x_at)
                run(a_at + source, by_tap[tap].ctypes.data, NO_EPILOGUE, out_at + target)

    def wgrad(a: int, b: int, epilogue: Epilogue, out: int) -> None:
        result = view_of(out, weights, task.dtype)
        result[...] = 0
        part = np.empty(tap_layout.shape, result.dtype)
        for image in range(problem.batch):
            a_at, b_at = a + image * x.strides[0], b + image * y.strides[0]
            for tap, run, x_at, y_at in taps:
                run(a_at + x_at, b_at + y_at, NO_EPILOGUE, part.ctypes.data)
                with np.errstate(all="ignore"):
                    result[:, tap] += part

    return wgrad if is_wgrad else convolve


def _with_planes_as_lines(task: ConvTask) -> ConvTask | None:
    """A kernel that lies along the first axis alone sees each plane as one line of pixels."""
    problem, (x, weights, y) = task.problem, _by_role(task)
    if problem.kernel[1:] + problem.stride[1:] != (1,) * 4 or problem.padding[1:] != ((0, 0),) * 2:
        return None
    if any(each.strides[2] != each.shape[3] * each.strides[3] for each in (x, y)):
        return None

    def merged(layout: Layout) -> Layout:
        (*outer, height, width, channels), steps = layout.shape, layout.strides
        return Layout((*outer, height * width, channels), (*steps[:2], *steps[3:]), 0)

    axes = {name: getattr(problem, name)[:2] for name in _PER_AXIS}
    axes["in_spatial"] = merged(x).shape[1:-1]
    flat = _with_roles(task, merged(x), merged(weights), merged(y), **axes)
    return attrs.evolve(flat, residual=task.residual and flat.out)


def _by_role(task: ConvTask) -> tuple[Layout, Layout, Layout]:
    """The layouts of the input, the weights and the output, or of their gradients."""
    a, b, out = task.a, task.b, task.out
    return {"forward": (a, b, out), "dgrad": (out, b, a), "wgrad": (a, out, b)}[task.conv_pass]


def _with_roles(task: ConvTask, x: Layout, weights: Layout, y: Layout, **sizes: Any) -> ConvTask:
    by_pass = {"forward": (x, weights, y), "dgrad": (y, weights, x), "wgrad": (x, y, weights)}
    a, b, out = by_pass[task.conv_pass]
    problem = attrs.evolve(task.problem, **sizes)
    return attrs.evolve(task, problem=problem, a=a, b=b, out=out)
