"""Encodes the descriptors that TMA reads. That is work for the host alone.

The driver writes a `CUtensorMap` only to an aligned address. cuda-bindings keeps its own wherever
Python's allocator puts it, so the driver's encoders are called through ctypes.
"""

from __future__ import annotations

import ctypes
import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any

from cuda.bindings import driver

from rudatune.devices.cuda_driver import checked
from rudatune.kernels.cuda.instructions import CHUNK
from rudatune.kernels.cuda.parameters import round_up
from rudatune.kernels.cuda.plans import TensorMap

_Encoded = ctypes.c_uint64 * 16
_ALIGNMENT = 128  # CUDA 12 asks for 64, and CUDA 13's header for this
_API_VERSION = 12000
_CACHED_ADDRESSES = 16  # an array library's allocator hands out the same few again and again
_LAST_DRIVER_WITH_SMALL_TENSOR_BUG = 13010
_SMALL_TENSOR_BYTES = 128 * 1024
# Only tensor-core kernels load by TMA, so float32 is rounded to tf32 as it is copied.
_DATA_TYPES = {"float16": "FLOAT16", "bfloat16": "BFLOAT16", "float32": "TFLOAT32"}


def encoder(tensor_map: TensorMap) -> Callable[[int], ctypes.Array[ctypes.c_uint64]]:
    """A function from the address of the view's buffer to an aligned `CUtensorMap`."""
    view, wide, narrow = tensor_map.view, ctypes.c_uint64, ctypes.c_int32
    lengths = view.shape[::-1]
    # An axis of length 1 has no stride of its own, and must still be given a valid one.
    strides = [stride or round_up(view.span, CHUNK) for stride in view.strides[-2::-1]]
    dtype = f"CU_TENSOR_MAP_DATA_TYPE_{_DATA_TYPES[view.dtype]}"
    head = int(getattr(driver.CUtensorMapDataType, dtype)), len(lengths)
    swizzle = f"CU_TENSOR_MAP_SWIZZLE_{tensor_map.box[0] * view.itemsize}B"

    geometry = [_array(wide, lengths), _array(wide, strides)]
    if tensor_map.steps:
        encode = _driver_function("cuTensorMapEncodeIm2col")
        corners = _array(narrow, tensor_map.lower_corner), _array(narrow, tensor_map.upper_corner)
        geometry += [*corners, *tensor_map.box, _array(narrow, (1, *tensor_map.steps, 1))]
    else:
        encode = _driver_function("cuTensorMapEncodeTiled")
        geometry += [_array(narrow, tensor_map.box), _array(narrow, [1] * len(lengths))]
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
    def at(address: int) -> ctypes.Array[ctypes.c_uint64]:
        memory = ctypes.create_string_buffer(ctypes.sizeof(_Encoded) + _ALIGNMENT)
        encoded = _Encoded.from_buffer(memory, -ctypes.addressof(memory) % _ALIGNMENT)
        start = ctypes.c_void_p(address + view.offset)
        status = encode(encoded, *head, start, *geometry, *map(int, options))
        checked((driver.CUresult(status),))
        if needs_patch:
            # These drivers set bit 85, which suits only large tensors. CUTLASS and Triton clear it.
            encoded[1] &= ~(1 << 21)
        return encoded

    return at


def _array(kind: Any, values: Sequence[int]) -> Any:
    return (kind * len(values))(*values)


@functools.cache
def _driver_function(name: str) -> Any:
    """From the library that cuda-bindings has loaded. It takes Python's ints as C ints."""
    library = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    address, found = ctypes.c_void_p(), ctypes.c_int()
    request = _API_VERSION, ctypes.c_uint64(0), ctypes.byref(found)
    library.cuGetProcAddress_v2(name.encode(), ctypes.byref(address), *request)
    if not address.value:
        raise RuntimeError(f"the CUDA driver has no {name}")
    return ctypes.CFUNCTYPE(ctypes.c_int)(address.value)
