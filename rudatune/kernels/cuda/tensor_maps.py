"""Encodes the descriptors that TMA reads. That is work for the host alone."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable
from typing import Any

from cuda.bindings import driver

from rudatune.kernels.cuda.driver_calls import checked
from rudatune.kernels.cuda.instructions import CHUNK
from rudatune.kernels.cuda.parameters import round_up
from rudatune.kernels.cuda.plans import TensorMap

_CACHED_ADDRESSES = 16  # an array library's allocator hands out the same few again and again
_LAST_DRIVER_WITH_SMALL_TENSOR_BUG = 13010
_SMALL_TENSOR_BYTES = 128 * 1024


def encoder(tensor_map: TensorMap) -> Callable[[int], Any]:
    """A function from the address of the view's buffer to a `CUtensorMap`."""
    view, wide, narrow = tensor_map.view, driver.cuuint64_t, driver.cuuint32_t
    lengths = view.shape[::-1]
    # An axis of length 1 has no stride of its own, and must still be given a valid one.
    strides = [stride or round_up(view.span, CHUNK) for stride in view.strides[-2::-1]]
    dtype = getattr(driver.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_{view.dtype.upper()}")
    swizzle = f"CU_TENSOR_MAP_SWIZZLE_{tensor_map.box[0] * view.itemsize}B"

    geometry: list[Any] = [[wide(n) for n in lengths], [wide(stride) for stride in strides]]
    if tensor_map.steps:
        encode = driver.cuTensorMapEncodeIm2col
        geometry += [list(tensor_map.lower_corner), list(tensor_map.upper_corner), *tensor_map.box]
        geometry.append([narrow(step) for step in (1, *tensor_map.steps, 1)])
    else:
        encode = driver.cuTensorMapEncodeTiled
        geometry += [[narrow(n) for n in tensor_map.box], [narrow(1)] * len(lengths)]
    options = (
        driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        getattr(driver.CUtensorMapSwizzle, swizzle),
        driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
        driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,  # which fills with zeros
    )
    needs_patch = (
        view.span < _SMALL_TENSOR_BYTES
        and checked(driver.cuDriverGetVersion()) <= _LAST_DRIVER_WITH_SMALL_TENSOR_BUG
    )

    @functools.lru_cache(_CACHED_ADDRESSES)
    def at(address: int) -> Any:
        encoded = checked(encode(dtype, len(lengths), address + view.offset, *geometry, *options))
        if needs_patch:
            # These drivers set bit 85, which suits only large tensors. CUTLASS and Triton clear it.
            ctypes.c_uint64.from_address(encoded.getPtr() + 8).value &= ~(1 << 21)
        return encoded

    return at
