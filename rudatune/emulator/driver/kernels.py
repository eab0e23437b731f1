"""Calls that load kernels, describe them and launch them."""

from __future__ import annotations

import ctypes
import logging
import math
import struct
from pathlib import Path

import attrs

from rudatune.emulator import architectures as limits
from rudatune.emulator.driver.calls import (
    DriverError,
    Int,
    Pointer,
    Size,
    Status,
    Text,
    Unsigned,
    call,
    get_array,
    put,
    put_int,
    require,
)
from rudatune.emulator.driver.cubin import MAGIC, Cubin
from rudatune.emulator.driver.state import Context, Driver
from rudatune.emulator.linker import Module
from rudatune.emulator.machine.launch import Launch
from rudatune.emulator.machine.scheduler import run_launch
from rudatune.emulator.ptx.kernel import Kernel
from rudatune.emulator.reports import FaultKind, KernelFault, Unsupported

logger = logging.getLogger("rudatune.emulator")

_MAX_DYNAMIC_SHARED = 8  # CUfunction_attribute
_REGISTERS_WITHOUT_A_CUBIN = 32
_ATTRIBUTE = struct.Struct("<i4xi60x")  # CUlaunchAttribute: which, and its value
_COOPERATIVE = 2
_STATUS_OF: dict[FaultKind, Status] = {
    "out of bounds": Status.ILLEGAL_ADDRESS,
    "misaligned": Status.MISALIGNED_ADDRESS,
    "deadlock": Status.LAUNCH_TIMEOUT,
    "timeout": Status.LAUNCH_TIMEOUT,
    "illegal instruction": Status.ILLEGAL_INSTRUCTION,
}


@attrs.define
class Library:
    """What a `CUlibrary` or a `CUmodule` handle refers to."""

    module: Module
    cubin: Cubin | None
    functions: dict[str, int] = attrs.Factory(dict)  # their handles


@attrs.define
class LoadedKernel:
    """What a `CUkernel` or a `CUfunction` handle refers to."""

    kernel: Kernel
    registers: int
    local_bytes: int
    name: ctypes.Array[ctypes.c_char]
    reallocates_registers: bool
    settings: dict[tuple[int, int], int] = attrs.Factory(dict)  # by device and attribute

    @property
    def static_shared(self) -> int:
        return self.kernel.ends["shared"] - self.kernel.shared_start

    @property
    def warps_that_fit(self) -> int:
        """Registers go to a warp in units of 256, from one of four equal files."""
        return limits.REGISTERS // 4 // (-(-max(self.registers, 1) // 8) * 256) * 4

    @property
    def max_threads(self) -> int:
        declared = self.kernel.function.max_threads or self.kernel.function.required_threads
        return min(math.prod(declared or (limits.MAX_THREADS,)), self.warps_that_fit * limits.WARP)

    def max_dynamic_shared(self, device: int) -> int:
        default = max(0, limits.DEFAULT_SHARED - self.static_shared)
        return self.settings.get((device, _MAX_DYNAMIC_SHARED), default)


@call("cuLibraryLoadData", "cuModuleLoadData", "cuModuleLoadDataEx")
def load(driver: Driver, result: Pointer, image: Pointer) -> None:
    arch, cubin = driver.arch, None
    if ctypes.string_at(image, 4) == MAGIC:
        cubin = Cubin.at(image)
        reason = f"the cubin is for sm_{cubin.sm}, and the device is {arch.name}"
        fits = cubin.sm // 10 == arch.sm // 10 and cubin.sm <= arch.sm
        require(fits, reason, Status.NO_BINARY_FOR_GPU)
        text = cubin.ptx()
        if text is None:
            reason = "the emulator runs PTX, and this cubin holds none: compile it with lineinfo"
            raise DriverError(Status.NO_BINARY_FOR_GPU, reason)
    else:
        text = ctypes.string_at(image).decode(errors="replace")
    try:
        module = Module(text, driver.memory, arch)
    except Unsupported as error:
        raise DriverError(Status.INVALID_PTX, str(error)) from None
    reason = f"the PTX is for sm_{module.source.sm}, and the device is {arch.name}"
    require(module.source.sm <= arch.sm, reason, Status.INVALID_PTX)
    put(result, driver.add(Library(module, cubin)))


@call("cuLibraryLoadFromFile", "cuModuleLoad")
def load_file(driver: Driver, result: Pointer, path: Text) -> None:
    try:
        image = ctypes.create_string_buffer(Path(path.decode()).read_bytes())
    except OSError:
        raise DriverError(Status.FILE_NOT_FOUND) from None
    load(driver, result, ctypes.addressof(image))


@call("cuLibraryUnload", "cuModuleUnload")
def unload(driver: Driver, handle: Pointer) -> None:
    library = driver.remove(handle, Library)
    library.module.unload()
    for function in library.functions.values():
        driver.remove(function, LoadedKernel)


@call("cuLibraryGetKernel", "cuModuleGetFunction")
def find_kernel(driver: Driver, result: Pointer, handle: Pointer, symbol: Text) -> None:
    library, name = driver.get(handle, Library), symbol.decode()
    if name not in library.functions:
        source = library.module.source.functions.get(name)
        require(source and source.is_kernel, status=Status.NOT_FOUND)
        try:
            kernel = library.module.kernel(name)
        except KernelFault as error:
            driver.faults.append(error.fault)
            raise DriverError(Status.NOT_SUPPORTED, str(error)) from None
        cubin = library.cubin
        registers = cubin.registers(name) if cubin else _REGISTERS_WITHOUT_A_CUBIN
        local_bytes = cubin.local_bytes(name) if cubin else kernel.ends["local"]
        reallocates = cubin is not None and cubin.reallocates_registers(name)
        c_name = ctypes.create_string_buffer(symbol)
        function = LoadedKernel(kernel, registers, local_bytes, c_name, reallocates)
        library.functions[name] = driver.add(function)
    put(result, library.functions[name])


@call("cuLibraryGetGlobal", "cuModuleGetGlobal")
def find_global(
    driver: Driver, address: Pointer, size: Pointer, handle: Pointer, name: Text
) -> None:
    allocation = driver.get(handle, Library).module.globals.get(name.decode())
    if allocation is None:
        raise DriverError(Status.NOT_FOUND)
    put(address, allocation.address)
    put(size, allocation.contents.size)


@call("cuLibraryGetModule")
def library_module(driver: Driver, result: Pointer, handle: Pointer) -> None:
    driver.get(handle, Library)
    put(result, handle)


@call("cuKernelGetFunction")
def kernel_function(driver: Driver, result: Pointer, handle: Pointer) -> None:
    driver.current()
    driver.get(handle, LoadedKernel)
    put(result, handle)


@call("cuKernelGetName", "cuFuncGetName")
def kernel_name(driver: Driver, result: Pointer, handle: Pointer) -> None:
    put(result, ctypes.addressof(driver.get(handle, LoadedKernel).name))


@call("cuKernelGetParamInfo", "cuFuncGetParamInfo")
def parameter(driver: Driver, handle: Pointer, index: Size, offset: Pointer, size: Pointer) -> None:
    parameters = driver.get(handle, LoadedKernel).kernel.parameters
    require(index < len(parameters))
    put(offset, parameters[index][0])
    put(size, parameters[index][1])


@call("cuKernelGetAttribute")
def attribute(driver: Driver, result: Pointer, which: Int, handle: Pointer, device: Int) -> None:
    """The numbers are `CUfunction_attribute`'s."""
    function = driver.get(handle, LoadedKernel)
    known = {
        0: function.max_threads,
        1: function.static_shared,
        3: function.local_bytes,
        4: function.registers,
        5: driver.arch.sm,
        6: driver.arch.sm,
        _MAX_DYNAMIC_SHARED: function.max_dynamic_shared(device),
    }
    put_int(result, known.get(which, function.settings.get((device, which), 0)))


@call("cuFuncGetAttribute")
def function_attribute(driver: Driver, result: Pointer, which: Int, handle: Pointer) -> None:
    attribute(driver, result, which, handle, driver.current().device)


@call("cuKernelSetAttribute")
def set_attribute(driver: Driver, which: Int, value: Int, handle: Pointer, device: Int) -> None:
    function = driver.get(handle, LoadedKernel)
    require(which >= _MAX_DYNAMIC_SHARED, "this attribute is read-only")
    if which == _MAX_DYNAMIC_SHARED:
        total, limit = value + function.static_shared, driver.arch.max_shared
        require(total <= limit, f"{total} bytes of shared memory exceed the device's {limit}")
    function.settings[driver.device(device).device, which] = value


@call("cuFuncSetAttribute")
def set_function_attribute(driver: Driver, handle: Pointer, which: Int, value: Int) -> None:
    set_attribute(driver, which, value, handle, driver.current().device)


@call("cuKernelSetCacheConfig", "cuFuncSetCacheConfig")
def set_cache_config(driver: Driver, handle: Pointer) -> None:
    driver.get(handle, LoadedKernel)


def _resident_blocks(driver: Driver, function: LoadedKernel, threads: int, shared: int) -> int:
    arch, warps = driver.arch, -(-threads // limits.WARP)
    shared += function.static_shared + arch.reserved_shared
    return min(
        arch.blocks_per_multiprocessor,
        arch.threads_per_multiprocessor // limits.WARP // warps,
        function.warps_that_fit // warps,
        (arch.max_shared + arch.reserved_shared) // max(shared, 1),
    )


@call(
    "cuOccupancyMaxActiveBlocksPerMultiprocessor",
    "cuOccupancyMaxActiveBlocksPerMultiprocessorWithFlags",
)
def occupancy(driver: Driver, result: Pointer, handle: Pointer, threads: Int, shared: Size) -> None:
    require(threads > 0)
    put_int(result, _resident_blocks(driver, driver.get(handle, LoadedKernel), threads, shared))


@call("cuOccupancyMaxPotentialBlockSize", "cuOccupancyMaxPotentialBlockSizeWithFlags")
def best_block_size(
    driver: Driver,
    blocks: Pointer,
    threads: Pointer,
    handle: Pointer,
    shared_for: Pointer,
    shared: Size,
    limit: Int,
) -> None:
    function = driver.get(handle, LoadedKernel)

    def resident(size: int) -> int:
        rule = ctypes.CFUNCTYPE(ctypes.c_size_t, ctypes.c_int)
        needed = rule(shared_for)(size) if shared_for else shared
        return _resident_blocks(driver, function, size, needed)

    largest = min(limit or limits.MAX_THREADS, function.max_threads)
    best = max(range(largest, 0, -limits.WARP), key=lambda size: size * resident(size))
    put_int(blocks, resident(best) * limits.MULTIPROCESSORS)
    put_int(threads, best)


@call("cuLaunchKernel")
def launch_kernel(
    driver: Driver,
    handle: Pointer,
    grid_x: Unsigned,
    grid_y: Unsigned,
    grid_z: Unsigned,
    block_x: Unsigned,
    block_y: Unsigned,
    block_z: Unsigned,
    shared: Unsigned,
    stream_handle: Pointer,
    arguments: Pointer,
    extra: Pointer,
    *,
    is_cooperative: bool = False,
) -> None:
    function, stream = driver.get(handle, LoadedKernel), driver.usable_stream(stream_handle)
    context, kernel = stream.context, function.kernel
    grid, block = (grid_x, grid_y, grid_z), (block_x, block_y, block_z)
    _check_limits(function, grid, block, shared, context.device)
    if is_cooperative:
        room = _resident_blocks(driver, function, math.prod(block), shared) * limits.MULTIPROCESSORS
        reason = f"a cooperative grid of {math.prod(grid)} blocks exceeds the {room} that fit"
        require(math.prod(grid) <= room, reason, Status.COOPERATIVE_LAUNCH_TOO_LARGE)
    launch = Launch(
        kernel=kernel,
        grid=grid,
        block=block,
        parameters=_read_argument_buffer(kernel, extra)
        if extra
        else _gather_arguments(kernel, arguments),
        memory=driver.memory,
        dynamic_shared=shared,
        devices=frozenset({context.device, *context.peers}),
        is_cooperative=is_cooperative,
        registers=function.registers if function.reallocates_registers else 0,
        check_races=driver.check_races,
        step_limit=driver.step_limit,
    )
    driver.submit(stream, lambda: _run(driver, context, launch))


@call("cuLaunchKernelEx")
def launch_with_config(
    driver: Driver, config: Pointer, handle: Pointer, arguments: Pointer, extra: Pointer
) -> None:
    *sizes, stream, first, count = struct.unpack("<7I4xQQI", ctypes.string_at(config, 52))
    attributes = dict(_ATTRIBUTE.iter_unpack(ctypes.string_at(first, count * _ATTRIBUTE.size)))
    is_cooperative = bool(attributes.pop(_COOPERATIVE, 0))
    reason = "of the launch attributes, only the cooperative launch is modelled"
    require(not attributes, reason, Status.NOT_SUPPORTED)
    launch_kernel(
        driver, handle, *(*sizes, stream, arguments, extra), is_cooperative=is_cooperative
    )


def _check_limits(
    function: LoadedKernel, grid: tuple[int, ...], block: tuple[int, ...], shared: int, device: int
) -> None:
    for what, sizes, largest in (
        ("grid", grid, limits.MAX_GRID),
        ("block", block, limits.MAX_BLOCK),
    ):
        fits = all(1 <= size <= most for size, most in zip(sizes, largest, strict=True))
        require(fits, f"a {what} of {sizes} is empty or exceeds {largest}")
    source, threads = function.kernel.function, math.prod(block)
    declared = math.prod(source.max_threads or (limits.MAX_THREADS,))
    require(threads <= declared, f"a block of {threads} threads exceeds the limit of {declared}")
    required = source.required_threads
    require(required in ((), block), f"the kernel requires a block of {required}, not {block}")
    reason = f"{threads} threads of {function.registers} registers do not fit a multiprocessor"
    require(threads <= function.max_threads, reason, Status.LAUNCH_OUT_OF_RESOURCES)
    allowed = function.max_dynamic_shared(device)
    require(shared <= allowed, f"{shared} bytes of dynamic shared memory exceed the {allowed} set")


def _gather_arguments(kernel: Kernel, arguments: int) -> bytes:
    data = bytearray(kernel.ends["param"])
    pointers = get_array(arguments, len(kernel.parameters))
    for (offset, size), pointer in zip(kernel.parameters, pointers, strict=True):
        require(pointer, "the kernel takes more arguments than were given")
        data[offset : offset + size] = ctypes.string_at(pointer, size)
    return bytes(data)


def _read_argument_buffer(kernel: Kernel, extra: int) -> bytes:
    """`extra` is a list of pairs that ends in 0. Key 1 gives the buffer and key 2 its size."""
    options = {}
    while key := get_array(extra, 1)[0]:
        options[key] = get_array(extra + 8, 1)[0]
        extra += 16
    require(options.keys() == {1, 2}, "`extra` needs a buffer and its size")
    (size,), needed = get_array(options[2], 1), kernel.ends["param"]
    require(size >= needed, f"the kernel takes {needed} bytes of arguments, not {size}")
    return ctypes.string_at(options[1], needed)


def _run(driver: Driver, context: Context, launch: Launch) -> int:
    """As on hardware, the launch succeeds, and a fault comes back from every later call."""
    if context.lost:
        return 0
    try:
        counted, nanoseconds = run_launch(launch)
    except KernelFault as error:
        driver.faults.append(error.fault)
        context.lost = _STATUS_OF.get(error.fault.kind, Status.LAUNCH_FAILED)
        logger.error("emulated GPU %d: %s", context.device, error.fault)
        return 0
    for counters in driver.counters:
        counters.add(counted)
    return nanoseconds
