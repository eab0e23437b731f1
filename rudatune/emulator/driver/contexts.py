"""Calls about the driver, its devices and their contexts."""

from __future__ import annotations

import ctypes
import functools
import os

from rudatune.emulator import architectures as limits
from rudatune.emulator.driver.calls import Int, Pointer, Status, call, put, put_int, require
from rudatune.emulator.driver.state import Context, Driver


@call("cuInit")
def initialise(driver: Driver) -> None:
    require(driver.initialised_in in (None, os.getpid()), status=Status.NOT_INITIALIZED)
    driver.initialised_in = os.getpid()


@call("cuDriverGetVersion")
def driver_version(driver: Driver, result: Pointer) -> None:
    put_int(result, driver.version)


@functools.cache
def _static_string(text: str) -> ctypes.Array[ctypes.c_char]:
    return ctypes.create_string_buffer(text.encode())


def _status_name(status: int) -> str:
    known = {x.value: f"CUDA_ERROR_{x.name}" for x in Status} | {0: "CUDA_SUCCESS"}
    return known.get(status, f"CUDA_ERROR_{status}")


@call("cuGetErrorName")
def error_name(driver: Driver, status: Int, result: Pointer) -> None:
    put(result, ctypes.addressof(_static_string(_status_name(status))))


@call("cuGetErrorString")
def error_string(driver: Driver, status: Int, result: Pointer) -> None:
    text = _status_name(status).removeprefix("CUDA_ERROR_").replace("_", " ").lower()
    if driver.faults and any(context.lost == status for context in driver.contexts):
        text = str(driver.faults[-1])
    put(result, ctypes.addressof(_static_string(text)))


@call("cuDeviceGetCount")
def device_count(driver: Driver, result: Pointer) -> None:
    put_int(result, len(driver.contexts))


@call("cuDeviceGet")
def device(driver: Driver, result: Pointer, ordinal: Int) -> None:
    put_int(result, driver.device(ordinal).device)


@call("cuDeviceGetName")
def device_name(driver: Driver, result: Pointer, length: Int, ordinal: Int) -> None:
    driver.device(ordinal)
    name = f"Emulated GPU {driver.arch.name}".encode()[: length - 1] + b"\0"
    ctypes.memmove(result, name, len(name))


@call("cuDeviceGetUuid")
def device_uuid(driver: Driver, result: Pointer, ordinal: Int) -> None:
    ctypes.memmove(result, f"emulated-gpu-{driver.device(ordinal).device:03}".encode(), 16)


@call("cuDeviceGetPCIBusId")
def device_bus(driver: Driver, result: Pointer, length: Int, ordinal: Int) -> None:
    name = f"0000:{driver.device(ordinal).device + 1:02x}:00.0".encode()[: length - 1] + b"\0"
    ctypes.memmove(result, name, len(name))


@call("cuDeviceTotalMem")
def device_memory(driver: Driver, result: Pointer) -> None:
    put(result, limits.MEMORY)


@call("cuDeviceGetAttribute")
def device_attribute(driver: Driver, result: Pointer, attribute: Int, ordinal: Int) -> None:
    """The numbers are `CUdevice_attribute`'s. What is not listed is not supported: 0."""
    arch = driver.arch
    attributes = {
        1: limits.MAX_THREADS,
        **dict(zip((2, 3, 4), limits.MAX_BLOCK, strict=True)),
        **dict(zip((5, 6, 7), limits.MAX_GRID, strict=True)),
        8: limits.DEFAULT_SHARED,
        9: 64 * limits.KIB,  # constant memory
        10: limits.WARP,
        11: 2**31 - 1,  # pitch
        12: limits.REGISTERS,
        13: 1_000_000,  # clock, in kHz
        16: limits.MULTIPROCESSORS,
        19: 1,  # can map host memory
        33: driver.device(ordinal).device + 1,  # PCI bus
        36: 1_000_000,  # memory clock, in kHz
        37: 256,  # memory bus, in bits
        38: limits.L2_CACHE,
        39: arch.threads_per_multiprocessor,
        41: 1,  # unified addressing
        75: arch.sm // 10,
        76: arch.sm % 10,
        78: 1,  # stream priorities
        81: arch.max_shared + arch.reserved_shared,  # per multiprocessor
        82: limits.REGISTERS,
        83: 1,  # managed memory
        87: 2,  # float32 to float64 speed
        89: 1,  # concurrent managed access
        95: 1,  # cooperative launches
        97: arch.max_shared,
        99: 1,  # host memory can be registered
        106: arch.blocks_per_multiprocessor,
        111: arch.reserved_shared,
        115: 1,  # memory pools
        127: int(arch.sm >= 90),  # tensor maps
    }
    put_int(result, attributes.get(attribute, 0))


@call("cuDeviceCanAccessPeer")
def can_access_peer(driver: Driver, result: Pointer, ordinal: Int, peer: Int) -> None:
    put_int(result, driver.device(ordinal) is not driver.device(peer))


@call("cuCtxEnablePeerAccess")
def enable_peer(driver: Driver, peer: Pointer) -> None:
    peers, ordinal = driver.current().peers, driver.get(peer, Context).device
    require(ordinal not in peers, status=Status.PEER_ACCESS_ALREADY_ENABLED)
    peers.add(ordinal)


@call("cuDevicePrimaryCtxRetain")
def retain(driver: Driver, result: Pointer, ordinal: Int) -> None:
    context = driver.device(ordinal)
    context.is_active = True
    put(result, context.handle)


@call("cuDevicePrimaryCtxGetState")
def primary_state(driver: Driver, ordinal: Int, flags: Pointer, active: Pointer) -> None:
    put_int(flags, 0)
    put_int(active, driver.device(ordinal).is_active)


@call("cuDevicePrimaryCtxReset")
def reset(driver: Driver, ordinal: Int) -> None:
    """Frees the device's memory. A lost context stays lost until the process ends."""
    for allocation in driver.memory.owned_by(driver.device(ordinal).device):
        driver.memory.free(allocation.address)


@call("cuCtxGetCurrent")
def current(driver: Driver, result: Pointer) -> None:
    put(result, driver.current().handle if driver.thread.contexts else 0)


@call("cuCtxSetCurrent")
def set_current(driver: Driver, handle: Pointer) -> None:
    driver.thread.contexts[-1:] = [driver.get(handle, Context)] if handle else []


@call("cuCtxPushCurrent")
def push(driver: Driver, handle: Pointer) -> None:
    driver.thread.contexts.append(driver.get(handle, Context))


@call("cuCtxPopCurrent")
def pop(driver: Driver, result: Pointer) -> None:
    put(result, driver.current().handle)
    driver.thread.contexts.pop()


@call("cuCtxGetDevice", since=13000)
def context_device(driver: Driver, result: Pointer, handle: Pointer) -> None:
    put_int(result, (driver.get(handle, Context) if handle else driver.current()).device)


@call("cuCtxGetDevice")
def current_device(driver: Driver, result: Pointer) -> None:
    context_device(driver, result, 0)


@call("cuCtxSynchronize", since=13000)
def synchronize_context(driver: Driver, handle: Pointer) -> None:
    for stream in list((driver.get(handle, Context) if handle else driver.current()).streams):
        driver.wait_for(stream)


@call("cuCtxSynchronize")
def synchronize_current(driver: Driver) -> None:
    synchronize_context(driver, 0)


@call("cuCtxGetStreamPriorityRange")
def priority_range(driver: Driver, least: Pointer, greatest: Pointer) -> None:
    put_int(least, 0)
    put_int(greatest, -5)


@call("cuProfilerStart", "cuProfilerStop")
def profile(driver: Driver) -> None:
    driver.current()
