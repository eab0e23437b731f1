"""Make the cubins that Numba links carry their PTX. This is the emulator's only patch."""

import importlib.abc
import importlib.util
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from rudatune.emulator.driver.cubin import Cubin

_NUMBA_DRIVER = "numba.cuda.cudadrv.driver"


def hook_numba() -> None:
    module = sys.modules.get(_NUMBA_DRIVER)
    if module is None:
        sys.meta_path.insert(0, _PatchOnImport())
        return
    _patch(module)
    module.driver.__init__()  # it looked for the library at import, and gave up


class _PatchOnImport(importlib.abc.MetaPathFinder):
    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name != _NUMBA_DRIVER:
            return None
        sys.meta_path.remove(self)
        spec = importlib.util.find_spec(name)
        if spec is not None:
            loader: Any = spec.loader
            execute = loader.exec_module

            def execute_and_patch(module: ModuleType) -> None:
                execute(module)
                _patch(module)

            loader.exec_module = execute_and_patch
        return spec


def _patch(module: Any) -> None:
    complete = module._Linker.complete

    def complete_with_ptx(linker: Any) -> Any:
        if linker._has_ltoir:
            text = linker.get_linked_ptx()
        else:
            text = b"\n".join(x.code for x in linker._object_codes if x.code_type == "ptx")
        cubin = complete(linker)
        return module.ObjectCode.from_cubin(Cubin(bytes(cubin.code)).with_ptx(text))

    module._Linker.complete = complete_with_ptx
