"""Runs plans on one device. A warm run only enqueues: no sync, and no copy from the host."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import struct
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from cuda.bindings import driver
from cuda.core import LaunchConfig, ObjectCode, Stream, launch

from rudatune.devices.cuda_driver import checked
from rudatune.kernels.cuda.compiler import Variant, cached_cubin
from rudatune.kernels.cuda.plans import Buffer, Gpu, Launch, LaunchPlan
from rudatune.kernels.cuda.tensor_maps import encoder

_KEPT_WORKSPACE_BYTES = 2**28  # by the pool between calls; the rest goes back to the system

# Takes the address of each `Buffer`, and a stream's handle.
Run = Callable[[Sequence[int], int], None]


class Launcher:
    """Loads and launches kernels on one device. Each variant is loaded once, for all shapes."""

    def __init__(self, index: int) -> None:
        checked(driver.cuInit(0))
        self._device = checked(driver.cuDeviceGet(index))
        self._context = checked(driver.cuDevicePrimaryCtxRetain(self._device))
        self._kernels: dict[Variant, Any] = {}
        capability = "COMPUTE_CAPABILITY"
        self.gpu = Gpu(
            arch=10 * self._query(f"{capability}_MAJOR") + self._query(f"{capability}_MINOR"),
            multiprocessors=self._query("MULTIPROCESSOR_COUNT"),
            shared_bytes=self._query("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"),
        )

    def load(self, plan: LaunchPlan, cubin_folder: Path) -> Run:
        """Compiles and loads all that `plan` needs, so that a failure comes before any write.

        Where the device `has_pool`, a run that is given no workspace allocates it from the pool.
        """
        context, context_handle = self._context, int(self._context)
        with self._outside_capture():
            steps = [self._step(one, cubin_folder) for one in plan.launches]
        if plan.workspace_bytes and self.has_pool:
            steps = [_with_pool_workspace(steps, self._pool, plan.workspace_bytes)]

        def run(addresses: Sequence[int], stream: int) -> None:
            # The default stream is that of the current context, which may be another device's.
            foreign = int(driver.cuCtxGetCurrent()[1]) != context_handle
            if foreign:
                checked(driver.cuCtxPushCurrent(context))
            try:
                for step in steps:
                    step(addresses, stream)
            finally:
                if foreign:
                    driver.cuCtxPopCurrent()

        return run

    @property
    def has_pool(self) -> bool:
        return self._pool is not None

    @functools.cached_property
    def _pool(self) -> Any:
        """A stream-ordered memory pool, usable in a graph capture too; None if unsupported."""
        properties = driver.CUmemPoolProps()
        properties.allocType = driver.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        properties.location.type = driver.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
        properties.location.id = int(self._device)
        with self._outside_capture():
            unsupported, pool = driver.cuMemPoolCreate(properties)
            if unsupported:
                return None
            threshold = driver.CUmemPool_attribute.CU_MEMPOOL_ATTR_RELEASE_THRESHOLD
            kept = driver.cuuint64_t(_KEPT_WORKSPACE_BYTES)
            checked(driver.cuMemPoolSetAttribute(pool, threshold, kept))
        return pool

    @contextlib.contextmanager
    def _outside_capture(self) -> Iterator[None]:
        """For driver calls that enqueue nothing: relaxed mode keeps a graph capture valid."""
        relaxed = driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        with contextlib.ExitStack() as undo:
            checked(driver.cuCtxPushCurrent(self._context))
            undo.callback(driver.cuCtxPopCurrent)
            mode = checked(driver.cuThreadExchangeStreamCaptureMode(relaxed))
            undo.callback(driver.cuThreadExchangeStreamCaptureMode, mode)
            yield

    def _query(self, name: str) -> int:
        attribute = getattr(driver.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(checked(driver.cuDeviceGetAttribute(attribute, self._device)))

    def _step(self, planned: Launch, cubin_folder: Path) -> Run:
        variant = planned.variant
        if variant not in self._kernels:
            self._kernels.setdefault(variant, self._load_kernel(variant, cubin_folder))
        kernel = self._kernels[variant]
        if planned.tensor_maps:
            return _step_with_tensor_maps(planned, kernel)
        config = LaunchConfig(
            grid=planned.blocks, block=variant.threads, shmem_size=variant.shared_bytes
        )
        pointers, scalars = planned.pointers, planned.scalars
        stream_of = functools.lru_cache(4)(Stream.from_handle)

        def step(addresses: Sequence[int], stream: int) -> None:
            own = [addresses[buffer] + offset for buffer, offset in pointers]
            launch(stream_of(stream), config, kernel, *own, *scalars)

        return step

    def _load_kernel(self, variant: Variant, cubin_folder: Path) -> Any:
        cubin = cached_cubin(variant, cubin_folder)
        kernel = ObjectCode.from_cubin(cubin.image).get_kernel(cubin.entry)
        if variant.shared_bytes:  # the default limit is 48 KiB, less what the assembler sets aside
            limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            size = variant.shared_bytes
            checked(driver.cuKernelSetAttribute(limit, size, kernel.handle, self._device))
        return kernel


def _with_pool_workspace(steps: Sequence[Run], pool: Any, size: int) -> Run:
    def run(addresses: Sequence[int], stream: int) -> None:
        borrowed = None
        if len(addresses) == Buffer.WORKSPACE:
            borrowed = checked(driver.cuMemAllocFromPoolAsync(size, pool, stream))
            addresses = (*addresses, int(borrowed))
        try:
            for step in steps:
                step(addresses, stream)
        finally:
            if borrowed is not None:
                driver.cuMemFreeAsync(borrowed, stream)

    return run


def _step_with_tensor_maps(planned: Launch, kernel: Any) -> Run:
    """Launches through the driver, with a table of the parameters' addresses.

    cuda.core passes only its own tensor maps by value, and has no public im2col ones.
    """
    encoders = [(encoder(each), each.view.buffer) for each in planned.tensor_maps]
    scalars = (ctypes.c_int64 * len(planned.scalars))(*map(int, planned.scalars))
    scalar_addresses = _addresses(scalars)
    function, variant = driver.CUfunction(int(kernel.handle)), planned.variant
    geometry = planned.blocks, 1, 1, variant.threads, 1, 1, variant.shared_bytes
    pointers_type = ctypes.c_uint64 * len(planned.pointers)
    head = struct.Struct(f"{len(encoders) + len(planned.pointers)}P")

    def step(addresses: Sequence[int], stream: int, _alive: object = scalars) -> None:
        maps = [encode(addresses[buffer]) for encode, buffer in encoders]
        pointers = pointers_type(
            *[addresses[buffer] + offset for buffer, offset in planned.pointers]
        )
        first = ctypes.addressof(pointers)
        places = map(ctypes.addressof, maps), range(first, first + 8 * len(pointers), 8)
        table = bytearray(head.pack(*places[0], *places[1]) + scalar_addresses)
        table_address = ctypes.addressof(ctypes.c_char.from_buffer(table))
        checked(driver.cuLaunchKernel(function, *geometry, stream, table_address, 0))

    return step


def _addresses(words: ctypes.Array[ctypes.c_int64]) -> bytes:
    """The address of each word. A 32-bit parameter is the start of one: hosts are little-endian."""
    first = ctypes.addressof(words)
    return struct.pack(f"{len(words)}P", *range(first, first + 8 * len(words), 8))
