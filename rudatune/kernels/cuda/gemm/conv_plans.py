"""Plans for a convolution pass on the GEMM main loop."""

from __future__ import annotations

import math
from typing import Any

from rudatune.errors import Unsupported
from rudatune.kernels.cuda import window
from rudatune.kernels.cuda.elements import chunk_length
from rudatune.kernels.cuda.gemm import conv_maps as maps
from rudatune.kernels.cuda.gemm.config import GemmConfig, plan_grid, tile_count
from rudatune.kernels.cuda.gemm.main_loop import Gemm
from rudatune.kernels.cuda.instructions import CHUNK
from rudatune.kernels.cuda.parameters import divisor, round_up
from rudatune.kernels.cuda.plans import MAX_INDEX, Gpu, LaunchPlan, TensorMap, View
from rudatune.kernels.cuda.repack import chunked, kernel_output, unpack_output
from rudatune.kernels.tasks import ConvPass, ConvProblem, ConvTask, DType

# The bits in which an im2col tensor map holds a corner, and a copy a tap, by spatial axes.
_IM2COL_BITS = {2: 8, 3: 5}
_IM2COL_MAX_STRIDE = 8
_MAPS: dict[str, Any] = {"forward": maps.ForwardMap, "dgrad": maps.DgradMap, "wgrad": maps.WgradMap}


def conv_variant(
    gpu: Gpu, config: GemmConfig, conv_pass: ConvPass, spatial_axes: int, dtype: DType, tf32: bool
) -> Gemm:
    if conv_pass == "wgrad" and config.loader == "tma":
        raise Unsupported("wgrad has no TMA loader")
    index_map = _MAPS[conv_pass](window.kernel_rank(spatial_axes), chunk_length(dtype))
    return config.variant(gpu, index_map, dtype, tf32)


def plan_conv(gpu: Gpu, config: GemmConfig, task: ConvTask) -> LaunchPlan:
    spatial_axes = len(task.problem.kernel)
    gemm = conv_variant(gpu, config, task.conv_pass, spatial_axes, task.dtype, task.tf32)
    views = window.operands(task, window.kernel_rank(spatial_axes))
    window.require_32_bit_window(task.problem, views)
    plan = LaunchPlan(gpu)
    if task.conv_pass == "wgrad":
        _plan_wgrad(plan, config, gemm, task.problem, views)
    else:
        _plan_window(plan, gemm, task.problem, views, backward=task.conv_pass == "dgrad")
    return plan


def _activation_strides(view: View) -> maps.Strides:
    return maps.Strides(outer=view.chunk_strides[0], group=view.chunk_strides[-1])


def _plan_window(
    plan: LaunchPlan, gemm: Gemm, problem: ConvProblem, views: window.Operands, *, backward: bool
) -> None:
    source, result = (views.y, views.x) if backward else (views.x, views.y)
    by_tma = gemm.loader == "tma"
    source = chunked(plan, source, dense=by_tma and not _suits_im2col(source))
    weights = chunked(plan, views.weights, dense=True)
    bias = views.bias and chunked(plan, views.bias)
    output = kernel_output(plan, result)
    target = output.first()

    axes = window.plan_axes(problem, source, target, weights.chunk_strides[2:], backward=backward)
    # A TMA copy stays within one tap, so there each tap takes a whole number of steps.
    tap_length = round_up(source.shape[-1], gemm.k) if by_tma else source.shape[-1]
    m, n = problem.batch * math.prod(axis.pixels.value for axis in axes), target.shape[-1]
    if math.prod(problem.kernel) * tap_length > MAX_INDEX:
        raise Unsupported("it indexes in 32 bits, and the sum has more terms than that")
    shape = maps.WindowShape(
        axes=axes,
        tap_chunks=divisor(tap_length // chunk_length(source.dtype)),
        source_channels=source.shape[-1],
        out_channels=weights.shape[1],
        source=_activation_strides(source),
        weights=maps.Strides(outer=weights.chunk_strides[1], group=weights.chunk_strides[0]),
        result=_activation_strides(target),
        bias_group_stride=bias.chunk_strides[0] if bias else 0,
    )
    inputs: tuple[View | TensorMap, ...] = (source, weights)
    if by_tma:
        _require_tma(gemm, problem, views, backward=backward)
        inputs = _im2col(gemm, problem, source, axes), _weight_boxes(gemm, weights)
    # Forward reads a line of weights for each column, so its columns end with the weights.
    grid = plan_grid(gemm.tile, m, n if backward else weights.shape[1])
    problems = problem.groups * math.prod(axis.phases.value for axis in axes)
    blocks = problems * tile_count(gemm.tile, grid.m, grid.n)
    plan.launch(gemm, blocks, (*inputs, bias, target), grid, shape)
    unpack_output(plan, output, result)


def _plan_wgrad(
    plan: LaunchPlan, config: GemmConfig, gemm: Gemm, problem: ConvProblem, views: window.Operands
) -> None:
    x, out_grad = chunked(plan, views.x), chunked(plan, views.y, dense=True)
    m, n = views.weights.shape[1], math.prod(problem.kernel) * x.shape[-1]
    pixels = problem.batch * math.prod(problem.out_spatial)
    tiles = problem.groups * tile_count(gemm.tile, m, n)
    splits, split_pixels = config.split(plan.gpu, gemm, views.weights, tiles, pixels)
    output = kernel_output(plan, views.weights, splits, dense=True)
    split_stride, group_stride, row_stride, *tap_strides = output.chunk_strides
    pixel_stride = problem.groups * out_grad.shape[-1] * out_grad.itemsize // CHUNK
    shape = maps.WgradShape(
        axes=window.plan_axes(problem, x, out_grad, tap_strides, backward=False),
        tap_chunks=divisor(x.shape[-1] // chunk_length(x.dtype)),
        groups=divisor(problem.groups),
        pixels=pixels,
        split_pixels=split_pixels,
        x=_activation_strides(x),
        out_grad=maps.Strides(outer=pixel_stride, group=out_grad.chunk_strides[-1]),
        result=maps.Strides(outer=row_stride, group=group_stride),
        split_stride=split_stride,
    )
    grid = plan_grid(gemm.tile, m, n, splits)
    plan.launch(gemm, splits * tiles, (out_grad, x, None, output), grid, shape)
    unpack_output(plan, output, views.weights)


def _suits_im2col(source: View) -> bool:
    """TMA takes only forward strides, and sees the groups' channels as one axis."""
    *_, groups, channels = source.shape
    axes = zip(source.shape, source.strides, strict=True)
    forward = all(stride > 0 or length == 1 for length, stride in axes)
    return forward and (groups == 1 or source.strides[-2] == channels * source.itemsize)


def _require_tma(
    gemm: Gemm, problem: ConvProblem, views: window.Operands, *, backward: bool
) -> None:
    if backward and max(problem.stride) > 1:
        raise Unsupported("a tensor map has one window, and a strided dgrad needs one per phase")
    if max(problem.stride) > _IM2COL_MAX_STRIDE:
        raise Unsupported(f"TMA takes strides of up to {_IM2COL_MAX_STRIDE}")
    channels = (views.y if backward else views.x).shape[-1]
    if problem.groups > 1 and channels % gemm.k:
        raise Unsupported(
            f"a TMA copy of {gemm.k} channels would run into the next group of {channels}"
        )


def _im2col(
    gemm: Gemm, problem: ConvProblem, source: View, axes: tuple[window.Axis, ...]
) -> TensorMap:
    """The corners bound where a window may start, relative to the first and last pixel."""
    lower, upper, limit = [], [], 2 ** _IM2COL_BITS[len(axes)]
    options = window.axis_options(problem, len(axes))
    for axis, (kernel, _, dilation, before, after) in zip(axes, options, strict=True):
        reach = (kernel - 1) * dilation
        corners = (before - reach, -after) if axis.tap_step < 0 else (-before, after - reach)
        if reach >= limit or not all(-limit // 2 <= corner < limit // 2 for corner in corners):
            raise Unsupported(
                f"TMA holds a window's corners in {_IM2COL_BITS[len(axes)]} bits, "
                "and the padding or the dilated kernel is larger"
            )
        lower.append(corners[0])
        upper.append(corners[1])
    *pixels, groups, channels = source.shape
    merged = source.reshaped((*pixels, groups * channels), (*source.strides[:-2], source.itemsize))
    steps = tuple(axis.pixel_step for axis in reversed(axes))
    return TensorMap(merged, (gemm.k, gemm.tile.m), tuple(lower[::-1]), tuple(upper[::-1]), steps)


def _weight_boxes(gemm: Gemm, weights: View) -> TensorMap:
    """Dense weights as `[C_out, taps, C_in / G]`, a box to each panel of the shared tile."""
    groups, out_channels, *kernel, channels = weights.shape
    taps, line = math.prod(kernel), channels * weights.itemsize
    flat = weights.reshaped(
        (groups * out_channels, taps, channels), (taps * line, line, weights.itemsize)
    )
    _, shared = gemm.shared_tiles()
    return TensorMap(flat, (shared.pitch // weights.itemsize, 1, shared.lines))
