"""Any convolution pass on the main loop, with its operands gathered as they are read."""

from __future__ import annotations

import itertools

from rudatune.kernels.cpu.activation import activation_words
from rudatune.kernels.cpu.gemm.conv_maps import (
    dgrad_product,
    forward_product,
    phases_by_axis,
    wgrad_product,
)
from rudatune.kernels.cpu.gemm.product import cache_blocks, plan_products, with_panels
from rudatune.kernels.cpu.gemm.register_tile import ProductTile
from rudatune.kernels.cpu.host import Host, Kernel
from rudatune.kernels.cpu.panels import reading
from rudatune.kernels.tasks import ITEMSIZE, ConvTask


def plan_implicit_gemm(task: ConvTask, host: Host, *, rows: int, vectors: int) -> Kernel:
    if task.conv_pass == "dgrad":
        phases = itertools.product(*phases_by_axis(task.problem))
        products = [dgrad_product(task, phase) for phase in phases]
    else:
        products = [forward_product(task) if task.conv_pass == "forward" else wgrad_product(task)]
    tile = product_tile(ITEMSIZE[task.dtype], host, rows, vectors)
    groups, panels = task.problem.groups, None
    if task.packed:
        products[0], panels = with_panels(products[0], groups, tile)
    plan = products, groups, tile, cache_blocks(products, tile, host), host
    if task.conv_pass == "wgrad":
        return swapped(plan_products(*plan, splits_depth=True))
    return reading(panels, plan_products(*plan, activation=activation_words(task, host)))


def swapped(kernel: Kernel) -> Kernel:
    """For a product whose left operand is the task's second."""
    return lambda a, b, epilogue, out: kernel(b, a, epilogue, out)


def product_tile(itemsize: int, host: Host, rows: int, vectors: int) -> ProductTile:
    lanes = host.vector_bytes // itemsize
    return ProductTile(itemsize=itemsize, lanes=lanes, rows=rows, vectors=vectors)
