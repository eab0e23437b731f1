"""Reading the text of a function or a module, and the names that it uses."""

from __future__ import annotations

import ast
import contextlib
import dis
import functools
import importlib.util
import linecache
import sysconfig
from collections.abc import Iterator
from pathlib import Path
from types import CodeType

_STANDARD_LIBRARY = sysconfig.get_path("stdlib")
_IMPORT = dis.opmap["IMPORT_NAME"]
_STORE_DEREF = dis.opmap["STORE_DEREF"]
_LOAD_GLOBAL = dis.opmap["LOAD_GLOBAL"]
_GLOBAL_ACCESSES = frozenset([_LOAD_GLOBAL, dis.opmap["STORE_GLOBAL"]])
_STORES = frozenset(dis.opmap[name] for name in ("STORE_GLOBAL", "STORE_DEREF", "STORE_ATTR"))


def is_installed(filename: str) -> bool:
    """Whether a file is Python's own or a package manager's, and so not one that is edited."""
    is_in_a_package = "site-packages" in filename or "dist-packages" in filename
    return is_in_a_package or filename.startswith((_STANDARD_LIBRARY, "<frozen"))


@functools.lru_cache(maxsize=4096)
def assigned_in(code: CodeType) -> frozenset[str]:
    """The globals, captured variables and attributes that it assigns. Those are state."""
    return _operands(code, _STORES)


@functools.lru_cache(maxsize=4096)
def globals_in(code: CodeType) -> frozenset[str]:
    """The globals that it reads or assigns."""
    return _operands(code, _GLOBAL_ACCESSES)


def _operands(code: CodeType, opcodes: frozenset[int]) -> frozenset[str]:
    """The names in these instructions. `dis` would take ten times as long, in a first call."""
    names = set()
    for part in _with_nested(code):
        data, high = part.co_code, 0
        variables = [*dict.fromkeys(part.co_varnames + part.co_cellvars), *part.co_freevars]
        for opcode, low in zip(data[::2], data[1::2], strict=True):
            if opcode in opcodes:
                index = (high | low) >> (opcode == _LOAD_GLOBAL)  # its lowest bit is a flag
                names.add((variables if opcode == _STORE_DEREF else part.co_names)[index])
            high = (high | low) << 8 if opcode == dis.EXTENDED_ARG else 0
    return frozenset(names)


def assignments_of(name: str, filename: str) -> list[str]:
    """The statements at the top level of a file that assign `name`."""
    return _assignments("".join(linecache.getlines(filename))).get(name, [])


@functools.lru_cache(maxsize=64)
def _assignments(text: str) -> dict[str, list[str]]:
    found: dict[str, list[str]] = {}
    with contextlib.suppress(SyntaxError, ValueError):
        for statement in ast.parse(text).body:
            if isinstance(statement, ast.Assign | ast.AnnAssign | ast.AugAssign):
                targets = getattr(statement, "targets", None) or [statement.target]  # type: ignore[union-attr]
                for node in (node for target in targets for node in ast.walk(target)):
                    if isinstance(node, ast.Name):
                        found.setdefault(node.id, []).append(ast.unparse(statement))
    return found


def files_imported_in(code: CodeType, package: str | None) -> Iterator[str]:
    """The text of each module of the author's that a function imports when it runs."""
    for name in _imports_in(code):
        with contextlib.suppress(ImportError, ValueError, AttributeError, OSError):
            name = importlib.util.resolve_name(name, package)
            # The top level comes first, since finding a submodule imports its package.
            specs = map(importlib.util.find_spec, dict.fromkeys([name.partition(".")[0], name]))
            for spec in specs:
                origin = (spec and spec.origin) or ""
                if not origin.endswith(".py") or is_installed(origin):
                    break
                if spec and spec.name == name and not name.startswith("rudatune"):
                    yield Path(origin).read_text(errors="replace")


@functools.lru_cache(maxsize=4096)
def _imports_in(code: CodeType) -> list[str]:
    names = []
    for part in _with_nested(code):
        steps = [*dis.get_instructions(part)] if _IMPORT in part.co_code[::2] else []
        steps = [step for step in steps if step.opname != "EXTENDED_ARG"]
        for level, members, step in zip(steps, steps[1:], steps[2:], strict=False):
            if step.opcode == _IMPORT:
                module = "." * level.argval + step.argval
                joint = "." if step.argval else ""
                names += [module, *(module + joint + member for member in members.argval or ())]
    return names


@functools.lru_cache(maxsize=4096)
def names_in(code: CodeType) -> frozenset[str]:
    return frozenset(name for part in _with_nested(code) for name in part.co_names)


def _with_nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _with_nested(constant)


@functools.lru_cache(maxsize=4096)
def source_text(code: CodeType, filename: str) -> str:
    """Cut out by the code's own positions, which is far quicker than `inspect.getsource`."""
    linecache.checkcache(filename)
    lines = linecache.getlines(filename)
    positions = [
        (first, last, column, end_column)
        for part in _with_nested(code)
        for first, last, column, end_column in set(part.co_positions())
        if first and last and (column is None or end_column)
    ]
    last_line = max((last for _, last, _, _ in positions), default=code.co_firstlineno)
    if not positions or last_line > len(lines):
        return _compiled_text(code)
    own = [line.encode() for line in lines[code.co_firstlineno - 1 : last_line]]
    if code.co_name == "<lambda>" and all(end is not None for _, _, _, end in positions):
        spans = [((first, column or 0), (last, end)) for first, last, column, end in positions]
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
