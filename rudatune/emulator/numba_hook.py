"""Patch Numba so that its cubins carry their PTX, with line information, under any NumPy."""

import copy
import functools
import importlib.abc
import importlib.util
import linecache
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from rudatune.emulator.driver.cubin import Cubin
from rudatune.numpy_shim import NEEDS_ROW_STACK, row_stack_defined

_NUMBA_DRIVER = "numba.cuda.cudadrv.driver"
_LEFT_ALONE = ("numba", "numba_cuda", "rudatune")

Execute = Callable[[ModuleType], None]


def hook_numba() -> None:
    sys.meta_path.insert(0, _OnImport(NEEDS_ROW_STACK, _execute_with_row_stack))
    if _NUMBA_DRIVER in sys.modules:
        sys.modules[_NUMBA_DRIVER].driver.__init__()  # it looked for the library, and gave up
    patches = {
        _NUMBA_DRIVER: _attach_ptx,
        "numba.cuda.dispatcher": _add_line_info,
        "numba.cuda.cudadrv.nvvm": _make_line_info_linkable,
    }
    for name, patch in patches.items():
        if name in sys.modules:
            patch(sys.modules[name])
        else:
            sys.meta_path.insert(0, _OnImport(name, functools.partial(_execute_and_patch, patch)))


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


def _execute_and_patch(patch: Execute, execute: Execute, module: ModuleType) -> None:
    execute(module)
    patch(module)


def _add_line_info(module: Any) -> None:
    """Compile the program's kernels and device functions as if with `lineinfo=True`."""
    initialise = module.CUDADispatcher.__init__

    @functools.wraps(initialise)
    def with_line_info(self: Any, py_func: Any, targetoptions: Any, *args: Any, **kw: Any) -> None:
        # A fault in one of Numba's functions should name its caller's line. Our own kernels must
        # compile exactly as for a GPU, and Numba warns about a function whose source is gone.
        package = (py_func.__module__ or "").partition(".")[0]
        has_source = bool(linecache.getlines(py_func.__code__.co_filename))
        if has_source and package not in _LEFT_ALONE and not targetoptions.get("debug"):
            targetoptions = targetoptions | {"lineinfo": True}
        initialise(self, py_func, targetoptions, *args, **kw)

    module.CUDADispatcher.__init__ = with_line_info


def _make_line_info_linkable(module: Any) -> None:
    """Numba and NVRTC give one LLVM module flag different merge rules, and then cannot be linked.

    That would fail every float16 kernel, since Numba has NVRTC compile its float16 functions.
    """
    prepare, flag = module.llvm_replace, '!"Debug Info Version"'
    module.llvm_replace = lambda ir: prepare(ir).replace(f"i32 2, {flag}", f"i32 1, {flag}")


def _attach_ptx(module: Any) -> None:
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
