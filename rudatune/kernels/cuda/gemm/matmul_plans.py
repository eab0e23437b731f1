"""Plans for a matmul on the GEMM main loop."""

from __future__ import annotations

import math

from rudatune.kernels.cuda.elements import chunk_length
from rudatune.kernels.cuda.gemm.config import GemmConfig, plan_grid, splits_for_accuracy
from rudatune.kernels.cuda.gemm.cost_model import GemmShape, choose_splits, tile_count
from rudatune.kernels.cuda.gemm.kernel import Gemm
from rudatune.kernels.cuda.gemm.matmul_map import BATCH_AXES, MatmulMap, matmul_shape
from rudatune.kernels.cuda.gemm.tiling import SharedTile
from rudatune.kernels.cuda.instructions import CHUNK
from rudatune.kernels.cuda.matrices import bias_row, fold_batch_into_rows, matrices, runs_along_k
from rudatune.kernels.cuda.plans import (
    Gpu,
    LaunchPlan,
    PlannedEpilogue,
    TensorMap,
    View,
    fit_leading_axes,
    require_32_bit_indices,
)
from rudatune.kernels.cuda.repack import (
    chunked,
    limit_splits,
    output_with_residual,
    split_activation,
    unpack_output,
)
from rudatune.kernels.tasks import DType, MatmulTask


def matmul_variant(
    gpu: Gpu, config: GemmConfig, k_major: tuple[bool, bool], dtype: DType, tf32: bool
) -> Gemm:
    return config.variant(gpu, MatmulMap(k_major, chunk_length(dtype)), dtype, tf32)


def plan_matmul(gpu: Gpu, config: GemmConfig, task: MatmulTask) -> LaunchPlan:
    a, b, out, residual = matrices(task)
    k_major = runs_along_k(a), runs_along_k(b)
    gemm = matmul_variant(gpu, config, k_major, task.dtype, task.tf32)
    require_32_bit_indices(a, b, out, residual)
    a, b, out, residual = fold_batch_into_rows(a, b, out, residual)
    *batch, m, n = out.shape

    plan, by_tma = LaunchPlan(gpu), config.loader == "tma"
    lines = [
        view if along_k else view.moved(-1, -2)
        for view, along_k in zip((a, b), k_major, strict=True)
    ]
    a, b = (chunked(plan, view, dense=by_tma and not _suits_tma(view)) for view in lines)
    tiles = tile_count(gemm.tile, m, n)
    splits = choose_splits(gpu, gemm, GemmShape(math.prod(batch), m, n, task.k))
    splits = limit_splits(out, max(splits, splits_for_accuracy(gemm, task.k)))
    output, residual = output_with_residual(plan, out, residual, splits)
    bias = (row := bias_row(task)) and chunked(plan, row)
    now, later = split_activation(task.activation, splits)

    grid = plan_grid(gemm.tile, m, n, output)
    views = [a, b, output.first(), residual or output.first()]
    for *piece, addend in fit_leading_axes(views, 2, BATCH_AXES):
        shape = matmul_shape(piece, task.k, out_unit=CHUNK)
        inputs: list[View | TensorMap] = [*piece[:2]]
        if by_tma:
            inputs = [_boxes(*pair) for pair in zip(piece[:2], gemm.shared_tiles(), strict=True)]
        blocks = splits * math.prod(piece[2].shape[:-2]) * tiles
        epilogue = PlannedEpilogue(bias, residual and addend, now)
        plan.launch(gemm, blocks, (*inputs, piece[2]), grid, shape, epilogue=epilogue)
    unpack_output(plan, output, out, later)
    return plan


def _suits_tma(view: View) -> bool:
    """TMA takes only forward strides. The index map deals with broadcast batch axes."""
    return min(view.strides) >= 0 and (view.strides[-2] > 0 or view.shape[-2] == 1)


def _boxes(view: View, shared: SharedTile) -> TensorMap:
    lengths = [
        length if stride else 1 for length, stride in zip(view.shape, view.strides, strict=True)
    ]
    box = (shared.pitch // view.itemsize, shared.lines, *[1] * BATCH_AXES)
    return TensorMap(view.reshaped(lengths, view.strides), box)
