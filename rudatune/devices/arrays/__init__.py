"""One adapter per array library. A library's adapter is imported when its first array is met."""

from __future__ import annotations

import sys
from typing import Any

import numpy as np

from rudatune.devices.arrays.adapter import Adapter, Memory
from rudatune.devices.arrays.numpy_arrays import NUMPY

__all__ = ["Adapter", "Memory", "adapter_for", "foreign_gpu_view", "is_stream", "stream_handle"]

_BY_TYPE: dict[type, Adapter] = {np.ndarray: NUMPY}  # the types that decide it alone


def adapter_for(value: object) -> Adapter | None:
    """The adapter of the library that `value` is an array of, or `None` if it is no array."""
    if (known := _BY_TYPE.get(type(value))) is not None:
        return known
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(value, torch.Tensor):
        from rudatune.devices.arrays.torch_arrays import adapter_for_tensor

        return adapter_for_tensor(value)
    return _adapter_for_gpu_array(value) or (NUMPY if isinstance(value, np.ndarray) else None)


def _adapter_for_gpu_array(value: object) -> Adapter | None:
    if hasattr(type(value), "__cuda_ndarray__"):
        from numba.cuda.cudadrv.devicearray import DeviceNDArray

        from rudatune.devices.arrays import numba_arrays

        if isinstance(value, DeviceNDArray):
            return _BY_TYPE.setdefault(type(value), numba_arrays.NUMBA)
        # Managed and mapped arrays. A slice of one has no device pointer: it is NumPy's.
        if isinstance(value, np.ndarray) and hasattr(value, "gpu_data"):
            return numba_arrays.NUMBA_SHARED_WITH_HOST
    cupy = sys.modules.get("cupy")
    if cupy is not None and isinstance(value, cupy.ndarray):
        from rudatune.devices.arrays.cupy_arrays import CUPY

        return _BY_TYPE.setdefault(type(value), CUPY)
    return None


def foreign_gpu_view(value: Any, *, wait: bool) -> Any:
    """Numba's view of any array that has `__cuda_array_interface__`, else `None`.

    `wait` is for the work on the array's own stream.
    """
    if (interface := getattr(value, "__cuda_array_interface__", None)) is None:
        return None
    from numba.cuda import from_cuda_array_interface

    return from_cuda_array_interface(interface, value, sync=wait)


def is_stream(value: object) -> bool:
    """Whether it is a library's stream object."""
    return hasattr(type(value), "__cuda_stream__") or _is_torch_stream(value)


def _is_torch_stream(value: object) -> bool:
    """In PyTorch 2.9 such a stream has no `__cuda_stream__`."""
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.cuda.Stream)


def stream_handle(stream: Any) -> int | None:
    """The handle of a stream given as one, or as an object with `__cuda_stream__`."""
    if stream is None or (isinstance(stream, int) and not isinstance(stream, bool)):
        return stream
    if (protocol := getattr(stream, "__cuda_stream__", None)) is not None:
        return int((protocol() if callable(protocol) else protocol)[1])
    if _is_torch_stream(stream):
        return int(stream.cuda_stream)
    raise TypeError(
        f"a stream is a handle or an object with __cuda_stream__, not {type(stream).__name__}"
    )
