"""Python's own containers, dataclasses and attrs classes."""

from __future__ import annotations

import collections
import copy
import dataclasses
import functools
import itertools
import types
from collections.abc import Collection, Iterable
from typing import Any

import attrs
import numpy as np

from rudatune.values.kind import Kind, MutableContainer, Parts

LONGEST_ITEMWISE = 32  # a longer sequence of scalars is handled as a whole
_NUMBERS = (int, float, complex, np.number, np.bool_)
_SCALARS = (*_NUMBERS, str, bytes, type(None))


class Scalars(tuple[Any, ...]):
    """The items of a long sequence that do not form an array, such as strings."""


class Numbers(np.ndarray[Any, Any]):
    """The items of a long sequence of numbers. They compare as Python's numbers do."""


def _item_types(items: Collection[Any]) -> set[type]:
    """Those of the items, and in place of a tuple or a table's row those of its items."""
    found = set(map(type, items))
    if found == {tuple} or (found == {list} and _is_table(items)):
        return set(map(type, itertools.chain.from_iterable(items)))
    return found


def _is_table(rows: Collection[Any]) -> bool:
    """Whether it is a list whose rows can be copied one by one, since none is there twice."""
    return type(rows) is list and len(set(map(id, rows))) == len(rows)


def _holds_only_scalars(items: Collection[Any]) -> bool:
    is_long = len(items) > LONGEST_ITEMWISE
    return is_long and all(issubclass(each, _SCALARS) for each in _item_types(items))


def _numbered(items: Iterable[Any]) -> Parts:
    return [(f"[{index}]", item) for index, item in enumerate(items)]


class _Sequence(Kind):
    def parts(self, value: Any) -> Parts:
        return [] if _holds_only_scalars(value) else _numbered(value)

    def contents(self, value: Any) -> Parts:
        if not _holds_only_scalars(value):
            return _numbered(value)
        item_types = _item_types(value)
        is_ragged = type(value[0]) in (tuple, list) and len(set(map(len, value))) > 1
        if not is_ragged and all(issubclass(each, _NUMBERS) for each in item_types):
            array = np.array(value)
            is_exact = array.dtype.kind in "biu" or not item_types <= {int, bool}
            if is_exact and not array.dtype.hasobject:
                return [("[:]", array.view(Numbers))]
        return [("[:]", Scalars(map(tuple, value) if type(value[0]) is list else value))]


class _Tuple(_Sequence):
    def is_mutable(self, value: Any) -> bool:
        return False

    def build(self, like: Any, parts: list[Any]) -> Any:
        is_structseq = hasattr(like, "n_sequence_fields")
        return type(like)(parts) if is_structseq else tuple.__new__(type(like), parts)


class _List(_Sequence, MutableContainer):
    def fill(self, container: Any, parts: list[Any]) -> None:
        if not parts and container and type(container[0]) is list:
            container[:] = map(list, container)  # a table of scalars
        for index, part in enumerate(parts):
            container[index] = part


class _Deque(_List):
    def outline(self, value: Any) -> Any:
        return list(value), value.maxlen

    def make_up(self, cls: type, outline: Any) -> Any:
        return collections.deque(*outline)


class _Dict(MutableContainer):
    def parts(self, value: Any) -> Parts:
        return [] if _holds_only_scalars(value.values()) else self._labelled(value)

    def fill(self, container: Any, parts: list[Any]) -> None:
        for key, part in zip(list(container), parts, strict=False):
            container[key] = part

    def contents(self, value: Any) -> Parts:
        if _holds_only_scalars(value.values()) and set(map(type, value)) in ({int}, {str}):
            keys = sorted(value)
            return [(".keys()", keys), (".values()", [value[key] for key in keys])]
        return self._labelled(value)

    def _labelled(self, value: Any) -> Parts:
        return [(f"[{key!r}]", part) for key, part in value.items()]


class _MappingProxy(Kind):
    def is_mutable(self, value: Any) -> bool:
        return False

    def parts(self, value: Any) -> Parts:
        return [(f"[{key!r}]", part) for key, part in value.items()]

    def build(self, like: Any, parts: list[Any]) -> Any:
        return types.MappingProxyType(dict(zip(like, parts, strict=True)))


class _Set(Kind):
    def build(self, like: Any, parts: list[Any]) -> Any:
        return copy.copy(like)

    def contents(self, value: Any) -> Parts:
        return [("", frozenset(value))]


class Attributes(MutableContainer):
    """An object whose attributes are all that there is to it."""

    def names(self, value: Any) -> list[str]:
        return list(vars(value))

    def parts(self, value: Any) -> Parts:
        return [(f".{name}", getattr(value, name)) for name in self.names(value)]

    def fill(self, container: Any, parts: list[Any]) -> None:
        for name, part in zip(self.names(container), parts, strict=False):
            object.__setattr__(container, name, part)

    def outline(self, value: Any) -> Any:
        return vars(value) if type(value) is types.SimpleNamespace else None

    def make_up(self, cls: type, outline: Any) -> Any:
        if cls is not types.SimpleNamespace:
            return super().make_up(cls, outline)
        return types.SimpleNamespace(**outline)


class _Fields(Attributes):
    def is_mutable(self, value: Any) -> bool:
        if dataclasses.is_dataclass(value):
            return not value.__dataclass_params__.frozen  # type: ignore[union-attr]
        return "frozen" not in getattr(type(value).__setattr__, "__name__", "")  # attrs' mark

    def names(self, value: Any) -> list[str]:
        """The fields, and the attributes that methods have added."""
        return list(dict.fromkeys([*self.fields(value), *getattr(value, "__dict__", ())]))

    def fields(self, value: Any) -> list[str]:
        return [name for name in field_names(type(value)) if hasattr(value, name)]  # type: ignore[arg-type]

    def contents(self, value: Any) -> Parts:
        """Which candidate has filled a `cached_property` is no part of its answer."""
        return [
            (label, part)
            for label, part in self.parts(value)
            if not isinstance(getattr(type(value), label[1:], None), functools.cached_property)
        ]


@functools.lru_cache(maxsize=1024)
def field_names(cls: Any) -> list[str]:
    fields = dataclasses.fields(cls) if dataclasses.is_dataclass(cls) else attrs.fields(cls)
    return [field.name for field in fields]


FIELDS = _Fields()
_WRAPPERS = (collections.UserDict, collections.UserList, collections.ChainMap)
_BY_BASE: list[tuple[Any, Kind]] = [
    (tuple, _Tuple()),
    (list, _List()),
    (dict, _Dict()),
    (set, _Set()),
    (collections.deque, _Deque()),
    (types.MappingProxyType, _MappingProxy()),
    ((types.SimpleNamespace, *_WRAPPERS), Attributes()),
]


def kind_of_class(cls: type) -> Kind | None:
    found = next((kind for bases, kind in _BY_BASE if issubclass(cls, bases)), None)
    return found or (FIELDS if dataclasses.is_dataclass(cls) or attrs.has(cls) else None)
