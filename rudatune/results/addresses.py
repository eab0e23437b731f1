"""Where a call's result is filed, and where else a result may be found for it."""

from __future__ import annotations

import itertools
import sys
from typing import Any

import numpy as np

from rudatune.devices import Device
from rudatune.devices.cpu import WITHOUT_JIT, CpuBackend
from rudatune.store.key_format import key_forms
from rudatune.store.record import Address, Record
from rudatune.values.trees import TooLarge, outer_parts, walk


def torch_threads(device: Device) -> int | None:
    """PyTorch's thread count, if it can bear on this device's times."""
    torch = sys.modules.get("torch")
    is_host = device.kind == "cpu" and isinstance(device._backend, CpuBackend)
    return torch.get_num_threads() if torch and is_host else None


def holds_tensor(inputs: tuple[Any, ...]) -> bool:
    if "torch" not in sys.modules:
        return False
    tensor = sys.modules["torch"].Tensor
    if any(isinstance(each, tensor) for each in inputs):
        return True
    inputs = tuple(each for each in inputs if not isinstance(each, np.ndarray | int | float | str))
    try:
        return any(isinstance(node.value, tensor) for node in walk(inputs, "inputs", outer_parts))
    except TooLarge:
        return False


def hardware_names(device: Device, threads: int, default_threads: int) -> list[str]:
    """What this process's times are filed under, and then the host's own name if that differs."""
    backend = device._backend
    host = backend.unrestricted if isinstance(backend, CpuBackend) else backend
    return list(dict.fromkeys([backend.hardware(threads), host.hardware(default_threads)]))


def addresses_of(names: tuple[str, str, str], hardware: list[str], key: object) -> list[Address]:
    """The call's own address, and then its fallbacks. `names` are the tuner, version and set."""
    places = itertools.product(hardware, dict.fromkeys(key_forms(key)))
    return [Address(*names, *place) for place in places]


def may_answer(fallback: Record, address: Address) -> bool:
    """Whether a record at a fallback address stands in for a missing one at `address`.

    One of release 0.1 does, as it did then. And a run without the JIT, as for coverage, should take
    the same paths as an ordinary run.
    """
    is_same_hardware = fallback.address.hardware == address.hardware
    return is_same_hardware or not fallback.exact_hardware or WITHOUT_JIT in address.hardware
