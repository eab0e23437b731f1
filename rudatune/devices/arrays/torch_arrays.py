"""PyTorch's tensors."""

from __future__ import annotations

import contextlib
import functools
from typing import Any

import torch

from rudatune.devices.arrays.adapter import ArrayForm, Memory, form_of
from rudatune.devices.arrays.host_memory import HOST_MEMORY
from rudatune.devices.arrays.torch_memory import StorageMemory, address_of
from rudatune.devices.cuda_extra import why_unusable
from rudatune.devices.device import GPU_KINDS
from rudatune.torch_internals import is_fake_or_transformed, is_zero_tensor, raw_stream_getter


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
            # A transfer from pageable memory is slower, and never asynchronous.
            is_pinned = like.is_cpu and like.is_pinned()
            return torch.empty(size, dtype=torch.uint8, device=like.device, pin_memory=is_pinned)
        except RuntimeError as error:
            if "memory" not in str(error):
                raise
            raise MemoryError(str(error)) from None

    def build(self, form: ArrayForm, buffer: Any, offset: int) -> Any:
        tensor = torch.empty(0, dtype=form.dtype, device=buffer.device)
        size = tensor.element_size()
        first = (buffer.storage_offset() + offset) // size
        strides = [stride // size for stride in form.strides]
        return tensor.set_(buffer.untyped_storage(), first, form.shape, strides)

    def view(self, like: Any, buffer: Any, offset: int) -> Any:
        with torch.inference_mode(like.is_inference()):
            return self.build(form_of(like, self), buffer, offset)

    def memory(self, array: Any, stream: int | None) -> Memory:
        return HOST_MEMORY


class TorchGpuAdapter(TorchAdapter):
    """Tensors on any GPU, through PyTorch alone."""

    def place(self, array: Any) -> str:
        return str(array.device)

    def address(self, array: Any) -> int:
        return address_of(array)

    def current_stream(self, array: Any) -> int:
        return int(torch.cuda.current_stream(array.device).cuda_stream) if array.is_cuda else 0

    def empty(self, like: Any, shape: tuple[int, ...], stream: int | None) -> Any:
        with self.on_stream(like, stream):
            return super().empty(like, shape, stream)

    def allocate(self, like: Any, size: int, stream: int | None) -> Any:
        with self.on_stream(like, stream):
            return super().allocate(like, size, stream)

    def view(self, like: Any, buffer: Any, offset: int) -> Any:
        # Another library's buffer is taken through `__cuda_array_interface__`, with no copy.
        return super().view(like, torch.as_tensor(buffer, device=like.device), offset)

    def memory(self, array: Any, stream: int | None) -> Memory:
        return StorageMemory(array.device, functools.partial(using_stream, array.device, stream))

    def on_stream(self, like: Any, stream: int | None) -> Any:
        """PyTorch reuses a block only on the stream that was current when it was taken."""
        is_current = stream is None or stream == self.current_stream(like)
        return contextlib.nullcontext() if is_current else using_stream(like.device, stream)


class TorchCudaAdapter(TorchGpuAdapter):
    """Tensors on NVIDIA's GPUs, with the extra `cuda`."""

    address = TorchAdapter.address

    def place(self, array: Any) -> str:
        return f"cuda:{array.get_device()}"

    def current_stream(self, array: Any) -> int:
        raw = raw_stream_getter()
        return int(raw(array.get_device())) if raw else super().current_stream(array)

    def memory(self, array: Any, stream: int | None) -> Memory:
        from rudatune.devices.cuda_driver import DeviceMemory

        handle = self.current_stream(array) if stream is None else stream
        return DeviceMemory(array.get_device(), handle)


TORCH_CPU, TORCH_GPU, TORCH_CUDA = TorchAdapter(), TorchGpuAdapter(), TorchCudaAdapter()


def using_stream(place: Any, stream: int | None) -> Any:
    """Makes a handle's stream PyTorch's current one. Only CUDA's and ROCm's have handles."""
    if stream is None or place.type != "cuda":
        return contextlib.nullcontext()
    if stream in (0, 1):  # both name the legacy default stream
        return torch.cuda.stream(torch.cuda.default_stream(place))
    return torch.cuda.stream(torch.cuda.ExternalStream(stream, place))


@functools.cache
def _cuda_adapter() -> TorchAdapter:
    return TORCH_GPU if why_unusable() else TORCH_CUDA


def is_traced(tensor: Any) -> bool:
    """Whether it only stands for data: it is meta or fake, or belongs to a transform."""
    return tensor.is_meta or is_fake_or_transformed(tensor)


def has_own_dispatch(tensor: Any) -> bool:
    """Such a subclass, as `DTensor`, keeps its data elsewhere or reads it in its own way."""
    return type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


def adapter_for_tensor(tensor: Any) -> TorchAdapter | None:
    """`None` unless the tensor's strided memory is certain to be its value."""
    if has_own_dispatch(tensor) or is_traced(tensor) or torch.nn.parameter.is_lazy(tensor):
        return None
    if tensor.layout is not torch.strided or tensor.is_quantized or tensor.is_nested:
        return None
    if tensor.is_conj() or tensor.is_neg():
        return None
    # A zero tensor has no memory, and a sharded parameter has had its own freed.
    if is_zero_tensor(tensor) or (not tensor.untyped_storage().nbytes() and tensor.numel()):
        return None
    if tensor.is_cpu or tensor.is_cuda:
        return TORCH_CPU if tensor.is_cpu else _cuda_adapter()
    return TORCH_GPU if tensor.device.type in GPU_KINDS else None
