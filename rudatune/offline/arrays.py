"""Arrays of a given layout with made-up values, on any device, and back to the host."""

from __future__ import annotations

import functools
import importlib
import importlib.util
import math
import os
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rudatune.devices.arrays import adapter_for
from rudatune.devices.arrays.adapter import ArrayForm
from rudatune.values.floats import decode
from rudatune.values.spans import host_values, reach, span_of

PAGE = 4096
_POOL_LENGTH = 262_147  # a prime, so that no row of an operand repeats another


def default_library(place: str, dtype: str) -> str:
    if dtype == "bfloat16" and importlib.util.find_spec("ml_dtypes") is None:
        if importlib.util.find_spec("torch") is None:
            raise ValueError("bfloat16 needs ml_dtypes or PyTorch: pip install ml_dtypes")
        return "torch"
    return "numpy" if place == "cpu" else "numba"


def dense_strides(shape: tuple[int, ...], itemsize: int) -> tuple[int, ...]:
    return tuple(itemsize * math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def storage_dtype(name: str) -> np.dtype[Any]:
    """The NumPy dtype of that name; for bfloat16, one that holds its bits."""
    try:
        dtype = np.dtype("uint16" if name == "bfloat16" else name)
    except (TypeError, ValueError, SyntaxError):
        dtype = np.dtype(object)
    if dtype.kind not in "biufc":
        raise ValueError(f"cannot make up an array of dtype {name!r:.60}")
    return dtype


def host_bytes(size: int, dtype: str, seed: int, offset: int) -> NDArray[np.uint8]:
    """At least `size` bytes from the start of a page, full of values, one of them at `offset`."""
    if size > _memory_bytes():
        raise MemoryError(f"an array of {size / 2**30:,.1f} GiB does not fit in this machine")
    pool = np.roll(_pool(dtype).view(np.uint8), 7919 * 16 * (seed % 1000) + offset % 16)
    size += -size % 16 + 16
    padded = np.empty(size + PAGE, np.uint8)
    data = padded[-padded.ctypes.data % PAGE :][:size]
    for start in range(0, size, pool.size):
        data[start : start + pool.size] = pool[: size - start]
    return data


def upload(data: NDArray[np.uint8], library: str, place: str) -> Any:
    """`data` as that library's array of bytes."""
    if library == "numpy":
        return data
    if library == "torch":
        return _library("torch").from_numpy(data).to(place)
    index = int(place.partition(":")[2] or 0)
    if library == "cupy":
        cupy = _library("cupy")
        with cupy.cuda.Device(index):
            return cupy.asarray(data)
    from numba import cuda

    with cuda.gpus[index]:
        return cuda.to_device(data)


def view(
    buffer: Any, dtype: str, shape: tuple[int, ...], strides: tuple[int, ...], offset: int
) -> Any:
    """An array in what `upload` returned. `strides` and `offset` are in bytes."""
    adapter = adapter_for(buffer)
    assert adapter is not None
    if adapter.library == "torch":
        element = getattr(_library("torch"), dtype)
    else:
        element = np.dtype(_library("ml_dtypes").bfloat16 if dtype == "bfloat16" else dtype)
    return adapter.build(ArrayForm(type(buffer), element, shape, strides), buffer, offset)


def made_up(
    library: str,
    place: str,
    dtype: str,
    layout: tuple[tuple[int, ...], tuple[int, ...], int],
    seed: int,
) -> Any:
    """An array with this shape, these strides, and this exponent of its address's alignment."""
    shape, strides, pointer_align = layout
    itemsize = storage_dtype(dtype).itemsize
    low, high = reach(shape, strides, itemsize)
    offset = -low + low % 64 + (0 if pointer_align >= 4 else 1 << pointer_align)
    data = host_bytes(offset + high + itemsize, dtype, seed, offset)
    return view(upload(data, library, place), dtype, shape, strides, offset)


def to_host(array: Any) -> NDArray[Any]:
    """The values of a float array of any library, in float32 or wider."""
    span = span_of(array)
    assert span is not None
    values = decode(host_values(span, None), span.dtype_name)
    return values.astype(np.promote_types(values.dtype, np.float32))


@functools.cache
def _pool(dtype: str) -> NDArray[Any]:
    """Drawn once and then copied, which is many times quicker than drawing for each array."""
    generator, kind = np.random.default_rng(0), storage_dtype(dtype)
    values = generator.uniform(-1, 1, _POOL_LENGTH)
    if dtype == "bfloat16":
        return (values.astype(np.float32).view(np.uint32) >> 16).astype(kind)
    if kind.kind == "c":
        return (values + 1j * values[::-1]).astype(kind)
    # Integers may be indices, so they are 0 or 1.
    return (values if kind.kind == "f" else values > 0).astype(kind)


def _memory_bytes() -> float:
    try:
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    except (AttributeError, ValueError, OSError):
        return math.inf


def _library(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise ValueError(f"these arrays need {name}, which cannot be imported: {error}") from None
