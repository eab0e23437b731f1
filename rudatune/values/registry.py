"""Finding the kind of a value, and `register_type`, which adds one."""

from __future__ import annotations

import enum
import functools
import importlib
import sys
import types
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

import numpy as np

from rudatune.devices.arrays import adapter_for
from rudatune.tunable import check_callable
from rudatune.values.kind import Kind, Parts
from rudatune.values.kinds import buffers, containers, foreign_arrays

T = TypeVar("T")

IMMUTABLE = (
    *(int, float, complex, str, bytes, type(None), frozenset, range, slice, enum.Enum),
    *(np.generic, np.dtype, type, types.FunctionType, types.BuiltinFunctionType, types.ModuleType),
)
# By the package that defines a class, or one of its bases.
_MODULES = {"scipy": "sparse", "pandas": "pandas_values", "torch": "tensors"} | dict.fromkeys(
    ["jax", "jaxlib"], "jax_values"
)
_registered: dict[type, Kind] = {}


class _Registered(Kind):
    def __init__(self, flatten: Callable[[Any], Any], unflatten: Callable[[Any, Any], Any]) -> None:
        self._flatten, self._unflatten = flatten, unflatten

    def parts(self, value: Any) -> Parts:
        return [(".parts", self.outline(value)[1])]

    def build(self, like: Any, parts: list[Any]) -> Any:
        return self._unflatten(self.outline(like)[0], parts[0])

    def contents(self, value: Any) -> Parts:
        return list(zip([".static", ".parts"], self.outline(value), strict=True))

    def outline(self, value: Any) -> Any:
        flattened = self._flatten(value)
        is_pair = isinstance(flattened, tuple) and len(flattened) == 2
        if not is_pair or not isinstance(flattened[0], tuple | list | dict):
            raise TypeError(
                f"the `flatten` registered for {type(value).__name__} must return (parts, static), "
                "with the parts in a tuple, a list or a dict"
            )
        return flattened[::-1]

    def make_up(self, cls: type, outline: Any) -> Any:
        return self._unflatten(*outline)


def register_type(
    cls: type[T],
    flatten: Callable[[T], tuple[Iterable[Any] | Mapping[Any, Any], Any]],
    unflatten: Callable[[Any, Any], T],
) -> None:
    """Teach the tuner a type, so that it can copy, compare and record its values.

    It also covers subclasses, and replaces what the tuner knew of the type before.

    Args:
        cls: The class.
        flatten: `flatten(value)` returns `(parts, static)`. `parts` is a tuple, a list or a dict of
            the values that hold its data. `static` is the rest, which must be immutable.
        unflatten: `unflatten(static, parts)` builds a value.

    Raises:
        TypeError: `cls` is no class, or one of the functions is not callable.

    Example:
        >>> class Image:
        ...     def __init__(self, pixels, space):
        ...         self.pixels, self.space = pixels, space
        >>> register_type(
        ...     Image,
        ...     lambda image: ([image.pixels], image.space),
        ...     lambda space, parts: Image(parts[0], space),
        ... )
    """
    if not isinstance(cls, type):
        raise TypeError(f"register_type takes a class, not a {type(cls).__name__}")
    check_callable(flatten, "flatten")
    check_callable(unflatten, "unflatten")
    _registered[cls] = _Registered(flatten, unflatten)
    kind_of_class.cache_clear()


def is_registered(kind: Kind | None) -> bool:
    return isinstance(kind, _Registered)


def kind_of(value: Any) -> Kind | None:
    """`None` for a leaf: an immutable value, a plain array, or an object of unknown type."""
    kind = kind_of_class(type(value))  # type: ignore[arg-type]
    if is_registered(kind):
        return kind
    if (torch := sys.modules.get("torch")) is not None and isinstance(value, torch.Tensor):
        return _module("tensors").kind_of_tensor(value)  # type: ignore[no-any-return]
    if kind is not None or isinstance(value, IMMUTABLE):
        return kind
    if isinstance(value, np.ndarray):
        return buffers.OBJECT_ARRAY if value.dtype.hasobject else None
    return None if adapter_for(value) else foreign_arrays.kind_of(value)


@functools.lru_cache(maxsize=4096)
def kind_of_class(cls: type) -> Kind | None:
    for base in cls.__mro__:
        if base in _registered:
            return _registered[base]
    if issubclass(cls, IMMUTABLE):
        return None
    packages = {str(base.__module__).partition(".")[0] for base in cls.__mro__}
    libraries = [_module(_MODULES[package]) for package in packages & _MODULES.keys()]
    kinds = (module.kind_of_class(cls) for module in [*libraries, containers, buffers])
    return next(filter(None, kinds), None)


@functools.cache
def _module(name: str) -> Any:
    return importlib.import_module(f"rudatune.values.kinds.{name}")
