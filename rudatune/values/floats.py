"""Floating-point formats, also those that NumPy cannot compute in."""

from __future__ import annotations

import functools
import importlib
import re
import sys
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray


class Format(NamedTuple):
    tolerance: float  # the largest error that passes, as a share of a value's size
    fraction_bits: int
    smallest_step: float = 0.0


# float32's tolerance lets any order of summing 65,536 products through, and catches the loss of 32
# of them. That of an 8-bit format is one step of its largest values.
_FORMATS = {
    "float16": Format(1e-2, 10, 2.0**-24),
    "bfloat16": Format(4e-2, 7),
    "float32": Format(1e-4, 23, 2.0**-149),
    "complex64": Format(1e-4, 23),
    **dict.fromkeys(["float64", "complex128", "float128", "complex256"], Format(1e-12, 52)),
}
FLOAT64 = _FORMATS["float64"]


@functools.lru_cache(maxsize=256)
def native_name(dtype_name: str) -> str:
    """`float64` for `>f8`: the order of the bytes is no part of the values."""
    if re.fullmatch("[<>][fciu][0-9]+", dtype_name):
        return np.dtype(dtype_name).name
    return dtype_name


def format_of(dtype_name: str) -> Format | None:
    """`None` unless it is a floating-point dtype."""
    if dtype_name.startswith("float8_e"):
        fraction_bits = int(dtype_name[len("float8_e4m")])
        return Format(2.0**-fraction_bits, fraction_bits)
    return _FORMATS.get(native_name(dtype_name))


def bits_dtype(dtype_name: str) -> np.dtype[Any] | None:
    """For a format that NumPy lacks: the integers that hold its bits."""
    if dtype_name.startswith("float8_e"):
        return np.dtype(np.uint8)
    return np.dtype(np.uint16) if dtype_name == "bfloat16" else None


def decode(values: NDArray[Any], dtype_name: str) -> NDArray[Any]:
    """The values, or the bits, in a dtype that NumPy computes in quickly."""
    if dtype_name == "bfloat16":
        return np.asarray(values.astype(np.uint32) << 16).view(np.float32)
    if dtype_name.startswith("float8_e"):
        return np.asarray(_float8_values(dtype_name)[values])
    return values.astype(np.float32) if native_name(dtype_name) == "float16" else values


@functools.cache
def _float8_values(dtype_name: str) -> NDArray[np.float32]:
    """By their bits, as read by a library that has the format."""
    bits = np.arange(256, dtype=np.uint8)
    if (torch := sys.modules.get("torch")) is not None and hasattr(torch, dtype_name):
        return np.array(torch.from_numpy(bits).view(getattr(torch, dtype_name)).float().numpy())
    return np.array(
        bits.view(getattr(importlib.import_module("ml_dtypes"), dtype_name)), np.float32
    )
