"""The key of a tuned function that has no `key=`: one named field per parameter.

It is worked out on every call, so each type's rule is chosen once and kept in `RULES`, and an
array's or an integer's field is remembered rather than computed again.
"""

from __future__ import annotations

import collections
import enum
import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from rudatune.keys import anchor

LARGEST_EXACT = 16
# Beyond these, a value is data rather than an option, and only its type counts.
LONGEST_LIST, LONGEST_TUPLE, LONGEST_STRING, DEEPEST = 16, 32, 256, 3
_MOST_REMEMBERED = 4096

T = TypeVar("T")
Rule = Callable[[Any], Any]


class Array(NamedTuple):
    """An array's field in a default key. `contiguous` is text, since numbers count as sizes."""

    library: str
    dtype: str
    shape: tuple[int, ...]
    contiguous: str | None


@functools.cache
def key_class(fields: tuple[str, ...]) -> Any:
    """A named tuple `Key` with these fields, whose instances pickle."""
    make_class: Any = collections.namedtuple  # mypy wants literal fields
    made = make_class("Key", fields, rename=True)
    made.__reduce__ = lambda key: (_rebuild_key, (fields, tuple(key)))
    return made


def _rebuild_key(fields: tuple[str, ...], values: tuple[Any, ...]) -> Any:
    return key_class(fields)._make(values)


def plain_field_of(value: Any) -> Any:
    """What the default key holds for one argument. It keeps no state, so Dynamo can trace it."""
    return _rule_for(value)(value)


def field_of(value: Any) -> Any:
    """The same, through `RULES`."""
    if (rule := RULES.get(type(value))) is None:
        rule = _rule_for(value)
        rule = _remember(RULES, type(value), _QUICKER.get(rule, rule))
    return rule(value)


def keyword_fields(keywords: dict[str, Any], field: Rule) -> tuple[tuple[str, Any], ...]:
    """The field of `**kwargs`, whatever their order."""
    return tuple([(name, field(keywords[name])) for name in sorted(keywords)])


def _rule_for(value: Any) -> Rule:
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(value, torch.Tensor):
        return _tensor
    if torch is not None and isinstance(value, (torch.dtype, torch.SymInt)):
        return _itself
    if value is None or isinstance(value, (bool, enum.Enum, type, np.dtype)):
        return _itself
    if isinstance(value, np.bool_):
        return bool
    if isinstance(value, (int, np.integer)) and not isinstance(value, np.timedelta64):
        return _integer
    if isinstance(value, str):
        return _string
    if isinstance(value, (tuple, list)):
        return _sequence
    if type(value) in (np.ndarray, np.memmap):
        return _numpy_array
    is_array = hasattr(value, "dtype") or hasattr(type(value), "__array__")
    if is_array and isinstance(getattr(value, "shape", None), tuple):
        return type if isinstance(value, np.generic) else _other_array
    return type


def _itself(value: Any) -> Any:
    return value


def _string(text: str) -> Any:
    return text if len(text) <= LONGEST_STRING else str


def _integer(value: Any) -> int:
    if abs(number := int(value)) <= LARGEST_EXACT:
        return number
    return anchor(number) if number > 0 else -anchor(-number)


def _sequence(values: Sequence[Any], field: Rule = plain_field_of, depth: int = 1) -> Any:
    longest = LONGEST_TUPLE if isinstance(values, tuple) else LONGEST_LIST
    if len(values) > longest or depth > DEEPEST:
        return type(values)
    return tuple(
        [
            _sequence(v, field, depth + 1) if isinstance(v, (tuple, list)) else field(v)
            for v in values
        ]
    )


def _numpy_array(array: Any) -> Array:
    return _array("numpy", array.dtype, array.shape, array.strides, array.itemsize)


def _tensor(tensor: Any) -> Any:
    dtype, layout = (str(each).removeprefix("torch.") for each in (tensor.dtype, tensor.layout))
    if tensor.is_nested:
        return _array("torch.nested", dtype, [tensor.size(0), tensor.numel()], None, 1)
    if not all(isinstance(size, int) for size in tensor.shape):
        return tensor.shape  # rounding symbolic sizes would fix them; the tuner runs this untuned
    if layout != "strided":
        return _array(f"torch.{layout}", dtype, tensor.shape, None, 1)
    return _array("torch", dtype, tensor.shape, tensor.stride(), 1)


def _other_array(array: Any) -> Array:
    """The class counts too: what is right for one sparse format may be wrong for another."""
    kind, dtype = type(array), getattr(array, "dtype", None)
    library = kind.__module__.partition(".")[0]
    if library not in ("cupy", "numba"):
        library += f".{kind.__name__}"
    strides, itemsize = getattr(array, "strides", None), getattr(dtype, "itemsize", 1)
    return _array(library, dtype, array.shape, strides, itemsize)


def _array(library: str, dtype: Any, shape: Any, strides: Any, itemsize: int) -> Array:
    contiguous = None
    if isinstance(strides, tuple) and all(shape):
        axes = [a for a, step in enumerate(strides) if step == itemsize and shape[a] > 1]
        contiguous = f"axis {axes[-1]}" if axes else None
    return Array(library, str(dtype), tuple([anchor(size) for size in shape]), contiguous)


# The rest remembers what the rules gave.


def _remember(table: dict[Any, T], exact: object, value: T) -> T:
    if len(table) >= _MOST_REMEMBERED:
        table.clear()
    table[exact] = value
    return value


class _Integers(dict[Any, int]):
    """A look-up in this costs a third less than one in an `lru_cache`."""

    def __missing__(self, value: Any) -> int:
        return _remember(self, value, _integer(value))


def _remembered_numpy_array(array: Any) -> Any:
    exact = array.shape, array.flags.c_contiguous or array.strides, array.dtype
    try:
        return _arrays[exact]
    except KeyError:
        return _remember(_arrays, exact, _numpy_array(array))


def _remembered_tensor(tensor: Any) -> Any:
    try:
        exact = tensor.shape, tensor.stride(), tensor.dtype, tensor.layout
        return _arrays.get(exact) or _remember(_arrays, exact, _tensor(tensor))
    except (TypeError, RuntimeError):  # its sizes are symbolic, or it has no strides
        return _tensor(tensor)


RULES: dict[type, Rule] = {}
_integers = _Integers()
_arrays: dict[object, Any] = {}
_QUICKER: dict[Rule, Rule] = {
    _integer: _integers.__getitem__,
    _numpy_array: _remembered_numpy_array,
    _tensor: _remembered_tensor,
    _sequence: functools.partial(_sequence, field=field_of),
}
