"""Checking the operations' arrays, and allocating their results."""

from __future__ import annotations

import itertools
import math
import sys
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np

from rudatune.devices.arrays import Adapter, adapter_for
from rudatune.devices.arrays.numpy_arrays import NUMPY
from rudatune.fork_guard import imported
from rudatune.kernels.cpu.views import aligned_empty
from rudatune.kernels.tasks import ITEMSIZE, DType, Layout, dense
from rudatune.keys import pow2_factor
from rudatune.raw_memory import view_at

ALIGNED_FROM_BYTES = 1 << 16
_OVERLAP_EFFORT = 100_000

_numpy_address = NUMPY.address


class Traits(NamedTuple):
    """All of an operand that a task depends on. A warm call hashes it, as a plain tuple."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    strides_in_elements: bool  # else in bytes
    low_bits: int  # of the address
    dtype: Any
    place: str
    adapter: Adapter
    threads: int  # PyTorch's count, for its CPU tensors; else 0

    @property
    def dtype_name(self) -> str:
        return str(self.dtype).removeprefix("torch.")

    @property
    def layout(self) -> Layout:
        unit = self.dtype.itemsize if self.strides_in_elements else 1
        strides = tuple(stride * unit for stride in self.strides)
        return Layout(tuple(self.shape), strides, pow2_factor(self.low_bits))


PlainTraits = tuple[Any, ...]

# By type, for the types met so far that have a quick way to their traits.
_describers: dict[type, Callable[[Any], PlainTraits | None]] = {}


def operand(array: Any, name: str) -> tuple[Any, PlainTraits]:
    """The array, or a copy whose memory is its value, and the fields of its `Traits`."""
    kind = type(array)
    if kind is np.ndarray:
        low_bits = _numpy_address(array) & 15
        return array, (array.shape, array.strides, False, low_bits, array.dtype, "cpu", NUMPY, 0)
    if (describe := _describers.get(kind)) and (traits := describe(array)):
        return array, traits
    return _any_operand(array, name)


def _any_operand(array: Any, name: str) -> tuple[Any, PlainTraits]:
    torch, threads = sys.modules.get("torch"), 0
    if torch is not None and isinstance(array, torch.Tensor):
        tensors = imported("rudatune.ops.tensors")
        _describers.update(dict.fromkeys(tensors.PLAIN_TYPES, tensors.describe_plain))
        array = tensors.resolved(array, name)
        threads = torch.get_num_threads() if array.is_cpu else 0
    if (adapter := adapter_for(array)) is None:
        raise TypeError(
            f"{name} must be an array from NumPy, Numba, CuPy or PyTorch, "
            f"not {type(array).__name__}"
        )
    if "numpy.ma" in sys.modules and isinstance(array, np.ma.MaskedArray):  # slow to import
        raise TypeError(f"{name} is a masked array: fill its masked values first")
    geometry = tuple(array.shape), adapter.strides(array), False, adapter.address(array) & 15
    dtype = array.dtype if adapter.library == "torch" else adapter.dtype_name(array)
    return array, (*geometry, dtype, adapter.place(array), adapter, threads)


def named_traits(names: Iterable[str], *given: PlainTraits | None) -> dict[str, Traits]:
    """Of the operands that are given, which must be of one library and dtype, on one device."""
    found = {name: Traits(*each) for name, each in zip(names, given, strict=True) if each}
    first = next(iter(found.values()))
    for name, other in found.items():
        if other.adapter is not first.adapter:
            raise TypeError(
                f"the arrays of one call must be of one kind, but {name} is from "
                f"{other.adapter.library} on {other.place}, unlike the first, which is from "
                f"{first.adapter.library}"
            )
    if len({each.place for each in found.values()}) > 1:
        places = ", ".join(f"{name} on {each.place}" for name, each in found.items())
        raise ValueError(f"the arrays must be on one device, but found {places}")
    dtypes = {each.dtype_name for each in found.values()}
    if len(dtypes) > 1 or not dtypes <= ITEMSIZE.keys():
        listed = ", ".join(f"{name} is {each.dtype_name}" for name, each in found.items())
        raise TypeError(f"the arrays must share one of {', '.join(ITEMSIZE)}, but {listed}")
    return found


def result_layout(shape: tuple[int, ...], dtype: DType, out: Traits | None) -> Layout:
    """The layout of `out`, which is checked here, or of a new array."""
    if out is None:
        return dense(shape, ITEMSIZE[dtype])
    layout = out.layout
    if layout.shape != shape:
        raise ValueError(f"out has shape {layout.shape}, but the result has shape {shape}")
    axes = sorted((abs(stride), length) for length, stride in zip(*layout[:2], strict=True))
    extent = ITEMSIZE[dtype]
    for stride, length in axes if math.prod(shape) else ():
        if length > 1 and stride < extent:
            raise ValueError(f"out's elements overlap each other: its strides are {layout.strides}")
        extent += stride * (length - 1)
    return layout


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
            remedy = "out itself, or " * (name == "residual") + "a separate array"
            raise ValueError(f"out overlaps {name}; pass {remedy}")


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


def allocator(first: Traits, layout: Layout, size: int) -> Callable[[Any, int], Any]:
    """A function of the first operand and a stream, which makes a result of `size` bytes."""
    adapter, shape = first.adapter, layout.shape
    if adapter.library == "torch":
        return imported("rudatune.ops.tensors").allocator(layout, first.dtype_name)  # type: ignore[no-any-return]
    if adapter is NUMPY and size >= ALIGNED_FROM_BYTES:
        return lambda like, stream: aligned_empty(shape, like.dtype)
    if adapter is NUMPY:
        return lambda like, stream: np.empty(shape, like.dtype)
    return lambda like, stream: adapter.empty(like, shape, stream)


def mark_written(adapter: Adapter, out: Any) -> None:
    """Autograd must notice when a tensor that it has saved is overwritten."""
    if adapter.library == "torch":
        imported("rudatune.ops.tensors").mark_written(out)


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
