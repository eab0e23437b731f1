"""What the CUDA device and the GPU array adapters both need: errors, contexts and raw memory."""

import functools
from typing import Any

import numpy as np
from cuda.bindings import driver
from numpy.typing import NDArray


def checked(returned: tuple[Any, ...]) -> Any:
    """Unpack the `(status, result)` of a `cuda.bindings.driver` call, and raise for an error."""
    status = returned[0]
    if status == driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
        raise MemoryError(describe_status(status))
    if status:
        raise RuntimeError(describe_status(status))
    return returned[-1]


def describe_status(status: Any) -> str:
    failed, text = driver.cuGetErrorString(status)
    words = "" if failed or not text else " ".join(text.decode(errors="replace").split())
    return f"{status.name} ({words})" if words else str(status.name)


@functools.cache
def device_count() -> int:
    checked(driver.cuInit(0))
    return int(checked(driver.cuDeviceGetCount()))


class PrimaryContext:
    """The context that all array libraries share. `with` makes it current, for this thread."""

    def __init__(self, index: int) -> None:
        device = checked(driver.cuDeviceGet(index))
        self._handle = checked(driver.cuDevicePrimaryCtxRetain(device))

    def __enter__(self) -> None:
        checked(driver.cuCtxPushCurrent(self._handle))

    def __exit__(self, *exception: object) -> None:
        driver.cuCtxPopCurrent()


@functools.cache
def primary_context(index: int) -> PrimaryContext:
    """Retained for the life of the process."""
    device_count()
    return PrimaryContext(index)


class DeviceMemory:
    """Copies and fills a GPU's memory, on one stream.

    With `wait`, each change has finished when its method returns, so every stream sees it.
    """

    def __init__(self, index: int, stream: int, *, wait: bool = False) -> None:
        self._context, self._stream, self._waits = primary_context(index), stream, wait

    def copy(self, target: int, source: int, size: int) -> None:
        self._enqueue(driver.cuMemcpyAsync, target, source, size, self._waits)

    def fill(self, target: int, byte: int, size: int) -> None:
        self._enqueue(driver.cuMemsetD8Async, target, byte, size, self._waits)

    # With unified addressing, the driver can tell which side of a copy is the host's.

    def write(self, target: int, data: NDArray[np.uint8]) -> None:
        data = np.ascontiguousarray(data)
        self._enqueue(driver.cuMemcpyAsync, target, data.ctypes.data, data.size, wait=True)

    def read(self, source: int, size: int) -> NDArray[np.uint8]:
        data = np.empty(size, np.uint8)
        self._enqueue(driver.cuMemcpyAsync, data.ctypes.data, source, size, wait=True)
        return data

    def _enqueue(self, operation: Any, target: int, source: int, size: int, wait: bool) -> None:
        if size:
            with self._context:
                checked(operation(target, source, size, self._stream))
                if wait:
                    checked(driver.cuStreamSynchronize(self._stream))
