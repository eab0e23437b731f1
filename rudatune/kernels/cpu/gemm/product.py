"""Planning the main loop: block sizes, scratch memory, and the work items."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from rudatune.kernels.cpu.activation import NO_ACTIVATION, ActivationWords
from rudatune.kernels.cpu.codegen.compiler import routine_address
from rudatune.kernels.cpu.codegen.simd import WORD
from rudatune.kernels.cpu.gemm.gather import ROW_TABLES, SEGMENT_BYTES
from rudatune.kernels.cpu.gemm.main_loop import (
    K_IN_COLUMNS,
    K_IN_PANELS,
    K_IN_ROWS,
    Loop,
    Scratch,
    run_items,
)
from rudatune.kernels.cpu.gemm.matrix import MATRIX, Matrix, plain, record_type
from rudatune.kernels.cpu.gemm.packing import CopyRows, TransposeRows
from rudatune.kernels.cpu.gemm.prefetch import MAX_PREFETCHES
from rudatune.kernels.cpu.gemm.register_tile import UNROLL, Tile
from rudatune.kernels.cpu.host import (
    CACHE_LINE,
    Host,
    Kernel,
    ceil_div,
    even_block,
    odd_lines,
)
from rudatune.kernels.cpu.panels import Panels, panel_width
from rudatune.kernels.cpu.parallel.launch import Launch, PartialSums
from rudatune.kernels.cpu.parallel.partition import Dimension, Span, split_work, useful_threads
from rudatune.kernels.cpu.parallel.scratch import lay_out

ROWS_PER_ITEM = 1536  # enough to pay for packing b, and few enough to stay in the last cache
ROWS_PER_ITEM_FOR_PANELS = 384  # no packing to pay for, so they can stay in the L2 cache
FEW_ROWS = 256
PACKED_A_BYTES = 1 << 20
ALL_PACKED_A_BYTES = 16 << 20  # over the threads
MAX_CHAIN = 1024  # blocks added one after another; more would let rounding errors grow
MAX_BLOCK = 4096


class Product(NamedTuple):
    """`out = a @ b` for each group."""

    a: Matrix
    b: Matrix
    out: Matrix
    a_order: int
    b_order: int
    bias_step: int = 0  # from one group to the next
    prefetches_blocks: int = False  # the planner's choice; otherwise it prefetches `a`'s rows

    @property
    def packs_b(self) -> bool:
        return self.b_order in (K_IN_COLUMNS, K_IN_ROWS)

    @property
    def depth(self) -> int:
        return self.a.columns if self.a_order == K_IN_COLUMNS else self.a.rows


_PRODUCT = record_type(Product._fields, a=MATRIX, b=MATRIX, out=MATRIX)
_ITEM = record_type(
    [
        *("product", "out_offset", "first_group", "groups", "first_row", "rows"),
        *("first_column", "columns", "first_k", "depth"),
    ]
)


class BlockSizes(NamedTuple):
    """The cache blocking: how much of k, n and m one block covers."""

    depth: int
    columns: int
    rows: int


def with_panels(product: Product, groups: int, tile: Tile) -> tuple[Product, Panels]:
    """The same product, with a dense `b` that has been packed for this tile."""
    width = panel_width(product.out.run, tile.width, tile.lanes)
    sizes = groups, product.out.run, product.depth, width, tile.itemsize
    panels = Panels(*sizes, k_is_outer=product.b_order == K_IN_ROWS)
    b = plain([(panels.per_group, panels.panel_step)], width, group_step=panels.group_step)
    return product._replace(b=b, b_order=K_IN_PANELS), panels


def cache_blocks(products: Sequence[Product], tile: Tile, host: Host) -> BlockSizes:
    """A block of `b` fills half of the L2 cache. A deep one stores accumulators less often."""
    depth = 512 if products[0].a_order == K_IN_COLUMNS else 256
    elements = host.l2_bytes // 2 // tile.itemsize
    whole_depth = max(product.depth for product in products)
    columns = max(product.out.run for product in products)
    if (rows := products[0].out.rows) <= FEW_ROWS and products[0].b_order == K_IN_ROWS:
        # Long rows stream best, and the next block must fit in the cache with this one.
        elements, depth = elements // 4, min(depth, max(rows, 64))
    item_rows = ROWS_PER_ITEM
    if products[0].b_order == K_IN_PANELS:
        # The weights come from memory. Small blocks leave little that cannot be prefetched, which
        # also needs each block to lie within one tap.
        elements, a, item_rows = elements // 4, products[0].a, ROWS_PER_ITEM_FOR_PANELS
        if a.taps > 1 and a.run >= depth // 4 and products[0].a_order == K_IN_COLUMNS:
            whole_depth, depth = a.run, min(depth, a.run)
    column_block = even_block(columns, elements // max(min(depth, whole_depth), 64), tile.width)
    if products[0].a_order == K_IN_COLUMNS:
        deepest = min(max(elements // column_block, depth), MAX_BLOCK)
        return BlockSizes(even_block(whole_depth, deepest, UNROLL), column_block, item_rows)
    depth_block = even_block(whole_depth, depth, UNROLL)
    packed_bytes = min(PACKED_A_BYTES, ALL_PACKED_A_BYTES // host.threads)
    rows = min(packed_bytes // (depth_block * tile.itemsize), ROWS_PER_ITEM)
    return BlockSizes(depth_block, column_block, rows)


def plan_products(
    products: Sequence[Product],
    groups: int,
    tile: Tile,
    blocks: BlockSizes,
    host: Host,
    *,
    splits_depth: bool = False,
    activation: ActivationWords = NO_ACTIVATION,
) -> Kernel:
    """A kernel for products that write separate parts of one result.

    If `splits_depth`, threads may divide a long sum (split-K). That needs a single product whose
    result has evenly spaced rows. The kernel is then a `PartialSums`, which applies no epilogue.
    """
    work = sum(
        each.out.rows * ceil_div(each.out.run, tile.lanes) * (each.depth + 8) for each in products
    )
    threads, out = useful_threads(host, groups * work), products[0].out
    row_bytes = out.run * tile.itemsize
    out_bytes = groups * out.rows * row_bytes
    max_parts = PartialSums.max_parts(out_bytes) if splits_depth else 1
    spans = [_partition(each, groups, tile, blocks, threads, max_parts) for each in products]
    items, parts = _list_items(spans, out_bytes), len(spans[0][-1])
    if parts > 1:
        dense = plain([(out.rows, row_bytes)], out.run, group_step=out.rows * row_bytes)
        products = [products[0]._replace(out=dense)]
        activation = NO_ACTIVATION
    blocks = blocks._replace(rows=int(items["rows"].max()))
    products = [
        each._replace(prefetches_blocks=_prefetches_blocks(each, blocks)) for each in products
    ]
    zeros = np.zeros(_longest_padding(products, tile, blocks), np.uint8)
    loop = _describe_loop(products, tile, blocks, zeros.ctypes.data, host)
    needs = (_scratch_sizes(product, loop, blocks) for product in products)
    offsets, size = lay_out(map(max, zip(*needs, strict=True)))
    fixed = (loop, Scratch(*offsets), np.array(products, _PRODUCT))
    launch = Launch(
        run_items, fixed, items, size, threads, host, keep_alive=zeros, activation=activation
    )
    if parts == 1:
        return launch
    steps = (out.group_step, out.x.step, tile.itemsize)
    return PartialSums(launch, parts, (groups, out.rows, out.run), steps, tile.itemsize)


def _prefetches_blocks(product: Product, blocks: BlockSizes) -> bool:
    """Whether to prefetch the next block rather than `a`: it costs more, and is easy to list."""
    if product.b_order == K_IN_PANELS:
        return product.a.taps == 1 or product.a.run % blocks.depth == 0
    is_plain = product.a.taps == product.b.taps == 1 and product.packs_b
    return is_plain and (product.a_order == K_IN_ROWS or product.out.rows <= FEW_ROWS)


def _partition(
    product: Product,
    groups: int,
    tile: Tile,
    blocks: BlockSizes,
    threads: int,
    max_parts: int,
) -> list[list[Span]]:
    rows, chain = product.out.rows, ceil_div(max(product.depth, 1), blocks.depth)
    depth_parts = min(ceil_div(chain, MAX_CHAIN), max_parts)
    # Each split costs one more read of the other operand, or a partial sum.
    row_cost = 3 if product.b_order == K_IN_PANELS else 8
    return split_work(
        threads,
        Dimension(groups, 1, cost=0),
        Dimension(rows, tile.rows, cost=row_cost, parts=ceil_div(rows, blocks.rows)),
        Dimension(product.out.run, tile.width, cost=8),
        Dimension(product.depth, UNROLL, cost=32, parts=depth_parts, max_parts=max_parts),
    )


def _list_items(spans: list[list[list[Span]]], part_bytes: int) -> Any:
    items = []
    for product, (groups, rows, columns, depths) in enumerate(spans):
        choices = itertools.product(groups, enumerate(rows), columns, enumerate(depths))
        for group, (position, row), column, (part, k) in choices:
            item = (product, part * part_bytes, *group, *row, *column, *k)
            items.append((position / len(rows), item))
    # Products whose rows interleave in memory alternate, so that they share cache lines.
    items.sort(key=lambda pair: pair[0])
    return np.array([item for _, item in items], _ITEM)


def _describe_loop(
    products: Sequence[Product], tile: Tile, blocks: BlockSizes, zeros: int, host: Host
) -> Loop:
    vectors = {"itemsize": tile.itemsize, "lanes": tile.lanes}
    b_orders = {product.b_order for product in products}
    routines = (
        tile,
        CopyRows(**vectors, width=tile.rows) if products[0].a_order == K_IN_ROWS else None,
        CopyRows(**vectors, width=tile.width) if K_IN_ROWS in b_orders else None,
        TransposeRows(**vectors, width=tile.width) if K_IN_COLUMNS in b_orders else None,
    )
    tile_at, copy_a, copy_b, transpose_b = (
        routine_address(routine, host.folder) if routine else 0 for routine in routines
    )
    panel_row = tile.width * tile.itemsize
    b_steps = panel_row, odd_lines(blocks.depth * panel_row)
    if products[0].b.taps > 1 and products[0].b.run % tile.width:
        b_steps = odd_lines(blocks.columns * tile.itemsize + panel_row), panel_row
    if K_IN_PANELS in b_orders:
        b_steps = (row := products[0].b.run * tile.itemsize), products[0].depth * row
    longest_table = max(blocks.rows + 3 * tile.rows, blocks.depth, blocks.columns)
    return Loop(
        tile=tile_at,
        copy_a=copy_a,
        copy_b=copy_b,
        transpose_b=transpose_b,
        zeros=zeros,
        itemsize=tile.itemsize,
        tile_rows=tile.rows,
        tile_width=tile.width,
        depth_block=blocks.depth,
        column_block=blocks.columns,
        a_slab_step=odd_lines(blocks.depth * tile.rows * tile.itemsize),
        b_row_step=b_steps[0],
        b_panel_step=b_steps[1],
        pitch=odd_lines(longest_table * WORD),
    )


def _longest_padding(products: Sequence[Product], tile: Tile, blocks: BlockSizes) -> int:
    if not any(product.a.padded or product.b.padded for product in products):
        return 0
    return max(blocks.depth, blocks.columns) * tile.itemsize + CACHE_LINE


def _scratch_sizes(product: Product, loop: Loop, blocks: BlockSizes) -> Scratch:
    a, b = product.a, product.b
    a_segments = ceil_div(blocks.depth, a.run) + 1
    b_segments = ceil_div(blocks.columns, max(b.run, 1)) + 1
    panels = ceil_div(blocks.columns, loop.tile_width)
    packs_a = product.a_order == K_IN_ROWS
    partial_runs = max(
        loop.tile_rows * a_segments * a.run * (a.span > 1), blocks.depth * b.run * (b.span > 1)
    )
    return Scratch(
        packed_b=product.packs_b * max(panels * loop.b_panel_step, blocks.depth * loop.b_row_step),
        packed_a=packs_a * ceil_div(blocks.rows, loop.tile_rows) * loop.a_slab_step,
        a_rows=ROW_TABLES * loop.pitch,
        out_rows=loop.pitch,
        source_rows=ROW_TABLES * loop.pitch,
        a_segments=a_segments * SEGMENT_BYTES,
        source_segments=max(b_segments, 2) * SEGMENT_BYTES,
        redirected=max(a_segments * loop.tile_rows * WORD, loop.pitch),
        partial_runs=partial_runs * loop.itemsize,
        prefetches=(MAX_PREFETCHES + 1) * WORD,
    )
