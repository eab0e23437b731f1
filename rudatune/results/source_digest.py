"""A digest of all the author's code that a function reaches, which shows an edit to any of it."""

from __future__ import annotations

import contextlib
import enum
import functools
import hashlib
from collections.abc import Callable, Iterator, Mapping
from types import FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np

from rudatune.results.source_text import (
    assigned_in,
    assignments_of,
    files_imported_in,
    globals_in,
    is_installed,
    names_in,
    source_text,
)

LONGEST_TABLE = 256  # a longer container is data, and is not searched for functions
# Where wrappers keep their function: Numba's, functools', and Triton's.
_WRAPPED = ("py_func", "__wrapped__", "_dispatcher", "_defn", "fn")


class SourceDigest(NamedTuple):
    of_code: str  # the functions' text, and the constants of their modules
    with_captures: str  # and the constants in closures, defaults and partials' arguments


def digest(texts: list[str]) -> str:
    return hashlib.sha256("\0".join(texts).encode(errors="surrogatepass")).hexdigest()[:16]


def source_digest(fn: object) -> SourceDigest:
    reach = _Reach(fn)
    texts, captures = reach.texts, reach.captures
    if not reach.packages:  # built in: its name is all that can be seen
        while isinstance(fn, functools.partial):
            fn = fn.func
        texts.add(str(getattr(fn, "__name__", type(fn).__name__)))
    texts |= {text for name, text in reach.constants if name not in reach.assigned}
    captured = {text for name, text in captures if name not in reach.assigned}
    return SourceDigest(digest(sorted(texts)), digest(sorted(texts | captured)))


def captured_numbers(fn: object) -> tuple[Callable[[], Any], ...]:
    """A getter for each number that `fn` itself reads from its closure or its globals."""
    getters: list[Callable[[], Any]] = []
    for function in _outer_functions(fn):
        code, namespace = function.__code__, function.__globals__
        if _package(function) == "rudatune":
            continue
        cells = zip(code.co_freevars, function.__closure__ or (), strict=True)
        found = {name: functools.partial(getattr, cell, "cell_contents") for name, cell in cells}
        found |= {name: functools.partial(namespace.get, name) for name in globals_in(code)}
        for name in sorted(found.keys() - assigned_in(code)):
            with contextlib.suppress(ValueError):  # not assigned yet
                getters += [found[name]] * isinstance(found[name](), int | float | np.number)
    return tuple(getters)


class _Reach:
    """Follows wrappers, and the names that each function uses, through the author's code.

    That is the package of the function itself, and every file that is not installed. This package
    is left out: the operations have a version of their own.
    """

    def __init__(self, root: object) -> None:
        self.texts: set[str] = set()
        self.constants: set[tuple[str, str]] = set()  # each with its name
        self.captures: set[tuple[str, str]] = set()
        self.assigned: set[str] = set()
        self._seen: dict[int, object] = {}
        outer = _outer_functions(root)
        self.packages = {_package(function) for function in outer}
        self.texts |= {source_text(f.__code__, f.__code__.co_filename) for f in outer}
        self._pending = [root]
        while self._pending:
            for layer in _layers(self._pending.pop()):
                if id(layer) not in self._seen:
                    self._seen[id(layer)] = layer
                    self._visit(layer)

    def _visit(self, value: Any) -> None:
        cls: Any = type(value)
        if isinstance(value, FunctionType):
            if self._is_authors(_package(value), value.__code__.co_filename):
                self._visit_function(value)
        elif isinstance(value, functools.partial):
            for name, argument in [*enumerate(value.args), *value.keywords.items()]:
                self._capture(f"argument {name}", argument)
        elif isinstance(value, MethodType):
            self._pending.append(value.__self__)
        elif isinstance(value, type):
            self._visit_class(value)
        elif isinstance(value, tuple | list | dict):
            parts = list(value.values() if isinstance(value, dict) else value)[: LONGEST_TABLE + 1]
            if len(parts) <= LONGEST_TABLE:
                self._pending += [p for p in parts if callable(p) or isinstance(p, tuple)]
        elif not isinstance(value, ModuleType) and _has_editable_methods(cls):
            self._pending += [cls, *filter(callable, _stored(value).values())]

    def _visit_function(self, function: FunctionType) -> None:
        code = function.__code__
        self.texts.add(source_text(code, code.co_filename))
        self.assigned |= assigned_in(code)
        if not is_installed(code.co_filename):
            self.texts.update(files_imported_in(code, function.__globals__.get("__package__")))
        captured = {f"default {n}": value for n, value in enumerate(function.__defaults__ or ())}
        captured |= function.__kwdefaults__ or {}
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # not assigned yet
                captured[name] = cell.cell_contents
        for name, value in captured.items():
            self._capture(name, value)
        modules = [value for value in captured.values() if isinstance(value, ModuleType)]
        self._read_globals(function.__globals__, names_in(code), modules)

    def _read_globals(
        self, namespace: Mapping[str, Any], names: frozenset[str], modules: list[ModuleType]
    ) -> None:
        """Those of the function's module, and of the author's modules that it names."""
        seen: set[ModuleType] = set()
        namespaces = [namespace]
        while namespaces or modules:
            if not namespaces:
                module, stored = modules[-1], vars(modules.pop())
                is_authors = self._is_authors(_package(module), stored.get("__file__") or "")
                namespaces += [stored] * (is_authors and module not in seen)
                seen.add(module)
                continue
            namespace = namespaces.pop()
            filename = namespace.get("__file__") or ""
            for name in names & namespace.keys():
                if isinstance(value := namespace[name], ModuleType):
                    modules.append(value)
                    continue
                self._pending.append(value)
                # An installed package's other globals are mostly flags, which it changes itself.
                if not name.startswith("__") and (name.isupper() or not is_installed(filename)):
                    self.constants |= {
                        (name, text) for text in _global_texts(name, value, filename)
                    }

    def _visit_class(self, cls: type) -> None:
        for base in filter(_has_editable_methods, cls.__mro__):
            for name, member in vars(base).items():
                self._pending.append(_function_of(member))
                if not name.startswith("_") and (text := _constant_text(member)):
                    self.constants.add((name, f"{base.__name__}.{name} = {text}"))

    def _capture(self, name: str, value: object) -> None:
        self._pending.append(value)
        if text := _constant_text(value):
            self.captures.add((name, f"{name} = {text}"))

    def _is_authors(self, package: str, filename: str) -> bool:
        is_editable = bool(filename) and not is_installed(filename)
        return package != "rudatune" and (package in self.packages or is_editable)


def _package(value: Any) -> str:
    name = value.__name__ if isinstance(value, ModuleType) else value.__module__
    return str(name or "").partition(".")[0]


def _stored(value: object) -> Mapping[str, Any]:
    """Only stored attributes are read: a proxy's `__getattr__` may do anything."""
    return object.__getattribute__(value, "__dict__") if type(value).__dictoffset__ else {}


def _function_of(member: object) -> object:
    if isinstance(member, staticmethod | classmethod):
        return member.__func__
    return member.fget if isinstance(member, property) else member


@functools.lru_cache(maxsize=1024)
def _has_editable_methods(cls: Any) -> bool:
    methods = [f for f in map(_function_of, vars(cls).values()) if isinstance(f, FunctionType)]
    files = [method.__code__.co_filename for method in methods]
    is_editable = any(not (is_installed(name) or name.startswith("<")) for name in files)
    return is_editable and _package(cls) != "rudatune"


def _outer_functions(root: object) -> list[FunctionType]:
    """What calling `root` comes to. An adapter of ours stands for the functions it is given."""
    layers = list(_layers(root))
    functions = [each for each in layers if isinstance(each, FunctionType)]
    if {*map(_package, functions)} != {"rudatune"}:
        return functions
    given = [arg for each in layers if isinstance(each, functools.partial) for arg in each.args]
    return [
        f for arg in given for f in _outer_functions(arg) if _package(f) != "rudatune"
    ] or functions


def _layers(value: object) -> Iterator[object]:
    """`value`, and what calling it comes to under each wrapper."""
    for _ in range(32):
        yield value
        if isinstance(value, functools.partial):
            value = value.func
        elif isinstance(value, MethodType):
            value = value.__func__
        elif isinstance(value, type | ModuleType):
            return
        elif inner := [_stored(value)[name] for name in _WRAPPED if name in _stored(value)]:
            value = inner[0]
        elif callable(value) and isinstance(type(value).__call__, FunctionType):
            value = type(value).__call__
        else:
            return


def _constant_text(value: object) -> str | None:
    """`None` unless the value is immutable, and prints alike in every process."""
    if type(value).__name__ == "constexpr":  # Triton's
        value = _stored(value).get("value")
    if isinstance(value, tuple | frozenset):
        parts = [text for text in map(_constant_text, value) if text]
        if len(parts) < len(value):
            return None
        return f"({', '.join(parts if isinstance(value, tuple) else sorted(parts))})"
    if isinstance(value, enum.Enum):
        return value.name
    if isinstance(value, int | float | complex | str | bytes | range | np.generic | np.dtype):
        return hex(value) if type(value) is int else repr(value)
    if isinstance(value, np.ufunc) or (isinstance(value, type) and issubclass(value, np.generic)):
        return value.__name__
    return str(value) if type(value).__name__ == "dtype" else None  # PyTorch's and Triton's


def _global_texts(name: str, value: object, filename: str) -> list[str]:
    """A table or an array may be a cache or a workspace, so its source counts, not its value."""
    if text := _constant_text(value):
        return [f"{name} = {text}"]
    is_table = isinstance(value, tuple | list | dict | set) or hasattr(type(value), "__array__")
    is_options = hasattr(type(value), "__dataclass_fields__")
    return assignments_of(name, filename) if is_table or is_options else []
