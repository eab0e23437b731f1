"""A call's inputs as JSON: shapes, strides, dtypes and plain values, and never their data."""

from __future__ import annotations

import enum
import math
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from rudatune.devices.arrays import Adapter, adapter_for
from rudatune.values.kinds.containers import FIELDS
from rudatune.values.registry import is_registered, kind_of
from rudatune.values.spans import reach

# Beyond these lengths a sequence of numbers, or a string, counts as data.
LONGEST_SEQUENCE = 32
LONGEST_STRING = 256

MAX_DEPTH = 32
MAX_PARTS = 10_000
BLOCK_ALIGNMENT = 256


def describe_inputs(inputs: Sequence[Any], stream: int | None = None) -> list[Any]:
    """Raises `ValueError` beyond the limits. `stream` is a handle that means nothing later."""
    describer = _Describer(stream)
    described = [describer.describe(value, 0) for value in inputs]
    describer.place_arrays()
    return described


def name_of(thing: Any) -> str:
    module = "__main__" if thing.__module__ == "__mp_main__" else thing.__module__
    return f"{module}:{thing.__qualname__}"


class _Describer:
    """Describes one call's inputs. Arrays get their blocks and offsets once all are known."""

    def __init__(self, stream: int | None) -> None:
        self._stream = stream
        self._parts = 0
        # Place, first byte, end, the address of element zero, and the description.
        self._arrays: list[tuple[str, int, int, int, dict[str, Any]]] = []

    def describe(self, value: Any, depth: int) -> Any:
        self._parts += 1
        if depth > MAX_DEPTH or self._parts > MAX_PARTS:
            raise ValueError(f"the inputs exceed {MAX_PARTS:,} parts or {MAX_DEPTH} levels")
        kind = kind_of(value)
        if (
            not is_registered(kind)
            and (adapter := adapter_for(value))
            and not hasattr(value, "_mask")
        ):
            return self._array(value, adapter)
        if type(value) is int and value == self._stream and value > 2:  # 0 to 2 are the defaults
            return 0
        if kind is not None and (outline := kind.outline(value)) is not None:
            return {"kind": name_of(type(value)), "outline": self.describe(outline, depth + 1)}
        if isinstance(value, set | frozenset):
            return self._sequence(type(value).__name__, list(value), depth)
        if isinstance(value, dict):
            if len(value) > LONGEST_SEQUENCE and all(map(_is_scalar, value.values())):
                return {"opaque": f"a dict of {len(value)} values"}
            pairs = value.items()
            return {"dict": [[self.describe(each, depth + 1) for each in pair] for pair in pairs]}
        if isinstance(value, tuple | list) and not hasattr(value, "_fields"):
            return self._sequence("tuple" if isinstance(value, tuple) else "list", value, depth)
        if kind is not FIELDS and not isinstance(value, tuple):
            return _describe_leaf(value)
        names = FIELDS.fields(value) if kind is FIELDS else value._fields
        fields = {name: self.describe(getattr(value, name), depth + 1) for name in names}
        return {"object": name_of(type(value)), "fields": fields}

    def place_arrays(self) -> None:
        """Arrays that overlap share a block, and each has its offset from the block's start."""
        block, origin, end, last_place = -1, 0, 0, ""
        for place, low, high, address, described in sorted(self._arrays, key=lambda a: a[:2]):
            if place != last_place or low >= end:
                block, origin, end = block + 1, low - low % BLOCK_ALIGNMENT, high
            end, last_place = max(end, high), place
            described |= {"block": block, "offset": address - origin}

    def _sequence(self, kind: str, values: Sequence[Any], depth: int) -> Any:
        if _numbers_in(values, depth) > LONGEST_SEQUENCE:
            first = values[0]
            if _is_scalar(first):
                return {"sequence": kind, "length": len(values), "of": type(first).__name__}
            return {"opaque": f"a nested {kind} of values"}
        return {kind: [self.describe(value, depth + 1) for value in values]}

    def _array(self, array: Any, adapter: Adapter) -> dict[str, Any]:
        shape, strides = list(map(int, array.shape)), list(map(int, adapter.strides(array)))
        place, address = adapter.place(array), adapter.address(array)
        described: dict[str, Any] = {
            "array": adapter.library,
            "device": place.partition(":")[0],
            "dtype": adapter.dtype_name(array),
            "shape": shape,
            "strides": strides,
        }
        if getattr(array, "requires_grad", False):
            described["requires_grad"] = True
        low, high = reach(shape, strides, adapter.itemsize(array))
        self._arrays.append((place, address + low, address + high, address, described))
        return described


def _is_scalar(value: Any) -> bool:
    return isinstance(value, int | float | complex | str | bytes | np.generic)


def _numbers_in(values: Sequence[Any], depth: int) -> int:
    """How many scalars stand in these nested sequences, counted only a little past the limit."""
    count = 0
    pending = [(value, depth) for value in values[:MAX_PARTS]]
    for _ in range(MAX_PARTS):
        if not pending or count > LONGEST_SEQUENCE:
            break
        value, level = pending.pop()
        count += _is_scalar(value)
        if type(value) in (list, tuple) and level < MAX_DEPTH:
            pending += [(part, level + 1) for part in value[: LONGEST_SEQUENCE + 1]]
    return count


def _describe_leaf(value: Any) -> Any:
    if isinstance(value, enum.Enum):
        return {"enum": name_of(type(value)), "member": value.name}
    if isinstance(value, np.number | np.bool_) and type(value.item()) is not type(value):
        return {"scalar": str(value.dtype), "value": _describe_leaf(value.item())}
    if value is None or isinstance(value, int):
        return value
    if isinstance(value, float):
        return value if math.isfinite(value) else {"float": repr(value)}
    if isinstance(value, complex):
        return {"complex": repr(value)}
    if isinstance(value, str):
        return value if len(value) <= LONGEST_STRING else {"text": len(value)}
    if isinstance(value, bytes | bytearray):
        return {type(value).__name__: len(value)}
    torch = sys.modules.get("torch")
    if isinstance(value, np.dtype) or (torch and isinstance(value, torch.dtype)):
        return {"dtype": str(value)}
    if isinstance(value, type):
        return {"type": name_of(value)}
    if isinstance(value, np.random.Generator):
        return {"generator": None}
    return {"opaque": f"a {type(value).__name__}"}
