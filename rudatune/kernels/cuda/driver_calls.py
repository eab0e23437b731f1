"""Turns the driver's `(status, value)` pairs into a value or an exception."""

from __future__ import annotations

from typing import Any


def checked(answer: tuple[Any, ...]) -> Any:
    """The result of a `cuda.bindings.driver` call, if it has one."""
    status = answer[0]
    if not status:
        return answer[-1]
    error = MemoryError if status.name == "CUDA_ERROR_OUT_OF_MEMORY" else RuntimeError
    raise error(f"the CUDA driver answered {status.name}")
