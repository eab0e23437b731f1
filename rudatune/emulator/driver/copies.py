"""Calls that copy and fill memory."""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Callable

import numpy as np
from numpy.lib.stride_tricks import as_strided

from rudatune.emulator.driver.calls import (
    DriverError,
    Pointer,
    Size,
    Status,
    Unsigned,
    call,
    host_bytes,
    require,
)
from rudatune.emulator.driver.state import Driver
from rudatune.emulator.ptx.formats import UNSIGNED, Array

_START_NANOSECONDS = 1000
_BYTES_PER_NANOSECOND = 64
_DEVICE_ADDRESSES = range(0x10 << 40, 0x40 << 40)
_Finder = Callable[[Driver, int, int], Array]  # from an address and a size to those bytes


def _on_device(driver: Driver, address: int, size: int) -> Array:
    if not size:
        return np.empty(0, np.uint8)
    found = driver.memory.find(address)
    if found is None or address + size > found.end:
        reason = f"{size} bytes at {driver.memory.describe(address)} are out of bounds"
        raise DriverError(Status.INVALID_VALUE, reason)
    return found.contents[address - found.address :][:size]


def _on_host(driver: Driver, address: int, size: int) -> Array:
    require(not size or (address and address not in _DEVICE_ADDRESSES), "not a host address")
    return host_bytes(address, size)


def _anywhere(driver: Driver, address: int, size: int) -> Array:
    return (_on_device if address in _DEVICE_ADDRESSES else _on_host)(driver, address, size)


def _assign(driver: Driver, target: Array, source: Array | int, stream: int | None) -> None:
    """With no stream, the host waits for it."""

    def work() -> int:
        target[...] = source
        return _START_NANOSECONDS + target.nbytes // _BYTES_PER_NANOSECOND

    queue = driver.usable_stream(stream or 0)
    driver.submit(queue, work)
    if stream is None:
        driver.wait_for(queue)


def _register_copy(name: str, find_target: _Finder, find_source: _Finder) -> None:
    def copy(driver: Driver, target: int, source: int, size: int, stream: int | None) -> None:
        into = find_target(driver, target, size)
        _assign(driver, into, find_source(driver, source, size), stream)

    @call(name)
    def now(driver: Driver, target: Pointer, source: Pointer, size: Size) -> None:
        copy(driver, target, source, size, None)

    @call(f"{name}Async")
    def queued(driver: Driver, target: Pointer, source: Pointer, size: Size, on: Pointer) -> None:
        copy(driver, target, source, size, on)


def _register_fill(size: int) -> None:
    def fill(driver: Driver, target: int, value: int, count: int, stream: int | None) -> None:
        require(target % size == 0, f"the address is not a multiple of {size}")
        cells = _on_device(driver, target, count * size).view(UNSIGNED[size])
        _assign(driver, cells, value % (1 << 8 * size), stream)

    @call(f"cuMemsetD{8 * size}")
    def now(driver: Driver, target: Pointer, value: Unsigned, count: Size) -> None:
        fill(driver, target, value, count, None)

    @call(f"cuMemsetD{8 * size}Async")
    def queued(driver: Driver, target: Pointer, value: Unsigned, count: Size, on: Pointer) -> None:
        fill(driver, target, value, count, on)


_register_copy("cuMemcpy", _anywhere, _anywhere)
_register_copy("cuMemcpyHtoD", _on_device, _on_host)
_register_copy("cuMemcpyDtoH", _on_host, _on_device)
_register_copy("cuMemcpyDtoD", _on_device, _on_device)
_register_fill(1)
_register_fill(2)
_register_fill(4)


def _copy_rows(driver: Driver, description: int, stream: int | None) -> None:
    """`CUDA_MEMCPY2D` has seven fields for the source, seven for the target, and the extent."""
    *sides, width, height = struct.unpack(
        "<" + "QQI4xQQQQ" * 2 + "QQ", ctypes.string_at(description, 128)
    )
    views = []
    for x, y, kind, host, device, _, pitch in (sides[:7], sides[7:]):
        require(kind != 3, "CUDA arrays are not modelled", Status.NOT_SUPPORTED)
        require(pitch >= width + x, "the pitch is less than the width")
        start = (host if kind == 1 else device) + y * pitch + x
        span = _anywhere(driver, start, (height - 1) * pitch + width if height else 0)
        views.append(as_strided(span, (height, width), (pitch, 1)))
    _assign(driver, views[1], views[0], stream)


@call("cuMemcpy2D", "cuMemcpy2DUnaligned")
def copy_rows(driver: Driver, description: Pointer) -> None:
    _copy_rows(driver, description, None)


@call("cuMemcpy2DAsync")
def copy_rows_queued(driver: Driver, description: Pointer, stream: Pointer) -> None:
    _copy_rows(driver, description, stream)
