"""The device of a call: that of its first array."""

from __future__ import annotations

import itertools
import operator
import sys
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from rudatune.devices import Device, get_device

_MOST_TYPES = 4096
_MOST_PARTS, _DEEPEST = 16, 3  # looked at in a container, which may be a long list of numbers

Found = Device | str | None

# By type, what gives a value's device. It is `None` for a type that never has one.
FINDERS: dict[type, Callable[[Any], Found] | None] = {}


def device_of(value: Any) -> Found:
    """The device of an array, or of the first array in a tuple, list or dict."""
    try:
        finder = FINDERS[type(value)]
    except KeyError:
        if len(FINDERS) > _MOST_TYPES:  # classes that are made on the fly
            FINDERS.clear()
        finder = FINDERS[type(value)] = _finder_for(value)
    return finder(value) if finder else None


def _finder_for(value: Any) -> Callable[[Any], Found] | None:
    torch = sys.modules.get("torch")
    if type(value) is np.ndarray or (torch and isinstance(value, torch.Tensor)):
        return operator.attrgetter("device")  # "cpu", or a `torch.device`: a tuner takes either
    if isinstance(value, tuple | list | dict):
        return _of_first_part
    if isinstance(value, str) or not hasattr(value, "shape"):
        return None
    try:
        get_device(value)
    except TypeError:
        return None
    return get_device


def _of_first_part(container: Iterable[Any], depth: int = 1) -> Found:
    parts = container.values() if isinstance(container, dict) else container
    for part in itertools.islice(parts, _MOST_PARTS):
        if not isinstance(part, tuple | list | dict):
            found = device_of(part)
        else:
            found = _of_first_part(part, depth + 1) if depth < _DEEPEST else None
        if found:
            return found
    return None
