"""Checking the operations' arrays, and allocating their results."""

from __future__ import annotations

import itertools
import math
from typing import Any, cast

import numpy as np

from rudatune.devices.arrays import Adapter, adapter_for
from rudatune.devices.arrays.numpy_arrays import NUMPY
from rudatune.kernels.tasks import ITEMSIZE, DType, Layout, dense
from rudatune.keys import pow2_factor
from rudatune.raw_memory import view_at

CACHE_LINE = 64
ALIGNED_FROM_BYTES = 1 << 16
_OVERLAP_EFFORT = 100_000

# All that a task depends on: shape, strides, the address's last bits, dtype and device.
Traits = tuple[tuple[int, ...], tuple[int, ...], int, Any, str]


def adapter_of(array: object, name: str) -> Adapter:
    adapter = adapter_for(array)
    if adapter is None:
        raise TypeError(
            f"{name} must be an array from NumPy, Numba, CuPy or PyTorch, "
            f"not {type(array).__name__}"
        )
    return adapter


def traits_of(array: Any, name: str, adapter: Adapter) -> Traits:
    """Cheap to gather and to hash, since a warm call does both."""
    if type(array) is np.ndarray and adapter is NUMPY:
        return array.shape, array.strides, NUMPY.address(array) & 15, array.dtype, "cpu"
    if adapter_for(array) is not adapter:
        other = adapter_of(array, name)
        raise TypeError(
            f"the arrays of one call must be of one kind, but {name} is from {other.library} on "
            f"{other.place(array)}, unlike the first, which is from {adapter.library}"
        )
    if isinstance(array, np.ma.MaskedArray):
        raise TypeError(f"{name} is a masked array: fill its masked values first")
    return (
        tuple(array.shape),
        adapter.strides(array),
        adapter.address(array) & 15,
        adapter.dtype_name(array),
        adapter.place(array),
    )


def layout_of(traits: Traits) -> Layout:
    return Layout(traits[0], traits[1], pow2_factor(traits[2]))


def shared_dtype(operands: dict[str, Traits | None]) -> DType:
    """The one dtype of the operands, which must also be on one device."""
    given = {name: traits for name, traits in operands.items() if traits is not None}
    if len({traits[4] for traits in given.values()}) > 1:
        places = ", ".join(f"{name} on {traits[4]}" for name, traits in given.items())
        raise ValueError(f"the arrays must be on one device, but found {places}")
    dtypes = {str(traits[3]) for traits in given.values()}
    if len(dtypes) > 1 or not dtypes <= ITEMSIZE.keys():
        found = ", ".join(f"{name} is {traits[3]}" for name, traits in given.items())
        raise TypeError(f"the arrays must share one of {', '.join(ITEMSIZE)}, but {found}")
    return cast("DType", dtypes.pop())


def result_layout(shape: tuple[int, ...], dtype: DType, out: Traits | None) -> Layout:
    """The layout of `out`, which is checked here, or of a new array."""
    if out is None:
        return dense(shape, ITEMSIZE[dtype])
    if out[0] != shape:
        raise ValueError(f"out has shape {out[0]}, but the result has shape {shape}")
    axes = sorted((abs(stride), length) for length, stride in zip(*out[:2], strict=True))
    extent = ITEMSIZE[dtype]
    for stride, length in axes if math.prod(shape) else ():
        if length > 1 and stride < extent:
            raise ValueError(f"out's elements overlap each other: its strides are {out[1]}")
        extent += stride * (length - 1)
    return layout_of(out)


def byte_range(layout: Layout, itemsize: int) -> tuple[int, int]:
    """Where the elements begin and end, relative to the address."""
    if 0 in layout.shape:
        return 0, 0
    extents = [step * (size - 1) for size, step in zip(layout.shape, layout.strides, strict=True)]
    return sum(min(extent, 0) for extent in extents), sum(max(r, 0) for r in extents) + itemsize


def check_out(adapter: Adapter, out: Any, out_range: tuple[int, int], inputs: Any) -> None:
    """`inputs` gives a name, an array and its `byte_range` for each."""
    if isinstance(out, np.ndarray) and not out.flags.writeable:
        raise ValueError("out is read-only")
    address = adapter.address(out)
    low, high = address + out_range[0], address + out_range[1]
    for name, array, (start, end) in inputs:
        origin = adapter.address(array)
        if origin + start < high and low < origin + end and _share_elements(adapter, out, array):
            raise ValueError(f"out overlaps {name}; pass a separate array")


def _share_elements(adapter: Adapter, *arrays: Any) -> bool:
    element = np.dtype(f"V{adapter.itemsize(arrays[0])}")
    # NumPy solves this from addresses and strides, and never touches the memory.
    first, second = (
        view_at(adapter.address(each), tuple(each.shape), adapter.strides(each), element)
        for each in arrays
    )
    try:
        return bool(np.shares_memory(first, second, max_work=_OVERLAP_EFFORT))  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True


def new_result(adapter: Adapter, like: Any, shape: tuple[int, ...], size: int, stream: int) -> Any:
    """A contiguous array of `size` bytes."""
    if size < ALIGNED_FROM_BYTES or not isinstance(like, np.ndarray):
        return adapter.empty(like, shape, stream)
    # NumPy aligns to 16 bytes, so every 64-byte store would straddle two cache lines.
    buffer = np.empty(size + CACHE_LINE, np.uint8)
    return np.ndarray(shape, like.dtype, buffer, -adapter.address(buffer) % CACHE_LINE)


def fill_with_zeros(adapter: Adapter, out: Any, layout: Layout, stream: int) -> None:
    """The result of an empty sum, which needs no kernel."""
    if 0 in layout.shape:
        return
    if adapter.place(out) == "cpu":
        out[...] = 0
        return
    axes = sorted(zip(layout.strides, layout.shape, strict=True), key=lambda axis: abs(axis[0]))
    run, offsets = adapter.itemsize(out), []
    for stride, length in axes:
        if stride == run:
            run *= length
        else:
            offsets.append([stride * index for index in range(length)])
    memory, address = adapter.memory(out, stream), adapter.address(out)
    for offset in itertools.product(*offsets):
        memory.fill(address + sum(offset), 0, run)
