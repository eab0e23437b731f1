"""PyTorch's tensors on a GPU."""

from __future__ import annotations

import contextlib
from typing import Any

import torch

from rudatune.devices.arrays.adapter import Memory
from rudatune.devices.arrays.torch_arrays import TorchAdapter


class TorchCudaAdapter(TorchAdapter):
    def place(self, array: Any) -> str:
        return f"cuda:{array.get_device()}"

    def current_stream(self, array: Any) -> int:
        # The public way builds a Stream object, which costs a warm call several microseconds.
        if raw := getattr(torch._C, "_cuda_getCurrentRawStream", None):
            return int(raw(array.get_device()))
        return int(torch.cuda.current_stream(array.device).cuda_stream)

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
        from rudatune.devices.cuda_driver import DeviceMemory  # needs the cuda extra

        handle = self.current_stream(array) if stream is None else stream
        return DeviceMemory(array.get_device(), handle)

    def on_stream(self, like: Any, stream: int | None) -> Any:
        """PyTorch reuses a block only on the stream that was current when it was taken."""
        if stream is None or stream == self.current_stream(like):
            return contextlib.nullcontext()
        if stream in (0, 1):  # both name the legacy default stream
            return torch.cuda.stream(torch.cuda.default_stream(like.device))
        return torch.cuda.stream(torch.cuda.ExternalStream(stream, like.device))
