"""A GPU's identity and limits."""

import contextlib
import dataclasses
import time
from collections.abc import Iterator, Sequence
from typing import Any

import attrs
from cuda.bindings import driver

from rudatune.devices.arrays import adapter_for, stream_handle
from rudatune.devices.cuda.call_timer import CudaCallTimer
from rudatune.devices.cuda.stopwatch import CudaStopwatch
from rudatune.devices.cuda.versions import toolchain
from rudatune.devices.cuda_driver import checked, device_count, primary_context
from rudatune.devices.device import CallTimer, Device, Stopwatch, gpu_model

_PROPERTIES = {
    "multiprocessors": "MULTIPROCESSOR_COUNT",
    "warp_size": "WARP_SIZE",
    "max_threads_per_block": "MAX_THREADS_PER_BLOCK",
    "max_threads_per_multiprocessor": "MAX_THREADS_PER_MULTIPROCESSOR",
    "registers_per_multiprocessor": "MAX_REGISTERS_PER_MULTIPROCESSOR",
    "shared_bytes_per_block": "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN",
    "shared_bytes_per_multiprocessor": "MAX_SHARED_MEMORY_PER_MULTIPROCESSOR",
    "last_level_cache_bytes": "L2_CACHE_SIZE",
}
_MAX_NESTING = 4  # of containers, when looking among the inputs for an array's stream


class CudaBackend:
    """What the tuner asks of one GPU: its model, its toolchain and a stopwatch."""

    def __init__(self, index: int, unit: str, model: str, cache_bytes: int) -> None:
        self.unit = unit
        self._index, self._model, self._cache_bytes = index, model, cache_bytes
        self.toolchain = toolchain()

    def hardware(self, threads: int) -> str:
        return self._model

    def is_capturing(self, stream: object, inputs: Sequence[Any]) -> bool:
        with primary_context(self._index):
            returned = driver.cuStreamIsCapturing(self._stream(stream, inputs))
        # The default stream cannot be used while a stream that it waits for is captured.
        if returned[0] == driver.CUresult.CUDA_ERROR_STREAM_CAPTURE_IMPLICIT:
            return True
        return bool(checked(returned) != driver.CUstreamCaptureStatus.CU_STREAM_CAPTURE_STATUS_NONE)

    def now(self) -> float:
        return time.perf_counter()

    def timer(self) -> CallTimer:
        return CudaCallTimer(self._index, self._stream_unless_captured)

    @contextlib.contextmanager
    def stopwatch(
        self, stream: object, inputs: Sequence[Any], cold_cache: bool | None
    ) -> Iterator[Stopwatch]:
        # Twice the cache, since its lines are not evicted strictly by age.
        flush_bytes = 0 if cold_cache is False else 2 * self._cache_bytes
        with contextlib.ExitStack() as cleanup:
            yield CudaStopwatch(self._index, self._stream(stream, inputs), flush_bytes, cleanup)

    def _stream_unless_captured(self, stream: object, inputs: Sequence[Any]) -> int | None:
        handle = self._stream(stream, inputs)
        return None if self.is_capturing(handle, ()) else handle

    def _stream(self, stream: object, inputs: Sequence[Any]) -> int:
        """The stream that was given, else the current one of the first array on this device."""
        if (handle := stream_handle(stream)) is not None:
            return handle
        for value in _leaves(tuple(inputs), depth=_MAX_NESTING):
            adapter = adapter_for(value)
            if adapter is not None and adapter.place(value) == f"cuda:{self._index}":
                return adapter.current_stream(value)
        return 0


def _leaves(value: Any, depth: int) -> Iterator[Any]:
    if isinstance(value, tuple | list | dict):
        parts = value.values() if isinstance(value, dict) else value
    elif dataclasses.is_dataclass(value):
        parts = [getattr(value, field.name, None) for field in dataclasses.fields(value)]
    elif attrs.has(type(value)):
        parts = [getattr(value, field.name, None) for field in attrs.fields(type(value))]
    else:
        yield value
        return
    for part in parts if depth else ():
        yield from _leaves(part, depth - 1)


def describe(index: int) -> Device:
    """Creates no context, so it takes no memory on the GPU."""
    try:
        count = device_count()
    except Exception as error:  # the bindings raise a class of their own for a missing library
        raise RuntimeError(
            f"CUDA is not available: the driver cannot be started: {error}. "
            "To run with no GPU, use `rudatune emulate`."
        ) from error
    if index >= count:
        raise ValueError(f"there is no cuda:{index}: this machine has {count} CUDA device(s)")
    device = checked(driver.cuDeviceGet(index))

    def attribute_of(name: str) -> int:
        attribute = getattr(driver.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(checked(driver.cuDeviceGetAttribute(attribute, device)))

    name = checked(driver.cuDeviceGetName(256, device)).partition(b"\0")[0].decode()
    capability = attribute_of("COMPUTE_CAPABILITY_MAJOR"), attribute_of("COMPUTE_CAPABILITY_MINOR")
    arch = f"sm_{capability[0]}{capability[1]}"
    sizes = {key: attribute_of(attribute) for key, attribute in _PROPERTIES.items()}
    sizes["memory_bytes"] = int(checked(driver.cuDeviceTotalMem(device)))
    backend = CudaBackend(
        index,
        # Ordinals change with CUDA_VISIBLE_DEVICES, so processes agree on the UUID.
        unit=f"cuda-{bytes(checked(driver.cuDeviceGetUuid(device)).bytes).hex()}",
        model=gpu_model(name, arch, sizes["multiprocessors"]),
        cache_bytes=sizes["last_level_cache_bytes"],
    )
    properties = {"compute_capability": capability, **sizes}
    return Device(
        kind="cuda", index=index, name=name, arch=arch, properties=properties, backend=backend
    )
