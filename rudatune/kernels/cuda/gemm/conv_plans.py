"""Plans for a convolution pass on the GEMM main loop."""

from __future__ import annotations

import math
from typing import Any

from rudatune.errors import Unsupported
from rudatune.kernels.cuda import window
from rudatune.kernels.cuda.elements import chunk_length
from rudatune.kernels.cuda.gemm import conv_maps as maps
from rudatune.kernels.cuda.gemm.config import GemmConfig, plan_grid, splits_for_accuracy
from rudatune.kernels.cuda.gemm.cost_model import GemmShape, choose_splits, tile_count
from rudatune.kernels.cuda.gemm.kernel import Gemm
from rudatune.kernels.cuda.instructions import CHUNK
from rudatune.kernels.cuda.parameters import ceil_div, divisor, round_up
from rudatune.kernels.cuda.plans import MAX_INDEX, Gpu, LaunchPlan, PlannedEpilogue, TensorMap, View
from rudatune.kernels.cuda.repack import (
    chunked,
    kernel_output,
    limit_splits,
    output_with_residual,
    split_activation,
    unpack_output,
)
from rudatune.kernels.tasks import ConvPass, ConvProblem, ConvTask, DType

# The bits in which an im2col tensor map holds a corner, and a copy a tap, by spatial axes.
_IM2COL_BITS = {2: 8, 3: 5}
_IM2COL_MAX_STRIDE = 8
_MAX_ACCUMULATORS_BESIDE_PHASES = 64
_MAX_IM2COL_PANELS = 4
_MAPS: dict[str, Any] = {"forward": maps.ForwardMap, "dgrad": maps.DgradMap, "wgrad": maps.WgradMap}


def conv_variant(
    gpu: Gpu, config: GemmConfig, conv_pass: ConvPass, spatial_axes: int, dtype: DType, tf32: bool
) -> Gemm:
    index_map = _MAPS[conv_pass](window.kernel_rank(spatial_axes), chunk_length(dtype))
    gemm = config.variant(gpu, index_map, dtype, tf32)
    if conv_pass == "wgrad" and gemm.loader == "tma" and not gemm.warp_specialized:
        # Each panel's tap stays in registers, beside the accumulators.
        b = gemm.shared_tiles()[1]
        if b.line_bytes // b.pitch > _MAX_IM2COL_PANELS:
            raise Unsupported(f"in {dtype} this tile's taps do not fit a thread's registers")
    if conv_pass == "dgrad" and gemm.loader == "tma" and spatial_axes == 3 and gpu.arch == 90:
        # Each axis's phase stays in registers. Later architectures' code has room for three.
        accumulators = gemm.tile.m * gemm.tile.n // gemm.tile.threads
        if dtype == "float32" and accumulators > _MAX_ACCUMULATORS_BESIDE_PHASES:
            raise Unsupported(f"in {dtype} this tile and three axes exceed a thread's registers")
    return gemm


def plan_conv(gpu: Gpu, config: GemmConfig, task: ConvTask) -> LaunchPlan:
    spatial_axes = len(task.problem.kernel)
    gemm = conv_variant(gpu, config, task.conv_pass, spatial_axes, task.dtype, task.tf32)
    views = window.operands(task, window.kernel_rank(spatial_axes))
    window.require_32_bit_window(task.problem, views)
    plan = LaunchPlan(gpu)
    if task.conv_pass == "wgrad":
        _plan_wgrad(plan, gemm, task.problem, views)
    else:
        _plan_window(plan, gemm, task, views)
    return plan


def _activation_strides(view: View) -> maps.Strides:
    return maps.Strides(outer=view.chunk_strides[0], group=view.chunk_strides[-1])


def _plan_window(plan: LaunchPlan, gemm: Gemm, task: ConvTask, views: window.Operands) -> None:
    problem, backward = task.problem, task.conv_pass == "dgrad"
    source, result = (views.y, views.x) if backward else (views.x, views.y)
    by_tma = gemm.loader == "tma"
    source = chunked(plan, source, dense=by_tma and not _suits_im2col(source))
    weights = chunked(plan, views.weights, dense=True)
    bias = views.bias and chunked(plan, views.bias)

    # A TMA copy stays within one tap, so there each tap takes a whole number of steps.
    tap_length = round_up(source.shape[-1], gemm.k) if by_tma else source.shape[-1]
    k = math.prod(problem.kernel) * tap_length
    if k > MAX_INDEX:
        raise Unsupported("it indexes in 32 bits, and the sum has more terms than that")
    phases = math.prod(problem.stride) if backward else 1
    pixels = map(ceil_div, problem.in_spatial, problem.stride) if backward else problem.out_spatial
    m, n = problem.batch * math.prod(pixels), result.shape[-1]
    problems = problem.groups * phases
    splits = choose_splits(plan.gpu, gemm, GemmShape(problems, m, n, ceil_div(k, phases)))
    output, residual = output_with_residual(
        plan, result, views.residual, limit_splits(result, splits)
    )
    target = output.first()

    line = weights.shape[-1] * weights.itemsize if by_tma else CHUNK
    tap_strides = [stride // line for stride in weights.strides[2:-1]]
    axes = window.plan_axes(problem, source, target, tap_strides, backward=backward)
    shape = maps.WindowShape(
        axes=axes,
        corner=_lower_corner(problem, axes),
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
        channels = (views.y if backward else views.x).shape[-1]
        if problem.groups > 1 and channels % gemm.k:
            raise Unsupported(
                f"a TMA copy of {gemm.k} channels would run into the next group of {channels}"
            )
        inputs = _im2col(problem, source, axes, (gemm.k, gemm.tile.m)), _weight_boxes(gemm, weights)
    grid = plan_grid(gemm.tile, m, n, output, phases)
    blocks = output.shape[0] * problems * tile_count(gemm.tile, m, n)
    now, later = split_activation(task.activation, output.shape[0])
    epilogue = PlannedEpilogue(bias, residual, now)
    plan.launch(gemm, blocks, (*inputs, target), grid, shape, epilogue=epilogue)
    unpack_output(plan, output, result, later)


def _plan_wgrad(plan: LaunchPlan, gemm: Gemm, problem: ConvProblem, views: window.Operands) -> None:
    by_tma, width = gemm.loader == "tma", gemm.element.per_chunk
    x = chunked(plan, views.x, dense=by_tma and not _suits_im2col(views.x))
    out_grad = chunked(plan, views.y, dense=True)
    a_panel, b_panel = (shared.pitch // x.itemsize for shared in gemm.shared_tiles())
    # A TMA copy stays within one tap, so there each tap takes a whole number of panels.
    tap_length = round_up(x.shape[-1], b_panel) if by_tma else x.shape[-1]
    m, n = views.weights.shape[1], math.prod(problem.kernel) * tap_length
    pixels = problem.batch * math.prod(problem.out_spatial)
    splits = choose_splits(plan.gpu, gemm, GemmShape(problem.groups, m, n, pixels))
    splits = limit_splits(views.weights, max(splits, splits_for_accuracy(gemm, pixels)))
    output = kernel_output(plan, views.weights, splits, dense=True)

    _, group_stride, row_stride, *tap_strides = output.chunk_strides
    axes = window.plan_axes(problem, x, out_grad, tap_strides, backward=False)
    channels = problem.groups * out_grad.shape[-1]
    shape = maps.WgradShape(
        axes=axes,
        corner=_lower_corner(problem, axes),
        tap_chunks=divisor(tap_length // width),
        channel_chunks=x.shape[-1] // width,
        pixels=pixels,
        x=_activation_strides(x),
        out_grad=maps.Strides(outer=channels // width, group=out_grad.chunk_strides[-1]),
        result=maps.Strides(outer=row_stride, group=group_stride),
    )
    inputs: tuple[View | TensorMap, ...] = (out_grad, x)
    if by_tma:
        matrix = out_grad.reshaped((pixels, channels), (channels * x.itemsize, x.itemsize))
        inputs = TensorMap(matrix, (a_panel, gemm.k)), _im2col(problem, x, axes, (b_panel, gemm.k))
    blocks = splits * problem.groups * tile_count(gemm.tile, m, n)
    grid = plan_grid(gemm.tile, m, n, output)
    plan.launch(gemm, blocks, (*inputs, output), grid, shape, epilogue=PlannedEpilogue())
    unpack_output(plan, output, views.weights)


def _suits_im2col(source: View) -> bool:
    """TMA takes only forward strides, and sees the groups' channels as one axis."""
    *_, groups, channels = source.shape
    axes = zip(source.shape, source.strides, strict=True)
    forward = all(stride > 0 or length == 1 for length, stride in axes)
    return forward and (groups == 1 or source.strides[-2] == channels * source.itemsize)


def _lower_corner(problem: ConvProblem, axes: tuple[window.Axis, ...]) -> tuple[int, ...]:
    """Along each axis, the lowest position in the source that the first pixel's taps read."""
    options = window.axis_options(problem, len(axes))
    return tuple(
        ceil_div(before - (kernel - 1) * dilation, stride) if axis.tap_step < 0 else -before
        for axis, (kernel, stride, dilation, before, _) in zip(axes, options, strict=True)
    )


def _im2col(
    problem: ConvProblem, source: View, axes: tuple[window.Axis, ...], box: tuple[int, int]
) -> TensorMap:
    """The corners bound where a window may start, relative to the first and last pixel."""
    bits, lower, upper = _IM2COL_BITS[len(axes)], _lower_corner(problem, axes), []
    options = window.axis_options(problem, len(axes))
    for axis, low, (kernel, _, dilation, _, after) in zip(axes, lower, options, strict=True):
        if axis.pixel_step > _IM2COL_MAX_STRIDE:
            raise Unsupported(f"TMA takes strides of up to {_IM2COL_MAX_STRIDE}")
        if axis.tap_step < 0:
            high = low + axis.pixels.value - axis.source_size
        else:
            high = after - (kernel - 1) * dilation
        # CUTLASS's limit on the taps' offsets, which is a little tighter than their bits.
        offsets_fit = kernel * dilation < 2**bits
        if not offsets_fit or not all(-(2**bits) <= 2 * each < 2**bits for each in (low, high)):
            raise Unsupported(
                f"TMA holds a window's corners in {bits} bits, "
                "and the padding or the dilated kernel is larger"
            )
        upper.append(high)
    *pixels, groups, channels = source.shape
    merged = source.reshaped((*pixels, groups * channels), (*source.strides[:-2], source.itemsize))
    steps = tuple(axis.pixel_step for axis in reversed(axes))
    return TensorMap(merged, box, lower[::-1], tuple(upper[::-1]), steps)


def _weight_boxes(gemm: Gemm, weights: View) -> TensorMap:
    """Dense weights as `[C_out, taps, C_in / G]`, a box to each panel of the shared tile."""
    groups, out_channels, *kernel, channels = weights.shape
    taps, line = math.prod(kernel), channels * weights.itemsize
    flat = weights.reshaped(
        (groups * out_channels, taps, channels), (taps * line, line, weights.itemsize)
    )
    _, shared = gemm.shared_tiles()
    return TensorMap(flat, (shared.pitch // weights.itemsize, 1, shared.lines))
