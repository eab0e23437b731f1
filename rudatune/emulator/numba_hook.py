"""Make the cubins that Numba links carry their PTX, and let it compile under any NumPy."""

import copy
import functools
import importlib.abc
import importlib.util
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from rudatune.emulator.driver.cubin import Cubin
from rudatune.numpy_shim import NEEDS_ROW_STACK, row_stack_defined

_NUMBA_DRIVER = "numba.cuda.cudadrv.driver"

Execute = Callable[[ModuleType], None]


def hook_numba() -> None:
    sys.meta_path.insert(0, _OnImport(NEEDS_ROW_STACK, _execute_with_row_stack))
    module = sys.modules.get(_NUMBA_DRIVER)
    if module is None:
        sys.meta_path.insert(0, _OnImport(_NUMBA_DRIVER, _execute_and_patch))
        return
    _patch(module)
    module.driver.__init__()  # it looked for the library at import, and gave up


class _OnImport(importlib.abc.MetaPathFinder):
    """An import hook that calls `wrapper(execute, module)` in place of executing one module."""

    def __init__(self, name: str, wrapper: Callable[[Execute, ModuleType], None]) -> None:
        self._name, self._wrapper = name, wrapper

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name != self._name:
            return None
        sys.meta_path.remove(self)
        spec = importlib.util.find_spec(name)
        if spec is not None:
            loader: Any = spec.loader
            loader.exec_module = functools.partial(self._wrapper, loader.exec_module)
        return spec


def _execute_with_row_stack(execute: Execute, module: ModuleType) -> None:
    with row_stack_defined():
        execute(module)


def _execute_and_patch(execute: Execute, module: ModuleType) -> None:
    execute(module)
    _patch(module)


def _patch(module: Any) -> None:
    complete = module._Linker.complete

    def complete_with_ptx(linker: Any) -> Any:
        if linker._has_ltoir:
            # CUDA's device library is machine code. The emulator has its own `grid.sync()`.
            sources = copy.copy(linker)
            sources._object_codes = [x for x in linker._object_codes if x.code_type != "library"]
            text = sources.get_linked_ptx()
        else:
            text = b"\n".join(x.code for x in linker._object_codes if x.code_type == "ptx")
        cubin = complete(linker)
        return module.ObjectCode.from_cubin(Cubin(bytes(cubin.code)).with_ptx(text))

    module._Linker.complete = complete_with_ptx
