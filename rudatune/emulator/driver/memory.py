"""Calls that allocate memory and describe it."""

from __future__ import annotations

import ctypes

import attrs

from rudatune.emulator.architectures import MEMORY
from rudatune.emulator.driver.calls import (
    DriverError,
    Int,
    Pointer,
    Size,
    Status,
    Unsigned,
    call,
    get_array,
    host_bytes,
    put,
    put_int,
    require,
)
from rudatune.emulator.driver.state import Driver
from rudatune.emulator.machine.memory import Allocation

_HOST, _DEVICE = 1, 2  # CUmemorytype


@attrs.define
class Pool:
    """A `CUmemoryPool`. It stores its attributes, and keeps no memory."""

    device: int
    attributes: dict[int, int] = attrs.Factory(dict)


def _free_bytes(driver: Driver, device: int) -> int:
    return MEMORY - sum(x.contents.size for x in driver.memory.owned_by(device))


def _allocate(driver: Driver, size: int, device: int) -> int:
    require(size <= _free_bytes(driver, device), status=Status.OUT_OF_MEMORY)
    return driver.memory.allocate(size, device).address


def _starting_at(driver: Driver, address: int) -> Allocation:
    allocation = _holding(driver, address)
    require(allocation.address == address)
    return allocation


def _holding(driver: Driver, address: int) -> Allocation:
    allocation = driver.memory.find(address)
    if allocation is None:
        raise DriverError(Status.INVALID_VALUE)
    return allocation


@call("cuMemGetInfo")
def memory_info(driver: Driver, free: Pointer, total: Pointer) -> None:
    put(free, _free_bytes(driver, driver.current().check().device))
    put(total, MEMORY)


@call("cuMemAlloc")
def allocate(driver: Driver, result: Pointer, size: Size) -> None:
    context = driver.current().check()
    driver.refuse_during_capture()
    require(size)
    put(result, _allocate(driver, size, context.device))


@call("cuMemHostAlloc", "cuMemAllocHost")
def allocate_pinned(driver: Driver, result: Pointer, size: Size) -> None:
    driver.current().check()
    driver.refuse_during_capture()
    require(size <= MEMORY, status=Status.OUT_OF_MEMORY)
    put(result, driver.memory.allocate_on_host(max(size, 1)).address)


@call("cuMemAllocManaged")
def allocate_managed(driver: Driver, result: Pointer, size: Size) -> None:
    driver.current().check()
    driver.refuse_during_capture()
    require(size)
    require(size <= MEMORY, status=Status.OUT_OF_MEMORY)
    put(result, driver.memory.allocate_on_host(size, managed=True).address)


@call("cuMemFree", "cuMemFreeHost")
def free(driver: Driver, address: Pointer) -> None:
    if address:
        driver.refuse_during_capture()
        device = _starting_at(driver, address).device
        driver.memory.free(address)
        if device is not None:
            driver.device(device).check()


@call("cuMemHostRegister")
def register(driver: Driver, address: Pointer, size: Size) -> None:
    require(address and size)
    require(not driver.memory.find(address), status=Status.HOST_MEMORY_ALREADY_REGISTERED)
    contents = host_bytes(address, size)
    driver.memory.add(Allocation(address, contents, None, on_host=True))


@call("cuMemHostUnregister")
def unregister(driver: Driver, address: Pointer) -> None:
    require(driver.memory.find(address), status=Status.HOST_MEMORY_NOT_REGISTERED)
    driver.memory.free(_starting_at(driver, address).address)


@call("cuMemHostGetDevicePointer")
def mapped_address(driver: Driver, result: Pointer, address: Pointer) -> None:
    require(_holding(driver, address).on_host)
    put(result, address)


@call("cuMemGetAddressRange")
def address_range(driver: Driver, start: Pointer, size: Pointer, address: Pointer) -> None:
    driver.current()
    require(driver.memory.find(address), status=Status.NOT_FOUND)
    allocation = _holding(driver, address)
    put(start, allocation.address)
    put(size, allocation.contents.size)


@call("cuPointerGetAttribute")
def pointer_attribute(driver: Driver, result: Pointer, attribute: Int, address: Pointer) -> None:
    """The numbers are `CUpointer_attribute`'s."""
    allocation = _holding(driver, address)
    context = driver.device(allocation.device or 0)
    pinned = allocation.on_host and not allocation.managed
    wide = {1: context.handle, 3: address, 7: allocation.address, 11: allocation.address}
    wide |= {12: allocation.contents.size, 17: 0}
    narrow = {2: _HOST if pinned else _DEVICE, 8: allocation.managed, 9: context.device}
    if attribute == 4:
        require(allocation.on_host)
        put(result, address)
    elif attribute in wide:
        put(result, wide[attribute])
    else:
        require(attribute in narrow, f"attribute {attribute} is not modelled", Status.NOT_SUPPORTED)
        put_int(result, narrow[attribute])


@call("cuPointerGetAttributes")
def pointer_attributes(
    driver: Driver, count: Unsigned, attributes: Pointer, results: Pointer, address: Pointer
) -> None:
    """Unlike the call for one attribute, this leaves the results alone for a foreign address."""
    if driver.memory.find(address):
        wanted = get_array(attributes, count, ctypes.c_int)
        for attribute, result in zip(wanted, get_array(results, count), strict=True):
            pointer_attribute(driver, result, attribute, address)


@call("cuDeviceGetDefaultMemPool", "cuDeviceGetMemPool")
def default_pool(driver: Driver, result: Pointer, ordinal: Int) -> None:
    if ordinal not in driver.default_pools:
        driver.default_pools[ordinal] = driver.add(Pool(driver.device(ordinal).device))
    put(result, driver.default_pools[ordinal])


@call("cuMemPoolCreate")
def create_pool(driver: Driver, result: Pointer, properties: Pointer) -> None:
    kind, _, location, ordinal = get_array(properties, 4, ctypes.c_int)
    require(kind == 1, "the allocation type must be PINNED")
    require(location == 1, "pools are modelled only on a device", Status.NOT_SUPPORTED)
    driver.refuse_during_capture()
    put(result, driver.add(Pool(driver.device(ordinal).device)))


@call("cuMemPoolDestroy")
def destroy_pool(driver: Driver, handle: Pointer) -> None:
    require(handle not in driver.default_pools.values())
    driver.remove(handle, Pool)


@call("cuMemPoolSetAttribute")
def set_pool_attribute(driver: Driver, handle: Pointer, attribute: Int, value: Pointer) -> None:
    (number,) = get_array(value, 1, ctypes.c_int if attribute < 4 else ctypes.c_uint64)
    driver.get(handle, Pool).attributes[attribute] = number


@call("cuMemPoolGetAttribute")
def pool_attribute(driver: Driver, handle: Pointer, attribute: Int, result: Pointer) -> None:
    value = driver.get(handle, Pool).attributes.get(attribute, 0)
    put(result, value, ctypes.c_int if attribute < 4 else ctypes.c_uint64)


@call("cuMemPoolTrimTo")
def trim_pool(driver: Driver, handle: Pointer) -> None:
    driver.get(handle, Pool)


@call("cuMemAllocFromPoolAsync")
def allocate_from_pool(
    driver: Driver, result: Pointer, size: Size, pool: Pointer, handle: Pointer
) -> None:
    driver.usable_stream(handle)
    put(result, _allocate(driver, size, driver.get(pool, Pool).device) if size else 0)


@call("cuMemAllocAsync")
def allocate_async(driver: Driver, result: Pointer, size: Size, handle: Pointer) -> None:
    device = driver.usable_stream(handle).context.device
    put(result, _allocate(driver, size, device) if size else 0)


@call("cuMemFreeAsync")
def free_async(driver: Driver, address: Pointer, handle: Pointer) -> None:
    """What a graph allocates and frees stays, so that every replay finds it."""
    stream = driver.usable_stream(handle)
    if address:
        _starting_at(driver, address)
        if not stream.capture:
            driver.memory.free(address)
