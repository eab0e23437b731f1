"""Devices: their identity, clock and memory."""

from __future__ import annotations

import copyreg
import re

from rudatune.devices.device import Device

__all__ = ["Device", "get_device"]

_devices: dict[str, Device] = {}


def get_device(what: object) -> Device:
    """The device named `"cpu"`, `"cuda"` or `"cuda:1"`, or the one that holds an array.

    Args:
        what: One of those names, an array or a `Device`. `"cuda"` is `"cuda:0"`.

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
        from rudatune.devices.arrays import adapter_for

        if (adapter := adapter_for(what)) is None:
            raise TypeError(
                "a device is given as 'cpu', 'cuda', 'cuda:1' or an array from NumPy, Numba, "
                f"CuPy or PyTorch, not {type(what).__name__}"
            )
        what = adapter.place(what)
    return _devices.get(what) or _devices.setdefault(what, _open(what))


# Another process finds its own handle. A subclass, such as FakeDevice, pickles as usual.
copyreg.pickle(Device, lambda device: (get_device, (str(device),)))


def _open(name: str) -> Device:
    if name == "cpu":
        from rudatune.devices.cpu import open_cpu

        return open_cpu()
    if name in ("cpu:0", "cuda"):
        return get_device("cpu" if name == "cpu:0" else "cuda:0")
    if match := re.fullmatch(r"cuda:(0|[1-9][0-9]{0,3})", name):
        from rudatune.devices.cuda import open_cuda

        return open_cuda(int(match[1]))
    raise ValueError(f"unknown device {name!r}: expected 'cpu', 'cuda' or 'cuda:N'")
