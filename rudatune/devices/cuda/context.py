"""The driver's errors as exceptions, and the primary context that every array library shares."""

from __future__ import annotations

import functools
from typing import Any

from cuda.bindings import driver


def checked(answer: tuple[Any, ...]) -> Any:
    """The result of a call to `cuda.bindings.driver`, which comes after its status."""
    status = answer[0]
    if status == driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
        raise MemoryError(explain(status))
    if status:
        raise RuntimeError(explain(status))
    return answer[-1]


def explain(status: Any) -> str:
    failed, text = driver.cuGetErrorString(status)
    words = "" if failed or not text else " ".join(text.decode(errors="replace").split())
    return f"{status.name} ({words})" if words else str(status.name)


@functools.cache
def device_count() -> int:
    checked(driver.cuInit(0))
    return int(checked(driver.cuDeviceGetCount()))


class Context:
    """Current inside `with`; afterwards the thread's own is current again."""

    def __init__(self, index: int) -> None:
        device = checked(driver.cuDeviceGet(index))
        self._handle = checked(driver.cuDevicePrimaryCtxRetain(device))

    def __enter__(self) -> None:
        checked(driver.cuCtxPushCurrent(self._handle))

    def __exit__(self, *exception: object) -> None:
        driver.cuCtxPopCurrent()


@functools.cache
def primary_context(index: int) -> Context:
    """Retained for the life of the process."""
    device_count()
    return Context(index)
