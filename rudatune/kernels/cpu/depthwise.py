"""Depthwise layers, and grouped ones whose groups fit in a vector: channels lie in the lanes."""

from __future__ import annotations

import itertools
import math

import numpy as np

from rudatune.errors import Unsupported
from rudatune.kernels.cpu.conv_maps import dgrad_product, forward_product, patches, phases_by_axis
from rudatune.kernels.cpu.depthwise_wgrad import plan_lanewise_wgrad
from rudatune.kernels.cpu.host import Host, Kernel, round_up
from rudatune.kernels.cpu.main_loop import K_IN_ROWS_UNPACKED
from rudatune.kernels.cpu.matrix import plain
from rudatune.kernels.cpu.product import LONGEST_BLOCK, Blocks, Product, plan_products
from rudatune.kernels.cpu.register_tile import LanewiseTile
from rudatune.kernels.cpu.views import aligned_empty, float_type, view_at
from rudatune.kernels.tasks import ITEMSIZE, ConvTask

ITEM_BYTES = 128 << 10  # of the result: the phases of a strided dgrad then meet in the L2 cache
WIDEST_GROUP = 8


def plan_depthwise(task: ConvTask, host: Host, *, rows: int = 3) -> Kernel:
    problem, itemsize = task.problem, ITEMSIZE[task.dtype]
    channels, lanes = problem.in_channels, host.vector_bytes // itemsize
    group, taps = channels // problem.groups, math.prod(problem.kernel)
    if problem.out_channels != channels or lanes % group or group > WIDEST_GROUP:
        widths = [width for width in (1, 2, 4, WIDEST_GROUP) if width <= lanes]
        raise Unsupported(f"a group needs as many channels out as in, and one of {widths}")
    if taps * group > LONGEST_BLOCK:
        raise Unsupported(f"a filter has {taps * group} weights, over {LONGEST_BLOCK}")
    if task.conv_pass == "wgrad":
        return plan_lanewise_wgrad(task, host, group)

    padded = round_up(channels, lanes)
    products, tap_order = _products(task, group, padded * itemsize)
    vectors = 12 // rows if group == 1 else 1
    tile = LanewiseTile(itemsize=itemsize, lanes=lanes, rows=rows, vectors=vectors, group=group)
    item_rows = min(max(ITEM_BYTES // (channels * itemsize), 24), 1024)
    kernel = plan_products(products, 1, tile, Blocks(taps * group, padded, item_rows), host)
    dtype, is_forward = float_type(itemsize), task.conv_pass == "forward"
    shape = (problem.groups, group, taps, group)
    strides = tuple(itemsize * math.prod(shape[axis + 1 :]) for axis in range(4))

    def run(a: int, b: int, bias: int, out: int) -> None:
        # From [group, c_out, tap, c_in] to [tap, summed member, lane].
        weights = view_at(b, shape, strides, dtype)
        weights = weights.transpose(2, 3, 0, 1) if is_forward else weights.transpose(2, 1, 0, 3)
        arranged = aligned_empty((len(tap_order), group, padded), dtype)
        arranged[..., channels:] = 0
        arranged[..., :channels] = weights[tap_order].reshape(len(tap_order), group, channels)
        kernel(a, arranged.ctypes.data, bias, out)

    return run


def _products(task: ConvTask, group: int, row_bytes: int) -> tuple[list[Product], list[int]]:
    """The pass's products with all groups side by side, and the order of the taps in their `b`."""
    problem = task.problem
    numbers = np.arange(math.prod(problem.kernel)).reshape(problem.kernel)
    if task.conv_pass == "forward":
        unmerged = patches(task.a, problem, ITEMSIZE[task.dtype], merges=False)
        parts = [(forward_product(task)._replace(a=unmerged), numbers)]
    else:
        parts = [
            (
                dgrad_product(task, phases),
                numbers[tuple(slice(each.first_tap, None, each.tap_period) for each in phases)],
            )
            for phases in itertools.product(*phases_by_axis(problem))
        ]
    products: list[Product] = []
    tap_order: list[int] = []
    for product, taps in parts:
        offset, channels = len(tap_order) * group * row_bytes, problem.in_channels
        weights = plain([(taps.size * group, row_bytes)], channels, offset=offset)
        out = product.out._replace(run=channels)
        products.append(product._replace(b=weights, out=out, b_order=K_IN_ROWS_UNPACKED))
        tap_order += taps.ravel().tolist()
    return products, tap_order
