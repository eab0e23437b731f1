"""From SIMD routines and Numba loops to machine code, through a cache on disk.

Numba's own cache does not notice edits in other files, lies beside the source, and raises when
it is damaged or unwritable. This one is keyed on all the kernels' source, and never raises.
"""

from __future__ import annotations

import functools
import hashlib
import pickle
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, Protocol, TypeVar, cast

import llvmlite
import llvmlite.binding as llvm
import numba
import numpy as np
from numba.core import compiler, serialize
from numba.core.caching import NullCache
from numba.core.compiler_lock import global_compiler_lock

from rudatune.errors import Unsupported
from rudatune.fork_guard import NO_FORK
from rudatune.kernels.code_cache import USER, read_code, source_digest, write_code
from rudatune.kernels.cpu.codegen.intrinsics import unpacker
from rudatune.kernels.cpu.codegen.simd import Code
from rudatune.kernels.cpu.host import Target, native_target
from rudatune.log import log

Function = TypeVar("Function", bound=Callable[..., Any])

# No loop allocates, so none needs Numba's reference counts.
_LOOP_OPTIONS: dict[str, Any] = {"_nrt": False, "error_model": "numpy"}

_routines: dict[Routine, tuple[int, object]] = {}  # the address, and what keeps it valid
_functions: dict[Callable[..., None], Compiled] = {}
_entries: dict[Callable[..., None], Callable[..., None]] = {}  # by loop


class Compiled(NamedTuple):
    """A function compiled by Numba."""

    call: Callable[..., None]  # from Python; it drops the GIL
    address: int  # as a C function
    owner: object  # both die with it


class Routine(Protocol):
    """SIMD code with its compile-time choices made. It is hashable, and its `repr` names it."""

    @property
    def itemsize(self) -> int: ...

    @property
    def lanes(self) -> int: ...

    @property
    def arguments(self) -> int: ...

    def emit(self, code: Code) -> None: ...


def routine_address(routine: Routine, folder: Path | None) -> int:
    """The address of the routine's machine code, valid for the life of the process."""
    if routine not in _routines:
        with NO_FORK, global_compiler_lock:
            if routine not in _routines:
                _routines[routine] = _load(_object_code(routine, folder), _symbol(routine))
    return _routines[routine][0]


def assembly(routine: Routine, target: Target) -> str:
    """The routine as it would run on any processor, not only this one."""
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    machine = _machine(target)
    return str(machine.emit_assembly(_optimized(routine, machine)))


def compiled_part(function: Function) -> Function:
    """Marks a function that compiled loops call."""
    options = {**_LOOP_OPTIONS, "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
    return cast("Function", numba.njit(**options)(function))


def compiled_function(function: Callable[..., None], folder: Path | None) -> Compiled:
    """For a function whose arguments are all whole numbers."""
    if function not in _functions:
        with NO_FORK, global_compiler_lock:
            if function not in _functions:
                _functions[function] = _compile(function, folder)
    return _functions[function]


def compiled_loop(loop: Callable[..., None], fixed: tuple[Any, ...], folder: Path | None) -> int:
    """The address of a C function that calls `loop(*fixed, counter, a, b, bias, out, scratch)`.

    In place of `fixed`, or of other values of the same types, it takes their `packed_words`.
    """
    if loop not in _entries:
        with NO_FORK:
            body, unpack = compiled_part(loop), unpacker(tuple(map(_numba_type, fixed)))

            def entry(at: int, counter: int, a: int, b: int, bias: int, out: int, own: int) -> None:
                body(*unpack(at), counter, a, b, bias, out, own)

            # The name is that of its symbol, and of its file.
            entry.__module__ = loop.__module__
            entry.__name__ = entry.__qualname__ = f"{loop.__name__}_entry"
            _entries.setdefault(loop, entry)
    return compiled_function(_entries[loop], folder).address


def _numba_type(value: Any) -> Any:
    example = value._make([0] * len(value)) if hasattr(value, "_make") else value
    return numba.typeof(example)  # type: ignore[no-untyped-call]


def _compile(function: Callable[..., None], folder: Path | None) -> Compiled:
    if numba.config.DISABLE_JIT:  # type: ignore[attr-defined]
        raise Unsupported("it must be compiled, and NUMBA_DISABLE_JIT is set")
    dispatcher: Any = numba.njit(nogil=True, **_LOOP_OPTIONS)(function)
    dispatcher._cache = _LoopCache(f"{function.__module__}.{function.__name__}", folder)
    signature = (numba.int64,) * function.__code__.co_argcount
    from_python = dispatcher.compile(signature)
    result = dispatcher.overloads[signature]
    address = result.library.get_pointer_to_function(result.fndesc.llvm_cfunc_wrapper_name)
    return Compiled(from_python, address, dispatcher)


class _LoopCache(NullCache):
    """Takes the place of Numba's cache for one compiled loop."""

    def __init__(self, name: str, folder: Path | None) -> None:
        self._name, self._path = name, _path(name, folder, "loop")

    def load_overload(self, sig: object, target_context: Any) -> object:
        stored = read_code(self._path)
        if stored is None:
            log.debug("compiling %s", self._name)
            return None
        target_context.refresh()
        return compiler.CompileResult._rebuild(target_context, *pickle.loads(stored))  # type: ignore[no-untyped-call]

    def save_overload(self, sig: object, cres: Any) -> None:
        write_code(self._path, serialize.dumps(cres._reduce()))  # type: ignore[no-untyped-call]


def _object_code(routine: Routine, folder: Path | None) -> bytes:
    path = _path(repr(routine), folder, "routine")
    code = read_code(path)
    if code is None:
        log.debug("compiling %r", routine)
        machine = _machine(native_target())
        code = machine.emit_object(_optimized(routine, machine))
        write_code(path, code)
    return code


def _optimized(routine: Routine, machine: Any) -> Any:
    code = Code(_symbol(routine), routine.arguments, routine.itemsize, routine.lanes)
    routine.emit(code)
    code.finish()
    code.module.triple, code.module.data_layout = machine.triple, str(machine.target_data)
    module = llvm.parse_assembly(str(code.module))
    module.verify()
    # The routines are unrolled and vectorized as written; more of either would spill.
    options = llvm.create_pipeline_tuning_options(speed_level=1)
    options.loop_unrolling = options.loop_vectorization = options.slp_vectorization = False
    passes = llvm.create_pass_builder(machine, options)
    passes.getModulePassManager().run(module, passes)
    return module


def _load(code: bytes, symbol: str) -> tuple[int, object]:
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _machine(native_target()))
    engine.add_object_file(llvm.ObjectFileRef.from_data(code))
    engine.finalize_object()
    return engine.get_function_address(symbol), engine


def _machine(target: Target) -> Any:
    llvm.initialize_native_asmparser()  # for `Code.opaque`
    return llvm.Target.from_triple(target.triple).create_target_machine(
        cpu=target.cpu, features=target.features, opt=3, jit=True
    )


def _symbol(routine: Routine) -> str:
    return f"rudatune_{type(routine).__name__}"


def _path(name: str, folder: Path | None, kind: str) -> Path | None:
    digest = hashlib.sha256(f"{_toolchain()} {name}".encode()).hexdigest()[:40]
    return folder and folder / f"{digest}.{kind}"


@functools.cache
def _toolchain() -> str:
    versions = numba.__version__, llvmlite.__version__, np.__version__, sys.version
    # Users who share the folder load only their own files, so they must not replace each other's.
    return f"{source_digest()} {versions} {native_target()} {USER}"
