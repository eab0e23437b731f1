"""Matrix products on the main loop."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any

import attrs
import numpy as np

from rudatune.errors import Unsupported
from rudatune.kernels.cpu.activation import NO_ACTIVATION, ActivationWords, activation_words
from rudatune.kernels.cpu.epilogue import addends_of, finish, with_epilogue_after
from rudatune.kernels.cpu.gemm.implicit_gemm import product_tile, swapped
from rudatune.kernels.cpu.gemm.main_loop import K_IN_COLUMNS, K_IN_ROWS, K_IN_ROWS_UNPACKED
from rudatune.kernels.cpu.gemm.matrix import Matrix, plain
from rudatune.kernels.cpu.gemm.product import (
    BlockSizes,
    Product,
    cache_blocks,
    plan_products,
    with_panels,
)
from rudatune.kernels.cpu.host import (
    NO_EPILOGUE,
    Epilogue,
    Host,
    Kernel,
    Planner,
    even_block,
    round_up,
)
from rudatune.kernels.cpu.limits import MAX_STREAMED_ROWS
from rudatune.kernels.cpu.panels import panels_of, reading
from rudatune.kernels.cpu.parallel.launch import PartialSums
from rudatune.kernels.cpu.staging import (
    CHUNK_BYTES,
    check_workspace,
    compute_type,
    is_readable,
    lies_like,
)
from rudatune.kernels.cpu.views import boxes, float_type, store_rounded, view_of, widened
from rudatune.kernels.tasks import ITEMSIZE, Layout, MatmulTask, dense, without_epilogue

STREAMED_SUM_BYTES = 128 << 10


def plan_gemm(task: MatmulTask, host: Host, *, rows: int, vectors: int) -> Kernel:
    """`b` is packed, block by block, unless it is packed already."""
    tile = product_tile(ITEMSIZE[task.dtype], host, rows, vectors)

    def plan(product: Product, groups: int, activation: ActivationWords) -> Kernel:
        panels = None
        if task.packed and not any(task.b.steps[:-2]):
            product, panels = with_panels(product, 1, tile)
            product = product._replace(b=product.b._replace(group_step=0))
        sizes = groups, tile, cache_blocks([product], tile, host), host
        kernel = plan_products([product], *sizes, splits_depth=True, activation=activation)
        return reading(panels, kernel)

    return _over_batch(task, host, plan)


def plan_streamed(task: MatmulTask, host: Host, *, rows: int, depth: int, prefetch: bool) -> Kernel:
    """For few rows: `b` is read once, in place, `depth` rows at a time, into cached sums.

    The processor's own prefetcher follows long rows best; short ones need `prefetch`.
    """
    tile = product_tile(ITEMSIZE[task.dtype], host, rows, min(12 // rows, 8))
    tile = attrs.evolve(tile, streams_b=prefetch)
    if task.m > MAX_STREAMED_ROWS:
        raise Unsupported(f"it is for up to {MAX_STREAMED_ROWS} rows, not {task.m}")
    if not is_readable(task.b, task.dtype) or task.n % tile.lanes:
        raise Unsupported(f"b's rows must be contiguous, in whole vectors of {tile.lanes}")
    columns = even_block(task.n, STREAMED_SUM_BYTES // (task.m * tile.itemsize), tile.width)
    blocks = BlockSizes(depth, min(columns, 4096), round_up(task.m, tile.rows))

    def plan(product: Product, groups: int, activation: ActivationWords) -> Kernel:
        products, sizes = [product._replace(b_order=K_IN_ROWS_UNPACKED)], (groups, tile, blocks)
        return plan_products(products, *sizes, host, splits_depth=True, activation=activation)

    return _over_batch(task, host, plan)


def plan_staged_matmul(
    plan: Planner, task: MatmulTask, host: Host, *, swaps: bool = False
) -> Kernel:
    """`plan`'s kernel for any layouts and dtype. If it `swaps`, it computes `(b.T @ a.T).T`."""
    if swaps:
        own = task.b, task.a, task.out, task.bias, task.residual
        layouts: dict[str, Any] = {
            name: layout and layout.transposed()
            for name, layout in zip(("a", "b", "out", "bias", "residual"), own, strict=True)
        }
        mirrored = attrs.evolve(task, m=task.n, n=task.m, packed=False, **layouts)
        return swapped(plan_staged_matmul(plan, mirrored, host))
    copies = [
        *(
            not is_readable(each, task.dtype) and not is_readable(each, task.dtype, -2)
            for each in (task.a, task.b)
        ),
        not is_readable(task.out, task.dtype),
    ]
    return _staged(plan, task, host, copies) if any(copies) else plan(task, host)


def _staged(plan: Planner, task: MatmulTask, host: Host, copies: list[bool]) -> Kernel:
    """Works through boxes of the result, each with all of its `k`."""
    dtype = compute_type(task.dtype)
    copies[2] |= task.in_place  # the residual must outlast the sums
    itemsize, layouts = ITEMSIZE[dtype], (task.a, task.b, task.out)
    limit = CHUNK_BYTES // itemsize
    side = max(limit // task.k, 64) if copies[0] or copies[1] else math.inf
    columns = even_block(task.n, int(min(side, limit // min(task.m, 1024))), 16)
    rows = even_block(task.m, int(min(side, limit // columns)), 1)
    rows, columns = min(rows, task.m), min(columns, task.n)
    sizes = rows * task.k, task.k * columns, rows * columns
    elements = sum(itertools.compress(sizes, copies))
    check_workspace(elements * itemsize, layouts, task.dtype)

    @functools.cache  # whole boxes, and ragged ones
    def kernel(batch: tuple[int, ...], m: int, n: int) -> Kernel:
        shapes = (*batch, m, task.k), (*batch, task.k, n), (*batch, m, n)
        a, b, out = (
            dense(shape, itemsize) if copied else layout._replace(shape=shape)
            for shape, layout, copied in zip(shapes, layouts, copies, strict=True)
        )
        box = attrs.evolve(
            task, batch=batch, m=m, n=n, dtype=dtype, a=a, b=b, out=out, packed=False
        )
        return plan(without_epilogue(box), host)

    def cuts() -> tuple[list[tuple[slice, ...]], ...]:
        limits = (task.batch, limit // elements), ((task.m,), rows), ((task.n,), columns)
        return tuple(list(boxes(*limit)) for limit in limits)

    # A refusal must come before anything is written.
    for batch, (i,), (j,) in itertools.product(*((each[0], each[-1]) for each in cuts())):
        kernel(tuple(each.stop - each.start for each in batch), i.stop - i.start, j.stop - j.start)
    wide = float_type(itemsize)

    def run(a: int, b: int, epilogue: Epilogue, out: int) -> None:
        left, right, result = (
            view_of(*each, task.dtype) for each in zip((a, b, out), layouts, strict=True)
        )
        (batches, row_cuts, column_cuts), addends = cuts(), addends_of(task, epilogue)
        for batch, (j,) in itertools.product(batches, column_cuts):
            b_box = widened(right[*batch, :, j], wide) if copies[1] else right[*batch, :, j]
            for (i,) in row_cuts:
                a_box = widened(left[*batch, i], wide) if copies[0] else left[*batch, i]
                box = result[*batch, i, j]
                target = np.empty(box.shape, wide) if copies[2] else box
                addresses = a_box.ctypes.data, b_box.ctypes.data, NO_EPILOGUE, target.ctypes.data
                kernel(box.shape[:-2], *box.shape[-2:])(*addresses)
                finish(target, addends, (*batch, i, j), task)
                if copies[2]:
                    store_rounded(box, target)
                del a_box, target
            del b_box

    return run


def _over_batch(
    task: MatmulTask, host: Host, plan: Callable[[Product, int, ActivationWords], Kernel]
) -> Kernel:
    """The batch's innermost evenly spaced axes are the loop's groups; Python walks the rest."""
    layouts = task.a, task.b, task.out
    axes: list[tuple[int, tuple[int, ...]]] = [(1, (0, 0, 0))]
    for axis, size in enumerate(task.batch):
        steps = tuple(layout.strides[axis] for layout in layouts)
        if axes[-1][0] == 1 or axes[-1][1] == tuple(size * step for step in steps):
            axes[-1] = (axes[-1][0] * size, steps)
        elif size > 1:
            axes.append((size, steps))
    *outer, (groups, group_steps) = axes
    by_rows = [is_readable(layout, task.dtype) for layout in layouts]
    a, b, out = map(_matrix, layouts, by_rows, group_steps)
    orders = K_IN_COLUMNS if by_rows[0] else K_IN_ROWS, K_IN_ROWS if by_rows[1] else K_IN_COLUMNS
    fuses = _suits_the_tile(task)
    activation = activation_words(task, host) if fuses else NO_ACTIVATION
    kernel = plan(Product(a, b, out, *orders), groups, activation)

    def run(a: int, b: int, epilogue: Epilogue, out: int) -> None:
        bias, residual = epilogue
        for index in itertools.product(*(range(size) for size, _ in outer)):
            moves = [
                [at * step for step in steps] for at, (_, steps) in zip(index, outer, strict=True)
            ]
            a_move, b_move, out_move = map(sum, zip(*moves, strict=True))
            kernel(a + a_move, b + b_move, (bias, residual and residual + out_move), out + out_move)

    whole = reading(panels_of(kernel), run) if outer else kernel
    return (
        whole if fuses and not isinstance(kernel, PartialSums) else with_epilogue_after(whole, task)
    )


def _suits_the_tile(task: MatmulTask) -> bool:
    """Whether the tile can read the bias and the residual. After a swap, it cannot the bias."""
    bias = task.bias
    has_plain_bias = bias is None or (is_readable(bias, task.dtype) and not any(bias.steps[:-1]))
    return has_plain_bias and lies_like(task.residual, task.out, task.dtype)


def _matrix(layout: Layout, by_rows: bool, group_step: int) -> Matrix:
    outer, inner = (-2, -1) if by_rows else (-1, -2)
    grid = [(layout.shape[outer], layout.strides[outer])]
    return plain(grid, layout.shape[inner], group_step=group_step)
