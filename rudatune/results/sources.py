"""Digests of source text, which show that a candidate has been edited."""

from __future__ import annotations

import functools
import hashlib
import linecache
import weakref
from collections.abc import Iterator, Mapping
from types import CodeType, FunctionType, MethodType, ModuleType

import attrs

from rudatune.tunable import AnyTunable, Configured, Family
from rudatune.tunable_set import SetSpec

HEURISTIC = ""  # its place among the members: no candidate can have this name
_MAX_WRAPPERS = 32


@attrs.frozen
class SetSources:
    """The digests of one set. A member is a plain candidate, a space or the heuristic."""

    functions: Mapping[str, str]  # by member: of its function, or of a space's `make`
    members: Mapping[str, str]  # the same, with a space's configurations and the heuristic
    digest: str  # of all the members, in any order

    def of(self, tunable: AnyTunable) -> str:
        if tunable.name not in self.functions and isinstance(tunable.fn, Configured):
            return self.functions[tunable.fn.family.name]
        return self.functions[tunable.name]


_by_spec: weakref.WeakKeyDictionary[SetSpec, SetSources] = weakref.WeakKeyDictionary()


def sources_of(spec: SetSpec) -> SetSources:
    if spec not in _by_spec:
        functions, members = {}, {HEURISTIC: source_digest(spec.heuristic)}
        for name, member in spec.members.items():
            if isinstance(member, Family):
                functions[name] = source_digest(member.make)
                where = source_digest(member.space._where)
                members[name] = _digest([functions[name], where, member.space._outline()])
            else:
                members[name] = functions[name] = source_digest(member.fn)
        whole = _digest([f"{name}:{digest}" for name, digest in sorted(members.items())])
        _by_spec[spec] = SetSources(functions, members, whole)
    return _by_spec[spec]


def source_digest(fn: object) -> str:
    """Covers the function under any wrappers, and those of its own package that it names."""
    pending = list(_unwrap(fn))
    if not pending:  # built in: its name is all that can be seen
        while isinstance(fn, functools.partial):
            fn = fn.func
        return _digest([str(getattr(fn, "__name__", type(fn).__name__))])
    packages = {_package(function.__module__) for function in pending}
    seen, texts = set(pending), set()
    while pending:
        function = pending.pop()
        texts.add(_source_text(function.__code__, function.__code__.co_filename))
        for value in _named_values(function, packages):
            for named in _unwrap(value):
                if named not in seen and _package(named.__module__) in packages:
                    seen.add(named)
                    pending.append(named)
    return _digest(sorted(texts))


def _digest(texts: list[str]) -> str:
    return hashlib.sha256("\0".join(texts).encode(errors="surrogatepass")).hexdigest()[:16]


def _package(module: str | None) -> str:
    return (module or "").partition(".")[0]


def _unwrap(value: object) -> Iterator[FunctionType]:
    """The Python functions that calling `value` comes to, outermost first."""
    for _ in range(_MAX_WRAPPERS):
        if not callable(value) or isinstance(value, type):
            return
        if isinstance(value, functools.partial):
            value = value.func
        elif isinstance(value, MethodType):
            value = value.__func__
        elif isinstance(value, FunctionType):
            yield value
            value = value.__dict__.get("__wrapped__")
        else:
            value = _function_inside(value)


def _function_inside(wrapper: object) -> object:
    # Only stored attributes are read: a proxy's __getattr__ may do anything.
    stored = getattr(wrapper, "__dict__", {})
    for name in ("py_func", "__wrapped__", "_dispatcher", "_defn"):  # Numba's, and functools'
        if callable(inner := stored.get(name)):
            return inner
    call = type(wrapper).__call__
    return call if isinstance(call, FunctionType) else None


def _named_values(function: FunctionType, packages: set[str]) -> Iterator[object]:
    names = names_in(function.__code__)
    values = [function.__globals__[name] for name in names if name in function.__globals__]
    values += [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
    for cell in function.__closure__ or ():
        try:
            values.append(cell.cell_contents)
        except ValueError:  # not assigned yet
            continue
    modules = set()
    while values:
        value = values.pop()
        if not isinstance(value, ModuleType):
            yield value
        elif value not in modules and _package(value.__name__) in packages:
            modules.add(value)
            values += [vars(value)[name] for name in names if name in vars(value)]


@functools.lru_cache(maxsize=4096)
def names_in(code: CodeType) -> frozenset[str]:
    return frozenset(name for part in _with_nested(code) for name in part.co_names)


def _with_nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _with_nested(constant)


@functools.lru_cache(maxsize=4096)
def _source_text(code: CodeType, filename: str) -> str:
    """Cut out by the code's own positions, which is far quicker than `inspect.getsource`."""
    linecache.checkcache(filename)
    lines = [line.encode() for line in linecache.getlines(filename)]
    spans = [
        ((first, column or 0), (last, end_column))
        for part in _with_nested(code)
        for first, last, column, end_column in part.co_positions()
        if first and last and (column is None or end_column)
    ]
    last_line = max((end[0] for _, end in spans), default=code.co_firstlineno)
    if not spans or last_line > len(lines):
        return _compiled_text(code)
    own = lines[code.co_firstlineno - 1 : last_line]
    if code.co_name == "<lambda>" and all(end[1] is not None for _, end in spans):
        # Its neighbours on the same lines are no part of it.
        (body_line, body_column), (_, end) = min(s for s, _ in spans), max(e for _, e in spans)
        own[-1] = own[-1][:end]
        before = own[0][:body_column] if body_line == code.co_firstlineno else own[0]
        own[0] = own[0][max(before.rfind(b"lambda"), 0) :]
    return b"".join(own).decode(errors="replace")


def _compiled_text(code: CodeType) -> str:
    """For code with no file, such as that typed at a prompt."""
    parts = []
    for part in _with_nested(code):
        constants = [
            sorted(map(repr, constant)) if isinstance(constant, frozenset) else constant
            for constant in part.co_consts
            if not isinstance(constant, CodeType)
        ]
        parts.append(repr((part.co_code, part.co_names, constants)))
    return "".join(parts)
