"""PyTorch's tensors."""

from __future__ import annotations

import functools
from typing import Any

import torch

from rudatune.devices.arrays.adapter import Memory
from rudatune.devices.arrays.host_memory import HOST_MEMORY


class TorchAdapter:
    """Tensors in the host's memory."""

    library = "torch"

    def place(self, array: Any) -> str:
        return "cpu"

    def address(self, array: Any) -> int:
        return int(array.data_ptr())

    def strides(self, array: Any) -> tuple[int, ...]:
        itemsize = array.element_size()
        return tuple([stride * itemsize for stride in array.stride()])

    def itemsize(self, array: Any) -> int:
        return int(array.element_size())

    def dtype_name(self, array: Any) -> str:
        return str(array.dtype).removeprefix("torch.")

    def current_stream(self, array: Any) -> int:
        return 0

    def empty(self, like: Any, shape: tuple[int, ...], stream: int | None) -> Any:
        return torch.empty(shape, dtype=like.dtype, device=like.device)

    def allocate(self, like: Any, size: int, stream: int | None) -> Any:
        try:
            return torch.empty(size, dtype=torch.uint8, device=like.device)
        except RuntimeError as error:
            if "memory" not in str(error):
                raise
            raise MemoryError(str(error)) from None

    def view(self, like: Any, buffer: Any, offset: int) -> Any:
        first = (buffer.storage_offset() + offset) // like.element_size()
        view = torch.empty(0, dtype=like.dtype, device=like.device)
        view.set_(buffer.untyped_storage(), first, like.shape, like.stride())
        if like.is_conj():
            view = view.conj()
        # A leaf that needs gradients refuses writes, so only a leaf's copy may be one.
        return view.requires_grad_(like.requires_grad and like.is_leaf)

    def memory(self, array: Any, stream: int | None) -> Memory:
        return HOST_MEMORY


TORCH_CPU = TorchAdapter()


def adapter_for_tensor(tensor: Any) -> TorchAdapter | None:
    """`None` for tensors that are not plain strided memory."""
    if tensor.layout is not torch.strided or tensor.is_quantized or tensor.is_nested:
        return None
    if tensor.is_cuda:
        return _cuda_adapter()
    return TORCH_CPU if tensor.is_cpu else None


@functools.cache
def _cuda_adapter() -> TorchAdapter:
    from rudatune.devices.arrays.torch_cuda_arrays import TorchCudaAdapter

    return TorchCudaAdapter()
