"""PyTorch's tensors as operands. The kernels read raw memory, so it must be the tensor's value."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable
from typing import Any

import torch

from rudatune import torch_internals
from rudatune.devices.arrays import adapter_for
from rudatune.devices.arrays.torch_arrays import TORCH_CPU, TORCH_CUDA
from rudatune.kernels.cpu.huge_pages import LARGE_BYTES, ask_for_huge_pages
from rudatune.kernels.tasks import ITEMSIZE, ConvTask, Layout

PLAIN_TYPES = frozenset([torch.Tensor, torch.nn.Parameter])
_thread_count = torch.get_num_threads
mark_written = torch.autograd.graph.increment_version
_empty_on_cpu = torch_internals.cpu_allocator()


def describe_plain(tensor: Any) -> tuple[Any, ...] | None:
    """The fields of `Traits` for an ordinary CPU tensor, as cheaply as can be. Else `None`."""
    try:
        address = tensor.data_ptr()
        # With no memory behind it, a tensor's address is its offset in bytes.
        if tensor.is_cpu and address > 8 * tensor.storage_offset() and not tensor.is_neg():
            shape, strides, dtype = tensor.shape, tensor.stride(), tensor.dtype
            return shape, strides, True, address & 15, dtype, "cpu", TORCH_CPU, _thread_count()
    except RuntimeError:  # sparse, nested, or inside a functorch transform
        pass
    return None


def resolved(tensor: Any, name: str) -> Any:
    """A plain tensor whose memory is the value of `tensor`, or a `TypeError` that says why not."""
    is_lazy = tensor.is_neg() or tensor.is_conj()
    if is_lazy and name == "out":
        raise TypeError("out is a lazily negated or conjugated view; pass a plain tensor")
    plain = tensor.resolve_conj().resolve_neg() if is_lazy else tensor
    if adapter_for(plain) not in (TORCH_CPU, TORCH_CUDA):
        raise TypeError(f"{name} is {_kind_of(tensor)}, which the operations cannot read")
    if type(plain) in PLAIN_TYPES:
        return plain
    with torch_internals.without_subclass_overrides():
        return plain.detach().as_subclass(torch.Tensor)


def allocator(layout: Layout, dtype_name: str) -> Callable[[Any, int], Any]:
    """A function of a tensor and a stream, which makes a new tensor of this layout beside it."""
    shape, dtype = layout.shape, getattr(torch, dtype_name)
    strides = tuple(step // ITEMSIZE[dtype_name] for step in layout.strides)

    size = math.prod(shape) * ITEMSIZE[dtype_name]

    def allocate(like: Any, stream: int) -> Any:
        if like.is_cpu and _empty_on_cpu is not None:
            result = _empty_on_cpu(shape, strides, dtype)
            if size >= LARGE_BYTES:
                ask_for_huge_pages(result.data_ptr(), size)
            return result
        with TORCH_CUDA.on_stream(like, stream) if like.is_cuda else contextlib.nullcontext():
            return resolved(like.new_empty_strided(shape, strides), "a tensor made in this mode")

    return allocate


def result_layout(task: ConvTask) -> Layout:
    """With the axes in the order that the caller's tensors have."""
    if not task.channels_first:
        return task.out
    shape, strides = ((axes[0], axes[-1], *axes[1:-1]) for axes in task.out[:2])
    return Layout(shape, strides, task.out.pointer_align)


@functools.lru_cache(maxsize=256)
def result_allocator(task: ConvTask) -> Callable[[Any, int], Any]:
    """For a candidate that is given no `out`."""
    return allocator(result_layout(task), task.dtype)


def _kind_of(tensor: Any) -> str:
    if type(tensor) not in PLAIN_TYPES:
        return f"a {type(tensor).__name__}, a subclass with no plain memory of its own"
    if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_quantized:
        return "a sparse, nested or quantized tensor"
    if not (tensor.is_cpu or tensor.is_cuda):
        return f"a tensor on the device {tensor.device}"
    if tensor.is_cuda and adapter_for(tensor):
        return "a GPU tensor, and the GPU is not NVIDIA's or the extra `cuda` is missing"
    return "a tensor with no memory of its own (freed, or inside a functorch transform)"
