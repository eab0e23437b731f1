"""Calls that encode tensor maps, with the limits that `cuda.h` gives for them."""

from __future__ import annotations

import ctypes

import attrs

from rudatune.emulator.driver.calls import (
    DriverError,
    Int,
    Pointer,
    Status,
    Unsigned,
    call,
    get_array,
    require,
)
from rudatune.emulator.driver.state import Driver
from rudatune.emulator.machine.tensor_map import SIZE, TensorMap

# By CUtensorMapDataType. The types that flush subnormals or pack as they copy are not modelled.
_TFLOAT32 = 11
_ITEMSIZES = dict(enumerate((1, 2, 4, 4, 8, 8, 2, 4, 8, 2))) | {_TFLOAT32: 4}
_FIRST_FLOAT = 6
# These drivers can mark a small tensor as large. Here they always do, so that no test misses it.
_LAST_VERSION_WITH_SMALL_TENSOR_BUG = 13010
_CORNER_LIMITS = {3: 32768, 4: 128, 5: 16}


@call("cuTensorMapEncodeTiled")
def encode_tiled(
    driver: Driver,
    result: Pointer,
    dtype: Int,
    rank: Unsigned,
    address: Pointer,
    shape: Pointer,
    strides: Pointer,
    box: Pointer,
    steps: Pointer,
    interleave: Int,
    swizzle: Int,
    promotion: Int,
    fill: Int,
) -> None:
    require(1 <= rank <= 5, f"the rank must be 1 to 5, not {rank}")
    tensor = _describe(
        driver, dtype, rank, address, shape, strides, steps, interleave, swizzle, fill
    )
    _write(result, attrs.evolve(tensor, box=get_array(box, rank, ctypes.c_uint32)))


@call("cuTensorMapEncodeIm2col")
def encode_im2col(
    driver: Driver,
    result: Pointer,
    dtype: Int,
    rank: Unsigned,
    address: Pointer,
    shape: Pointer,
    strides: Pointer,
    lower_corner: Pointer,
    upper_corner: Pointer,
    channels: Unsigned,
    pixels: Unsigned,
    steps: Pointer,
    interleave: Int,
    swizzle: Int,
    promotion: Int,
    fill: Int,
) -> None:
    require(rank in _CORNER_LIMITS, f"the rank must be 3 to 5, not {rank}")
    require(1 <= pixels <= 1024, f"the pixels must be 1 to 1024, not {pixels}")
    tensor = _describe(
        driver, dtype, rank, address, shape, strides, steps, interleave, swizzle, fill
    )
    lower, upper = (get_array(x, rank - 2, ctypes.c_int) for x in (lower_corner, upper_corner))
    limit = _CORNER_LIMITS[rank]
    reason = f"the corners {lower} and {upper} must lie in [{-limit}, {limit - 1}]"
    require(all(-limit <= x < limit for x in lower + upper), reason)
    sides = zip(tensor.shape[1:-1], lower, upper, strict=True)
    require(all(low < size + high for size, low, high in sides), "the box has no area")
    _write(result, attrs.evolve(tensor, box=(channels,), pixels=pixels, lower=lower, upper=upper))


@call("cuTensorMapReplaceAddress")
def replace_address(driver: Driver, result: Pointer, address: Pointer) -> None:
    tensor = TensorMap.decode(ctypes.string_at(result, SIZE))
    if tensor is None:
        raise DriverError(Status.INVALID_VALUE, "this is not a tensor map")
    _write(result, attrs.evolve(tensor, address=address))


def _describe(
    driver: Driver,
    dtype: int,
    rank: int,
    address: int,
    shape: int,
    strides: int,
    steps: int,
    interleave: int,
    swizzle: int,
    fill: int,
) -> TensorMap:
    driver.current()
    require(driver.arch.sm >= 90, "tensor maps need sm_90", Status.NOT_SUPPORTED)
    modelled = dtype in _ITEMSIZES and not interleave and 0 <= swizzle <= 3
    require(modelled, "this type, interleave or swizzle is not modelled", Status.NOT_SUPPORTED)
    require(not fill or dtype >= _FIRST_FLOAT, "only floats can be filled with NaN")
    return TensorMap(
        address=address,
        itemsize=_ITEMSIZES[dtype],
        shape=get_array(shape, rank),
        strides=(_ITEMSIZES[dtype], *get_array(strides, rank - 1)),
        box=(),
        steps=get_array(steps, rank, ctypes.c_uint32),
        swizzle=16 << swizzle,
        fills_nan=bool(fill),
        rounds_to_tf32=dtype == _TFLOAT32,
        large_tensor_bit=driver.version <= _LAST_VERSION_WITH_SMALL_TENSOR_BUG,
    )


def _write(result: int, tensor: TensorMap) -> None:
    row = tensor.box[0] * tensor.itemsize
    rules = {
        f"the address {tensor.address:#x} must be a multiple of 16": tensor.address % 16 == 0,
        f"the sizes {tensor.shape} must be 1 to 2**31": all(1 <= x <= 2**31 for x in tensor.shape),
        f"the strides {tensor.strides[1:]} must be multiples of 16 below 2**40": all(
            x % 16 == 0 and x < 2**40 for x in tensor.strides[1:]
        ),
        f"the box {tensor.box} must be 1 to 256 a side": all(1 <= x <= 256 for x in tensor.box),
        f"the steps {tensor.steps} must be 1 to 8": all(1 <= x <= 8 for x in tensor.steps),
        f"a row of {row} bytes must be a multiple of 16": row % 16 == 0,
        f"a row of {row} bytes exceeds the swizzle": tensor.swizzle == 16 or row <= tensor.swizzle,
    }
    for reason, holds in rules.items():
        require(holds, reason)
    ctypes.memmove(result, tensor.encode(), SIZE)
