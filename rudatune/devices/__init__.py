"""Devices: their identity, clock and memory."""

from __future__ import annotations

import copyreg
import re
import sys
from typing import Any

from rudatune.devices.arrays import adapter_for, foreign_gpu_view
from rudatune.devices.device import Device

__all__ = ["Device", "get_device"]

_devices: dict[str, Device] = {}
_untimed_kinds = {"meta", "mps", "xpu"}  # PyTorch's devices that we have no stopwatch for


def get_device(what: object) -> Device:
    """The device named `"cpu"`, `"cuda"` or `"cuda:1"`, or the one that holds an array.

    Args:
        what: One of those names, an array, a `torch.device` or a `Device`. `"cuda"` is
            `"cuda:0"`. On PyTorch's other devices, such as `mps`, calls run untuned.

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
    if not isinstance(what, str):
        what = _name_of(what)
    return _devices.get(what) or _devices.setdefault(what, _open(what))


# Another process finds its own handle. A subclass, such as FakeDevice, pickles as usual.
copyreg.pickle(Device, lambda device: (get_device, (str(device),)))


def _name_of(what: Any) -> str:
    if (torch := sys.modules.get("torch")) and isinstance(what, (torch.Tensor, torch.device)):
        place = what if isinstance(what, torch.device) else what.device
        if place.type == "cuda" and place.index is None:
            return f"cuda:{torch.cuda.current_device()}"
        if place.type not in ("cpu", "cuda"):
            _untimed_kinds.add(place.type)
        return "cpu" if place.type == "cpu" else str(place)
    if (adapter := adapter_for(what)) is not None:
        return adapter.place(what)
    if (view := foreign_gpu_view(what, wait=False)) is not None:
        return _name_of(view)
    if any(hasattr(what, name) for name in ("__array_interface__", "__array__", "tocoo")):
        return "cpu"
    raise TypeError(
        "a device is given as 'cpu', 'cuda', 'cuda:1', a torch.device or an array, "
        f"not {type(what).__name__}"
    )


def _open(name: str) -> Device:
    if name == "cpu":
        from rudatune.devices.cpu import open_cpu

        return open_cpu()
    if name in ("cpu:0", "cuda"):
        return get_device("cpu" if name == "cpu:0" else "cuda:0")
    if match := re.fullmatch(r"cuda:(0|[1-9][0-9]{0,3})", name):
        from rudatune.devices.cuda import open_cuda

        return open_cuda(int(match[1]))
    kind, _, index = name.partition(":")
    if kind in _untimed_kinds and re.fullmatch("[0-9]{0,4}", index):
        from rudatune.devices.cpu import CpuBackend

        if not index:
            return get_device(f"{kind}:0")
        backend = CpuBackend(kind)  # only for its identity: no tuning starts on such a device
        return Device(
            kind=kind, index=int(index), name=kind, arch=kind, properties={}, backend=backend
        )
    raise ValueError(f"unknown device {name!r}: expected 'cpu', 'cuda' or 'cuda:N'")
