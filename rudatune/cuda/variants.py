"""Copies of a kernel with other constants compiled in, which workers can compile for it."""

from __future__ import annotations

import contextlib
import dis
import pickle
from collections.abc import Collection, Mapping
from types import CellType, FunctionType, ModuleType
from typing import Any

from numba import cuda

from rudatune.space import config_label
from rudatune.tuning.processes.pickling import pickle_for_child
from rudatune.tuning.processes.workers import Delivery

UNDEFINED = object()  # the value of a variable that is assigned later, if at all


class Variants:
    """One dispatcher for each setting of the axes in `names`."""

    def __init__(self, kernel: Any, names: Collection[str]) -> None:
        self._kernel, self._names, self._dispatchers = kernel, names, {"": kernel}
        self._keys: set[Any] = set()
        self._latest: tuple[int, Any] = 0, None  # the device, and the types of a call
        self._compiled_by_parent: set[str] | None = None  # in a worker

    def get(self, config: Mapping[str, Any]) -> Any:
        return _like(self._kernel, self._copy_for(config))

    def expect(self, key: Any, arguments: tuple[Any, ...]) -> None:
        """`prepare` is given no arguments, so it compiles for those of the latest new key."""
        if self._names and key not in self._keys:
            self._keys.add(key)
            types = _given_signatures(self._kernel) or [map(self._kernel.typeof_pyval, arguments)]
            self._latest = int(cuda.get_current_device().id), tuple(types[0])

    def prepare(self, key: Any, delivered: Any = None, /, **config: Any) -> Delivery | None:
        """Numba's own cache could not hand a worker's kernel over: its key leaves out globals."""
        dispatcher, (device, types) = self._copy_for(config), self._latest
        if delivered is not None and delivered[0] not in dispatcher.overloads:
            dispatcher.add_overload(pickle.loads(delivered[1]), delivered[0])
        elif self._compiled_by_parent is None:
            with contextlib.suppress(Exception):  # the launch raises it again, and judges it
                dispatcher.compile(types)
        elif dispatcher not in map(self._dispatchers.get, self._compiled_by_parent):
            with cuda.gpus[device]:
                return Delivery((types, pickle_for_child(dispatcher.compile(types))))
        return None

    def __getstate__(self) -> dict[str, Any]:
        made = self._dispatchers.copy()
        done = {label for label in made if self._latest[1] in made[label].overloads}
        return vars(self) | {"_dispatchers": {}, "_keys": set(), "_compiled_by_parent": done}

    def _copy_for(self, config: Mapping[str, Any]) -> Any:
        constants = {name: config[name] for name in config if name in self._names}
        if (label := config_label(constants)) not in self._dispatchers:
            self._dispatchers.setdefault(label, _with_constants(self._kernel, constants))
        return self._dispatchers[label]


def functions_of(kernel: Any) -> list[Any]:
    """The kernel's Python function, and those of all the device functions that it reaches."""
    found = [kernel.py_func]
    for function in found:  # which grows
        for value in variables_of(function).values():
            found += {each.py_func for each in _callees(function, value).values()} - {*found}
    return found


def variables_of(function: Any) -> dict[str, Any]:
    """The globals and closure variables that it reads."""
    codes, scope = [code := function.__code__], function.__builtins__ | function.__globals__
    for each in codes:
        codes += [nested for nested in each.co_consts if hasattr(nested, "co_code")]
    steps = [step for each in codes for step in dis.get_instructions(each)]
    found = {s.argval: scope.get(s.argval, UNDEFINED) for s in steps if s.opname == "LOAD_GLOBAL"}
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        found[name] = UNDEFINED if cell == CellType() else cell.cell_contents
    return found


def _callees(caller: Any, value: Any) -> dict[str, Any]:
    """The device functions that a variable gives: itself as `""`, or a module's by name."""
    named = {"": value}
    if isinstance(value, ModuleType):
        named = {name: vars(value).get(name) for name in caller.__code__.co_names}
    return {name: x for name, x in named.items() if getattr(x, "py_func", caller) != caller}


def _with_constants(kernel: Any, constants: Mapping[str, Any]) -> Any:
    """A copy of a kernel or a device function, with copies of the callees that read a constant."""
    function, changed = kernel.py_func, {}
    for name, value in variables_of(function).items():
        made = {
            attribute: _like(callee, _with_constants(callee, constants))
            for attribute, callee in _callees(function, value).items()
            if any(constants.keys() & variables_of(each) for each in functions_of(callee))
        }
        if name in constants or "" in made:
            changed[name] = constants.get(name, made.get(""))
        elif made:
            changed[name] = ModuleType(value.__name__)
            vars(changed[name]).update(vars(value) | made)
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    closure = tuple(CellType(changed[name]) if name in changed else cell for name, cell in cells)
    scope = function.__globals__ | changed
    copy = FunctionType(function.__code__, scope, None, function.__defaults__, closure)
    options = {name: constants[name] for name in constants.keys() & {"max_registers"}}
    own = getattr(kernel, "targetoptions", {})
    return cuda.jit(copy, **{"device": True} if "nopython" in own else own | options)  # of `njit`


def _like(original: Any, copy: Any) -> Any:
    """Signatures that the author gave convert the arguments, so the copy is held to them too."""
    if _given_signatures(original) and not _given_signatures(copy):
        for each in original.nopython_signatures:
            if copy.targetoptions.get("device"):
                copy.compile_device(each.args, each.return_type)
            else:
                copy.compile(each.args)
        copy.disable_compile()
    return copy


def _given_signatures(kernel: Any) -> Any:
    """Numba has no public way to tell these from the signatures of earlier calls."""
    return () if getattr(kernel, "_can_compile", True) else kernel.signatures
