"""Everything that a call can reach: its arguments, and the variables that its reference names."""

from __future__ import annotations

import contextlib
import copy
import functools
import re
import sys
import weakref
from collections.abc import Collection, Iterator
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from rudatune.devices.arrays import adapter_for
from rudatune.results.source_text import assigned_in, globals_in, is_installed, names_in
from rudatune.tunable import Configured
from rudatune.tunable_set import TunableSet
from rudatune.values.kind import Incomparable, Kind, MutableContainer, Parts
from rudatune.values.objects import (
    attributes_of,
    has_hidden_state,
    holds_no_result,
    is_ours,
    pickled_parts,
)
from rudatune.values.registry import IMMUTABLE
from rudatune.values.trees import Node, walk

REFERENCE = "reference"  # how the paths begin of what is reached through the reference

_IMPLICIT_METHODS = re.compile(
    r"forward|__(call|enter|exit|iter|next|[gs]etitem|i[a-z]{2,7})__(?<!init__)"
)


class Reach:
    """One walk through objects and functions. It opens each once.

    The author's functions are followed: those of the reference's package, and of any file that is
    not installed. Of the author's modules and classes, only what those functions name is followed.
    """

    def __init__(self, passed_over: Collection[int] = ()) -> None:
        self._passed_over = passed_over  # the ids of values that it does not look into
        self.names: set[str] = set()  # of the variables and attributes that the functions use
        self.assigns = False  # some function assigns a variable or an attribute
        self.opaque: set[int] = set()  # the ids of values whose state cannot be read
        self.made: set[int] = set()  # and of those that were made only to show another's state
        self._packages: set[str] = set()
        self._kept: list[Parts] = []
        self._opened: dict[int, Any] = {}

    def of_reference(self, fn: object) -> Iterator[Node]:
        """Call this first, since the reference decides which package is the author's."""
        return walk(fn, REFERENCE, self._parts)

    def of(self, value: Any, path: str) -> Iterator[Node]:
        return walk(value, path, self._parts)

    def of_methods(self, value: Any, path: str) -> Iterator[Node]:
        """For a value that is copied: what its class leads to."""
        for label, cls in self._class_of(value):
            yield from self.of(cls, path + label)

    def continued(self, passed_over: Collection[int]) -> Reach:
        """A copy that goes on from here."""
        other = Reach()
        vars(other).update({name: copy.copy(value) for name, value in vars(self).items()})
        other._passed_over = passed_over
        return other

    def is_named(self, path: str) -> bool:
        """Whether the functions name each attribute of an author's object on the way to a value."""
        attributes = re.findall(r"\.(?!__)(\w+)", re.sub(r"\[.*?\]", "", path))
        return self.names.issuperset(attributes)

    def _parts(self, value: Any, kind: Kind | None) -> Parts | None:
        if isinstance(value, str | int | float | None) or id(value) in self._opened:
            return None
        if id(value) in self._passed_over:
            return None
        self._opened[id(value)] = value
        if isinstance(value, FunctionType):
            return self._variables(value)
        if (inner := _wrapped(value)) is not None:
            return inner
        if isinstance(value, type):
            return self._members(value)
        if is_ours(type(value)):
            return None
        if kind is not None:
            return self._parts_by_kind(value, kind)
        if isinstance(value, IMMUTABLE) or holds_no_result(type(value)) or adapter_for(value):
            return None
        return self._state(value)

    def _parts_by_kind(self, value: Any, kind: Kind) -> Parts | None:
        if isinstance(kind, MutableContainer) or isinstance(value, tuple):
            parts = kind.parts(value)
            if id(value) in self.made or isinstance(value, np.ndarray):
                self._note_made(parts)
            return [*parts, *self._class_of(value)] if parts else parts
        try:
            return self._note_made(kind.contents(value))
        except Incomparable:
            # Such a tensor is a lazy module's, or keeps its data in its own way.
            if not isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ())):
                self.opaque.add(id(value))
            return None

    def _state(self, value: Any) -> Parts:
        its_class = self._class_of(value)
        # Another library's code may use any attribute, so `is_named` is not to look at these.
        label = (
            ".{}" if its_class or hasattr(type(value), "named_parameters") else ".__dict__[{!r}]"
        )
        parts = [(label.format(name), part) for name, part in attributes_of(value).items()]
        if has_hidden_state(type(value)):
            if (pickled := pickled_parts(value)) is not None:
                parts += self._note_made([(".__reduce__()", [part for _, part in pickled])])
            elif not callable(value) or hasattr(type(value), "close"):
                self.opaque.add(id(value))
        return [*parts, *its_class]

    def _note_made(self, parts: Parts) -> Parts:
        self.made.update(id(part) for _, part in parts)
        self._kept.append(parts)  # so that no other value takes one of those ids
        return parts

    def _class_of(self, value: Any) -> Parts:
        return [(".__class__", type(value))] if self._is_authors(type(value).__module__) else []

    def _members(self, cls: type) -> Parts:
        """Its named attributes, and those that they name in turn."""
        bases = [base for base in cls.__mro__ if self._is_authors(base.__module__)]
        members = {name: each for base in reversed(bases) for name, each in vars(base).items()}
        pending = [n for n in members if n in self.names or _IMPLICIT_METHODS.fullmatch(n)]
        found: dict[str, Any] = {}
        while pending:
            member = members[name := pending.pop()]
            if isinstance(member, staticmethod | classmethod | property):
                member = member.fget if isinstance(member, property) else member.__func__
            if isinstance(member, FunctionType):
                pending += (names_in(member.__code__) & members.keys()) - {*found, *pending, name}
            elif name.startswith("__") or hasattr(type(member), "__set__"):
                continue
            found[name] = member
        return [(f".{name}", found[name]) for name in sorted(found)]

    def _variables(self, function: FunctionType) -> Parts | None:
        code, namespace = function.__code__, function.__globals__
        package = str(function.__module__).partition(".")[0]
        if package == "rudatune":
            return None
        if not self._packages:
            self._packages.add(package)
        if not self._is_authors(function.__module__):
            return _wrapped_function(function)
        self.names |= (names := names_in(code))
        self.assigns |= not assigned_in(code).isdisjoint([*names, *code.co_freevars])
        used = sorted(globals_in(code) & namespace.keys())
        parts = [(f".__globals__[{name!r}]", namespace[name]) for name in used]
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # not assigned yet
                parts.append((f".__closure__[{name!r}]", cell.cell_contents))
        modules: set[ModuleType] = set()
        for label, module in parts:  # which grows, so that submodules are read too
            is_new_module = isinstance(module, ModuleType) and module not in modules
            if is_new_module and self._is_authors(module.__name__):
                modules.add(module)
                stored = vars(module)
                parts += [(f"{label}.{n}", stored[n]) for n in sorted(names & stored.keys())]
        defaults = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
        # The decorator passes defaults as arguments, so only a set's reference shares them.
        parts += [(".__defaults__", each) for each in defaults if isinstance(each, list | dict)]
        return [*parts, *((f".{name}", each) for name, each in vars(function).items())]

    def _is_authors(self, module_name: str) -> bool:
        package = str(module_name).partition(".")[0]
        if package == "rudatune" or package in sys.stdlib_module_names:
            return False
        filename = getattr(sys.modules.get(module_name), "__file__", None) or ""
        return package in self._packages or not is_installed(filename)


def is_a_wrapper(value: object) -> bool:
    return _wrapped(value) is not None


def _wrapped(value: Any) -> Parts | None:
    """What calling or following `value` comes to, or `None` if it wraps nothing."""
    if isinstance(value, functools.partial):
        arguments = [*enumerate(value.args), *value.keywords.items()]
        return [("", value.func), *((f".__args__[{n!r}]", each) for n, each in arguments)]
    if isinstance(value, MethodType):
        return [("", value.__func__), (".__self__", value.__self__)]
    if isinstance(value, BuiltinFunctionType):
        return [(".__self__", value.__self__)]
    if isinstance(value, weakref.ref):
        return [("()", value())]
    if isinstance(value, Configured):
        with contextlib.suppress(Exception):  # which its trial will meet again
            return [("", value.family.function(value.position))]
        return []
    if isinstance(value, TunableSet):
        return [(".__reference__", each.fn) for each, _ in zip(value._spec, [0], strict=False)]
    if isinstance(value, np.ufunc):
        return []
    if not callable(value):
        return None
    is_foreign = holds_no_result(type(value)) or type(value).__module__ == "functools"
    # Such as the dispatchers in front of NumPy's and SciPy's functions.
    is_compiled = not isinstance(type(value).__call__, FunctionType) and not isinstance(value, type)
    inner = _wrapped_function(value) if is_foreign or is_compiled else []
    return inner if inner or is_foreign else None


def _wrapped_function(wrapper: Any) -> Parts:
    inner = getattr(wrapper, "__dict__", {}).get("__wrapped__")
    return [] if inner is None else [("", inner)]
