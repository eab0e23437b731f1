"""Emulate CUDA in the children of an emulated program, which puts this folder on PYTHONPATH.

Nothing is imported until the child imports CUDA, so other children start as fast as ever.
"""

import importlib.machinery
import importlib.util
import os
import sys
from pathlib import Path

_VARIABLE = "_RUDATUNE_EMULATOR"
_NEED_THE_DRIVER = ("cuda.bindings", "cuda.core", "cuda.pathfinder", "numba.cuda")
_HERE = Path(__file__).resolve().parent


class _InstallOnImport:
    """An import hook that finds nothing, but installs the emulator before CUDA is imported."""

    def __init__(self, setting: str) -> None:
        self._setting = setting

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        # Numba's own finder answers for `numba.cuda` first, but importing that reaches the others.
        if name not in _NEED_THE_DRIVER or not self._setting:
            return
        setting, self._setting = self._setting, ""
        if "rudatune" not in sys.modules and importlib.util.find_spec("rudatune") is None:
            sys.path.append(str(_HERE.parents[2]))
        from rudatune.emulator.installation import install_inherited

        install_inherited(setting)


def _run_shadowed_sitecustomize() -> None:
    others = [x for x in sys.path if Path(x).resolve() != _HERE]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize", others)
    if spec and spec.loader:
        module = sys.modules["sitecustomize"] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


if __name__ == "sitecustomize":
    if _VARIABLE in os.environ:
        sys.meta_path.insert(0, _InstallOnImport(os.environ[_VARIABLE]))
    _run_shadowed_sitecustomize()
