"""The references: plain NumPy in float64, for every input, with nothing to compile.

They work through boxes of the result and of the sum, so their workspace is bounded.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence

import numpy as np

from rudatune.kernels.cpu.blas import blas_threads
from rudatune.kernels.cpu.epilogue import addends_of, finish
from rudatune.kernels.cpu.host import Epilogue, Host, Kernel
from rudatune.kernels.cpu.views import Array, boxes, store_rounded, view_of, widened
from rudatune.kernels.tasks import ConvProblem, ConvTask, MatmulTask

BOX_ELEMENTS = 1 << 19
SIDE = 512  # of a box of weights, or of a matrix

Box = tuple[slice, ...]


def plan_conv_fallback(task: ConvTask, host: Host) -> Kernel:
    problem = task.problem

    def by_group(view: Array) -> Array:
        return view.reshape(*view.shape[:-1], problem.groups, -1)

    def by_filter(view: Array) -> Array:
        return view.reshape(problem.groups, -1, *view.shape[1:])

    def run(a: int, b: int, epilogue: Epilogue, out: int) -> None:
        places = (a, task.a), (b, task.b), (out, task.out)
        first, second, result = (view_of(*place, task.dtype) for place in places)
        with blas_threads(host.blas_threads), np.errstate(all="ignore"):
            if task.conv_pass == "wgrad":
                _wgrad(problem, by_group(first), by_group(second), by_filter(result))
            else:
                weights, addends = (
                    by_filter(second),
                    list(map(by_group, addends_of(task, epilogue))),
                )
                if task.conv_pass == "dgrad":
                    weights = weights.swapaxes(1, -1)
                _convolve(task, by_group(first), weights, addends, by_group(result))

    return run


def plan_matmul_fallback(task: MatmulTask, host: Host) -> Kernel:
    def run(a: int, b: int, epilogue: Epilogue, out: int) -> None:
        places = (a, task.a), (b, task.b), (out, task.out)
        left, right, result = (view_of(*place, task.dtype) for place in places)
        addends = addends_of(task, epilogue)
        rows, columns, depth = (min(size, SIDE) or 1 for size in (task.m, task.n, task.k))
        matrices = BOX_ELEMENTS // max(rows * columns, rows * depth, depth * columns)
        cuts = boxes(task.batch, matrices), _cut(task.m, rows), _cut(task.n, columns)
        with blas_threads(host.blas_threads), np.errstate(all="ignore"):
            for batch, i, j in itertools.product(*cuts):
                total = np.zeros(result[*batch, i, j].shape)
                for k in _cut(task.k, depth):
                    total += _wide(left[*batch, i, k]) @ _wide(right[*batch, k, j])
                finish(total, addends, (*batch, i, j), task)
                store_rounded(result[*batch, i, j], total)

    return run


def _convolve(
    task: ConvTask, source: Array, weights: Array, addends: list[Array], out: Array
) -> None:
    """Activations are `[N, *spatial, group, channel]`; weights `[group, written, *tap, summed]`."""
    problem, is_forward = task.problem, task.conv_pass == "forward"
    groups, written, summed = _channel_cuts(problem.groups, out.shape[-1], source.shape[-1])
    pixels = BOX_ELEMENTS // (groups[0].stop * max(written[0].stop, summed[0].stop))
    for group, channel, box in itertools.product(groups, written, boxes(out.shape[:-2], pixels)):
        total = np.zeros(out[*box, group, channel].shape)
        for (tap, inside, there), k in itertools.product(
            _taps(problem, box[1:], is_forward), summed
        ):
            values = _wide(source[box[0], *there, group, k])
            factors = _wide(weights[group, channel, *tap, k])
            if factors.shape[-1] == 1:
                total[:, *inside] += values * factors[..., 0]
            else:
                product = _rows_by_group(values) @ factors.swapaxes(1, 2)
                total[:, *inside] += product.swapaxes(0, 1).reshape(*values.shape[:-1], -1)
        finish(total, addends, (*box, group, channel), task)
        store_rounded(out[*box, group, channel], total)


def _wgrad(problem: ConvProblem, x: Array, grad: Array, out: Array) -> None:
    groups, c_outs, c_ins = _channel_cuts(problem.groups, grad.shape[-1], x.shape[-1])
    pixels = BOX_ELEMENTS // (groups[0].stop * max(c_outs[0].stop, c_ins[0].stop))
    for group, c_out, c_in, tap in itertools.product(
        groups, c_outs, c_ins, np.ndindex(problem.kernel)
    ):
        total = np.zeros(out[group, c_out, *tap, c_in].shape)
        for box in boxes(grad.shape[:-2], pixels):
            for _, inside, there in _taps(problem, box[1:], True, only=tap):
                grads = _rows_by_group(_wide(grad[*box, group, c_out][:, *inside]))
                values = _rows_by_group(_wide(x[box[0], *there, group, c_in]))
                if total.shape[-1] == 1:
                    total += np.einsum("gpo,gpi->goi", grads, values)
                else:
                    total += grads.swapaxes(1, 2) @ values
        store_rounded(out[group, c_out, *tap, c_in], total)


def _taps(
    problem: ConvProblem, box: Box, is_output: bool, only: Sequence[int] = ()
) -> Iterator[tuple[tuple[int, ...], Box, Box]]:
    """Each tap that reaches a box of the output, or of the input.

    Yields the tap, the positions that it reaches in the box, and those in the other activation.
    """
    by_axis = []
    for axis, span in enumerate(box):
        stride, reached = problem.stride[axis], []
        whole_in, whole_out = (
            slice(0, problem.in_spatial[axis]),
            slice(0, problem.out_spatial[axis]),
        )
        inputs, outputs = (whole_in, span) if is_output else (span, whole_out)
        for tap in only[axis : axis + 1] or range(problem.kernel[axis]):
            shift = tap * problem.dilation[axis] - problem.padding[axis][0]
            low = max(outputs.start, -((shift - inputs.start) // stride))
            end = min(outputs.stop, -((shift - inputs.stop) // stride))
            if low < end:
                first, last = (each * stride + shift - inputs.start for each in (low, end - 1))
                ins = slice(first, last + 1, stride)
                outs = slice(low - outputs.start, end - outputs.start)
                reached.append((tap, outs, ins) if is_output else (tap, ins, outs))
        by_axis.append(reached)
    for choice in itertools.product(*by_axis):
        tap_index, inside, there = zip(*choice, strict=True)
        yield tap_index, inside, there


def _channel_cuts(groups: int, first: int, second: int) -> tuple[list[slice], ...]:
    together = max(SIDE // min(max(first, second), SIDE), 1)
    return _cut(groups, together), _cut(first, SIDE), _cut(second, SIDE)


def _cut(length: int, most: int) -> list[slice]:
    return [slice(start, min(start + most, length)) for start in range(0, length, most)]


def _wide(view: Array) -> Array:
    return widened(view, np.float64)


def _rows_by_group(values: Array) -> Array:
    """From `[..., group, channel]` to `[group, pixel, channel]`."""
    return values.reshape(math.prod(values.shape[:-2]), *values.shape[-2:]).swapaxes(0, 1)
