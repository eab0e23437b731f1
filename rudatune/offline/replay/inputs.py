"""Made-up inputs that fit a recorded description.

A class that the description names is looked up among the modules that are loaded already. None
is imported, and no constructor is run, except through a type's registered `unflatten`.
"""

from __future__ import annotations

import contextlib
import dataclasses
import enum
import sys
from collections.abc import Iterator
from typing import Any

import attrs
import numpy as np

from rudatune.offline import arrays
from rudatune.offline.recording.input_description import MAX_DEPTH
from rudatune.values.registry import kind_of_class
from rudatune.values.spans import reach

LONGEST_MADE_UP = 10**8  # for a string or a list

_SEQUENCES: dict[str, Any] = {"tuple": tuple, "list": list, "set": set, "frozenset": frozenset}
_PLAIN_TYPES = (bool, int, float, complex, str, bytes)
_LIBRARIES = ("numpy", "torch", "numba", "cupy")


@attrs.frozen
class ArrayDescription:
    """A recorded array. Arrays of one `block` shared memory, each at its `offset` in bytes."""

    library: str
    device: str
    dtype: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    block: int
    offset: int

    @staticmethod
    def of(described: Any) -> ArrayDescription:
        names = ("array", "device", "dtype", "shape", "strides", "block", "offset")
        with malformed_is_an_error():
            library, device, dtype, shape, strides, block, offset = (described[n] for n in names)
            numbers = [*shape, *strides, block, offset]
            if (
                library not in _LIBRARIES
                or not all(type(number) is int and abs(number) < 2**62 for number in numbers)
                or len(shape) != len(strides)
                or min([0, *shape]) < 0
                or reach(shape, strides, 1)[0] + offset < 0
            ):
                raise TypeError("no array has this library, shape, strides and offset")
        return ArrayDescription(
            library, str(device), str(dtype), tuple(shape), tuple(strides), block, offset
        )


def make_inputs(described: list[Any], place: str) -> tuple[Any, ...]:
    """`place` is the device for the arrays that were on a GPU. Raises `ValueError`."""
    with malformed_is_an_error():
        builder = _InputBuilder(list(_arrays_in(described, 0)), place)
        return tuple(map(builder.make, described))


def loaded(name: str) -> Any:
    """What `module:qualified.name` stands for, or `None`. It runs no module's `__getattr__`."""
    module, _, path = name.partition(":")
    found: Any = sys.modules.get(module)
    if module == "__main__":  # a script is loaded under the name that a spawned child gives it
        found = sys.modules.get("__mp_main__", found)
    for part in path.split("."):
        found = getattr(found, "__dict__", {}).get(part)
    return found


@contextlib.contextmanager
def malformed_is_an_error() -> Iterator[None]:
    try:
        yield
    except (TypeError, LookupError, AttributeError, OverflowError) as error:
        raise ValueError(f"the inputs are not as rudatune records them ({error!r:.200})") from None


def _arrays_in(described: Any, depth: int) -> Iterator[ArrayDescription]:
    if depth > 3 * MAX_DEPTH + 3:  # a level takes up to three of JSON's
        raise ValueError(f"the inputs are nested more than {MAX_DEPTH} deep")
    if isinstance(described, dict) and "array" in described:
        yield ArrayDescription.of(described)
    elif isinstance(described, dict | list):
        parts = described
        if isinstance(described, dict):
            parts = list(described.get("fields", described).values())
        for part in parts:
            yield from _arrays_in(part, depth + 1)


class _InputBuilder:
    """Builds one call's inputs, so that arrays which shared memory share it again."""

    def __init__(self, described: list[ArrayDescription], place: str) -> None:
        self._described, self._place = described, place
        self._blocks: dict[tuple[int, str], Any] = {}
        self._arrays: dict[ArrayDescription, Any] = {}

    def make(self, described: Any) -> Any:
        match described:
            case None | int() | float() | str():
                return described
            case {"array": _}:
                array = self._array(ArrayDescription.of(described))
                return array.requires_grad_() if described.get("requires_grad") else array
            case {"kind": str(name), "outline": outline}:
                if (kind := kind_of_class(cls := _class(name))) is None:
                    raise ValueError(f"the inputs hold a {name}, which needs register_type")
                return kind.make_up(cls, self.make(outline))
            case {"object": str(name), "fields": dict(fields)}:
                return _instance(name, {label: self.make(part) for label, part in fields.items()})
            case {"dict": list(pairs)}:
                return {self.make(key): self.make(value) for key, value in pairs}
            case {"sequence": name, "length": length, "of": str(element)}:
                return _SEQUENCES[name](_elements(element, _length(length)))
            case {"scalar": str(dtype), "value": value}:
                return arrays.storage_dtype(dtype).type(self.make(value))
            case dict() if names := described.keys() & _SEQUENCES.keys():
                name = names.pop()
                return _SEQUENCES[name](map(self.make, described[name]))
        return _leaf(described)

    def _array(self, array: ArrayDescription) -> Any:
        if array not in self._arrays:  # one that was passed twice is one object again
            if (name := (array.block, array.library)) not in self._blocks:
                size = max(
                    each.offset + reach(each.shape, each.strides, 16)[1]
                    for each in self._described
                    if each.block == array.block
                )
                data = arrays.host_bytes(size, array.dtype, array.block, array.offset)
                place = "cpu" if array.device == "cpu" else self._place
                self._blocks[name] = arrays.upload(data, array.library, place)
            layout = array.shape, array.strides, array.offset
            self._arrays[array] = arrays.view(self._blocks[name], array.dtype, *layout)
        return self._arrays[array]


def _leaf(described: Any) -> Any:
    match described:
        case {"float": str(text)}:
            return float(text)
        case {"complex": str(text)}:
            return complex(text)
        case {"text": length}:
            return "x" * _length(length)
        case {"bytes": length}:
            return np.random.default_rng(0).bytes(_length(length))
        case {"bytearray": length}:
            return bytearray(np.random.default_rng(0).bytes(_length(length)))
        case {"generator": _}:
            return np.random.default_rng(0)
        case {"dtype": str(name)} if name.startswith("torch."):
            if type(dtype := loaded(name.replace(".", ":"))).__name__ == "dtype":
                return dtype
        case {"dtype": str(name)}:
            return np.dtype(name) if name == "bfloat16" else arrays.storage_dtype(name)
        case {"enum": str(name), "member": member} if issubclass(_class(name), enum.Enum):
            return _class(name)[member]
        case {"type": str(name)}:
            if (kind := _class(name)) in _PLAIN_TYPES or issubclass(kind, np.number | np.bool_):
                return kind
            raise ValueError(f"one input was the class {name}, which a file may not choose")
        case {"opaque": str(what)}:
            raise ValueError(f"one input was {what}, which cannot be made up; tune it in Python")
    raise TypeError(described)


def _class(name: str) -> Any:
    if not isinstance(kind := loaded(name), type):
        raise ValueError(f"the inputs hold a {name}: name its module with --sets")
    return kind


def _instance(name: str, fields: dict[str, Any]) -> Any:
    kind = _class(name)
    is_tuple = issubclass(kind, tuple) and hasattr(kind, "_fields")
    if is_tuple:
        labels = list(kind._fields)
    elif dataclasses.is_dataclass(kind):
        labels = [field.name for field in dataclasses.fields(kind)]
    elif attrs.has(kind):
        labels = [field.name for field in attrs.fields(kind)]
    else:
        raise ValueError(f"{name} is no dataclass, attrs class or named tuple")
    if set(labels) != set(fields):
        raise ValueError(f"the fields of {name} have changed since this was recorded")
    if is_tuple:
        return tuple.__new__(kind, [fields[label] for label in labels])
    made = object.__new__(kind)
    for label, value in fields.items():
        object.__setattr__(made, label, value)
    if attrs.has(kind):
        with contextlib.suppress(AttributeError):  # what __init__ sets under `cache_hash`
            object.__setattr__(made, "_attrs_cached_hash", None)
    return made


def _length(length: Any) -> int:
    if type(length) is not int or not 0 <= length <= LONGEST_MADE_UP:
        raise ValueError(f"a length must be from 0 to {LONGEST_MADE_UP:,}, not {length!r:.40}")
    return length


def _elements(kind: str, length: int) -> list[Any]:
    generator = np.random.default_rng(0)
    if kind.startswith(("float", "complex")):
        return list(generator.uniform(-1, 1, length).tolist())
    numbers = generator.permutation(length).tolist()  # each is an index into the list itself
    convert = next((plain for plain in (bool, str) if kind.startswith(plain.__name__)), int)
    return [b"%d" % n for n in numbers] if kind == "bytes" else list(map(convert, numbers))
