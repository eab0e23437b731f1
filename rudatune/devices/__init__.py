"""Devices: their identity, clock and memory."""

from __future__ import annotations

import copyreg
import functools
import importlib.util
import re
import sys
from typing import Any

import numpy as np

from rudatune.devices.arrays import adapter_for, foreign_gpu_view
from rudatune.devices.device import GPU_KINDS, Device

__all__ = ["Device", "get_device"]

_devices: dict[str, Device] = {}
_torch_kinds = {"meta", *GPU_KINDS}  # and any other that a tensor has been on


def get_device(what: object) -> Device:
    """The device named `"cpu"`, `"cuda"` or `"cuda:1"`, or the one that holds an array.

    Args:
        what: One of those names, an array, a `torch.device` or a `Device`. `"cuda"` is
            `"cuda:0"`. PyTorch's `"xpu"` and `"mps"` are known too, and on its other
            devices calls run untuned.

    Returns:
        The same object for the same device, every time.

    Raises:
        ValueError: No device has that name.
        TypeError: It is neither a name nor an array.
        RuntimeError: CUDA is not available.

    Example:
        >>> get_device("cpu").kind
        'cpu'
    """
    if isinstance(what, Device):
        return what
    name = what if isinstance(what, str) else _name_of(what)
    try:
        return _devices.get(name) or _devices.setdefault(name, _open(name))
    except RuntimeError:
        if not _is_torchs(what) or sys.modules["torch"].cuda.is_available():
            raise
    # PyTorch names GPUs that it does not have, as on the fake tensors of an export.
    return _untimed("cuda", int(name.partition(":")[2]))


# Another process finds its own handle. A subclass, such as FakeDevice, pickles as usual.
copyreg.pickle(Device, lambda device: (get_device, (str(device),)))


def _is_torchs(what: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(what, (torch.Tensor, torch.device))


def _name_of(what: Any) -> str:
    if _is_torchs(what):
        place = getattr(what, "device", what)
        if place.type == "cpu":
            return "cpu"
        _torch_kinds.add(place.type)
        if place.index is None and place.type in ("cuda", "xpu"):
            module = getattr(sys.modules["torch"], place.type)
            return f"{place.type}:{module.current_device() if module.is_available() else 0}"
        return str(place)
    if (adapter := adapter_for(what)) is not None:
        return adapter.place(what)
    if (view := foreign_gpu_view(what, wait=False)) is not None:
        return _name_of(view)
    # A NumPy scalar is no array: it may be the first argument of a call on a GPU.
    marks = () if isinstance(what, np.generic) else ("__array_interface__", "__array__", "tocoo")
    if any(hasattr(what, name) for name in marks):
        return "cpu"
    raise TypeError(
        "a device is given as 'cpu', 'cuda', 'cuda:1', a torch.device or an array, "
        f"not {type(what).__name__}"
    )


def _open(name: str) -> Device:
    if name == "cpu":
        from rudatune.devices.cpu import open_cpu

        return open_cpu()
    if name == "cpu:0" or name in _torch_kinds:
        return get_device("cpu" if name == "cpu:0" else f"{name}:0")
    kind, _, index = name.partition(":")
    if kind not in _torch_kinds or not re.fullmatch("0|[1-9][0-9]{0,3}", index):
        raise ValueError(f"unknown device {name!r}: expected 'cpu', 'cuda' or 'cuda:N'")
    if kind != "cuda":
        return _through_torch(kind, int(index)) or _untimed(kind, int(index))
    from rudatune.devices.cuda import open_cuda

    try:
        return open_cuda(int(index))
    except RuntimeError:
        if found := _through_torch(kind, int(index)):
            return found
        raise


def _through_torch(kind: str, index: int) -> Device | None:
    if kind not in GPU_KINDS or importlib.util.find_spec("torch") is None:
        return None
    from rudatune.devices.torch_gpu import open_torch_gpu

    return open_torch_gpu(kind, index)


@functools.cache
def _untimed(kind: str, index: int) -> Device:
    from rudatune.devices.cpu import CpuBackend

    backend = CpuBackend(kind)  # only for its identity: no tuning starts on such a device
    return Device(
        kind=kind, index=index, name=kind, arch=kind, properties={}, backend=backend, is_timed=False
    )
