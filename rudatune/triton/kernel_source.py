"""What a kernel's source says about how it can be checked."""

from __future__ import annotations

import ast
import contextlib
import inspect
import textwrap
from collections.abc import Collection, Iterable
from types import ModuleType
from typing import Any

import triton

from rudatune.values.floats import format_of

_PRECISE_DOTS = {"'ieee'", "'tf32x3'", "'bf16x6'", "False"}  # `input_precision` or `allow_tf32`


class KernelSource:
    """The syntax trees of a kernel and of the `triton.jit` functions that it reaches."""

    def __init__(self, function: Any, passed: Iterable[Any]) -> None:
        self._nodes: list[ast.AST] = []
        self._values = list(passed)  # and what its names stand for
        self._seen: set[object] = set()
        self._read(function)
        self._own = self._nodes.copy()
        for value in self._values:  # which grows meanwhile
            if isinstance(value, triton.KernelInterface) and inspect.isfunction(value.fn):
                self._read(value.fn)

    def dot_tolerance(self, dtypes: Collection[str]) -> float | None:
        """That of the operands of `tl.dot`, if they may have fewer bits than the outputs."""
        dots = [n for n in self._nodes if isinstance(n, ast.Call) and _name(n.func) == "dot"]
        names = {*dtypes, *map(_name, self._nodes)} & {"float16", "bfloat16"}
        is_tf32 = triton.knobs.language.fp32_default in (None, "tf32") and any(
            _PRECISE_DOTS.isdisjoint(ast.unparse(k.value) for k in dot.keywords) for dot in dots
        )
        if is_tf32 and "float32" in dtypes:
            names.add("float16")  # which has as many bits
        if not dots or any(dtype.startswith("float8") for dtype in dtypes):
            return None
        return max((each.tolerance for each in map(format_of, names) if each), default=None)

    def makes_pointers(self, tensors: Collection[str]) -> bool:
        """Whether it casts anything to a pointer, other than the pointer of one of `tensors`."""
        assignments = [n for n in self._own if isinstance(n, ast.Assign)]
        pointers = {*tensors} - {_name(target) for n in assignments for target in n.targets}
        types_of_pointers = {f"{name}.{field}" for name in pointers for field in ("dtype", "type")}
        harmless: set[ast.AST] = set()
        for node in self._own:
            if isinstance(node, ast.arg) and node.annotation and node.arg in tensors:
                harmless.update(ast.walk(node.annotation))
            elif isinstance(node, ast.Call) and _name(node.func) in ("to", "cast"):
                if ast.unparse(node.func).rpartition(".")[0] in pointers:
                    harmless.update(ast.walk(node))
                elif not types_of_pointers.isdisjoint(map(ast.unparse, node.args)):
                    return True
        constants = [
            v.value if isinstance(v, triton.language.constexpr) else v for v in self._values
        ]
        return any(isinstance(value, triton.language.pointer_type) for value in constants) or any(
            _name(node) == "pointer_type" and node not in harmless for node in self._nodes
        )

    def _read(self, function: Any) -> None:
        if function in self._seen or (function.__module__ or "").startswith("triton."):
            return
        self._seen.add(function)
        with contextlib.suppress(OSError, SyntaxError):
            nodes = list(ast.walk(ast.parse(textwrap.dedent(inspect.getsource(function)))))
            self._nodes += nodes
            scope = function.__globals__ | dict(inspect.getclosurevars(function).nonlocals)
            self._values += [_value_of(node, scope) for node in nodes]


def _name(node: ast.AST) -> str:
    return node.attr if isinstance(node, ast.Attribute) else getattr(node, "id", "")


def _value_of(node: ast.AST, scope: dict[str, Any]) -> Any:
    if isinstance(node, ast.Attribute):
        owner = _value_of(node.value, scope)
        return vars(owner).get(node.attr) if isinstance(owner, ModuleType) else None
    return scope.get(_name(node))
