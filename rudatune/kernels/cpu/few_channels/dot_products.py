"""The forward pass for a few output channels, which would leave most of a vector's lanes empty."""

from __future__ import annotations

from rudatune.errors import Unsupported
from rudatune.kernels.cpu.activation import activation_words
from rudatune.kernels.cpu.few_channels.routines import DotTile
from rudatune.kernels.cpu.gemm.conv_maps import forward_product
from rudatune.kernels.cpu.gemm.main_loop import K_IN_COLUMNS_UNPACKED
from rudatune.kernels.cpu.gemm.product import MAX_BLOCK, ROWS_PER_ITEM, BlockSizes, plan_products
from rudatune.kernels.cpu.host import Host, Kernel, even_block
from rudatune.kernels.cpu.limits import MAX_DOT_PRODUCTS
from rudatune.kernels.tasks import ITEMSIZE, ConvTask


def plan_dot_products(task: ConvTask, host: Host, *, rows: int) -> Kernel:
    """More `rows` reuse the weights more. Fewer read memory in order, which a short sum needs."""
    product = forward_product(task)._replace(b_order=K_IN_COLUMNS_UNPACKED)
    itemsize, columns = ITEMSIZE[task.dtype], product.out.run
    if columns > MAX_DOT_PRODUCTS:
        raise Unsupported(f"it is for up to {MAX_DOT_PRODUCTS} output channels in a group")
    width = next(width for width in (3, 2, 1) if columns % width == 0)
    lanes = host.vector_bytes // itemsize
    tile = DotTile(itemsize=itemsize, lanes=lanes, rows=min(rows, 12 // width), width=width)
    blocks = BlockSizes(even_block(product.depth, MAX_BLOCK, lanes), columns, ROWS_PER_ITEM)
    activation = activation_words(task, host)
    return plan_products([product], task.problem.groups, tile, blocks, host, activation=activation)
