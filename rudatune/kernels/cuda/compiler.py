"""From a kernel variant to its cubin, with no driver, through a cache on disk."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import logging
import re
from collections.abc import Callable, Hashable, Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple, Protocol

import numba
import numba_cuda  # type: ignore[import-untyped]
from cuda.bindings import nvjitlink
from numba import cuda
from numba.cuda import dispatcher
from numba.cuda.core.compiler_lock import global_compiler_lock

from rudatune.devices.cuda.versions import nvvm_version
from rudatune.kernels.code_cache import read_code, source_digest, write_code
from rudatune.kernels.cuda.elements import Element
from rudatune.kernels.cuda.parameters import Int64, numba_type
from rudatune.kernels.cuda.tracing import TENSOR_MAP
from rudatune.numpy_shim import import_numba_array_support

_log = logging.getLogger("rudatune")


class KernelSource(NamedTuple):
    """A kernel's Python function and parameter types, ready to compile."""

    name: str
    function: Callable[..., None]
    addresses: int  # the parameters are tensor maps, then addresses, then named tuples
    structs: tuple[type, ...]
    rank: int  # the length of the named tuples' per-axis fields
    tensor_maps: int = 0
    resident_blocks: int = 1  # per multiprocessor; more of them leave a thread fewer registers
    arch_specific: bool = False  # whether it needs a target such as sm_90a


class Variant(Hashable, Protocol):
    """A kernel with its compile-time choices made. Its `repr` names it."""

    @property
    def element(self) -> Element: ...

    @property
    def threads(self) -> int: ...

    @property
    def shared_bytes(self) -> int: ...

    def source(self) -> KernelSource: ...


class Cubin(NamedTuple):
    """Machine code, and the name of the kernel in it."""

    entry: str
    image: bytes


@functools.lru_cache(maxsize=64)  # spares a second compile where the folder cannot be written
def cached_cubin(variant: Variant, folder: Path) -> Cubin:
    """The variant's cubin, compiled only if `folder` holds no intact copy."""
    name = hashlib.sha256(f"{_toolchain()} {variant!r}".encode()).hexdigest()[:40]
    path = folder / f"{name}.cubin"
    if (stored := read_code(path)) is not None:
        entry, _, image = stored.partition(b"\n")
        return Cubin(entry.decode(), image)
    cubin = compile_cubin(variant)
    write_code(path, cubin.entry.encode() + b"\n" + cubin.image)
    return cubin


def compile_cubin(variant: Variant) -> Cubin:
    _log.debug("compiling %r", variant)
    text = compile_ptx(variant)
    return Cubin(_entry(text), assemble(text))


def compile_ptx(variant: Variant) -> str:
    capability = divmod(variant.element.arch, 10)
    with global_compiler_lock, _fake_current_device(capability):
        import_numba_array_support()
        source = variant.source()
        pointers = [TENSOR_MAP] * source.tensor_maps + [numba_type(Int64)] * source.addresses
        text, _ = cuda.compile_ptx(
            source.function,
            (*pointers, *(numba_type(struct, source.rank) for struct in source.structs)),
            cc=capability,
            launch_bounds=(variant.threads, source.resident_blocks),
        )
    if source.arch_specific:
        text = re.sub(r"\.target sm_\d+\b", r"\g<0>a", text)
    # Numba mangles every parameter's type into the name, which is then too long for a profiler.
    return str(text).replace(_entry(text), f"rudatune_{source.name}")


def _entry(text: str) -> str:
    return str(re.findall(r"\.entry\s+([\w$]+)", text)[0])


def assemble(text: str) -> bytes:
    """PTX to machine code. `-lineinfo` changes no instruction, and embeds the emulator's PTX."""
    target = re.findall(r"\.target (sm_\w+)", text)[0]
    options = [f"-arch={target}", "-lineinfo", "-no-cache"]
    linker = nvjitlink.create(len(options), options)
    try:
        data = text.encode()
        try:
            nvjitlink.add_data(linker, nvjitlink.InputType.PTX, data, len(data), "kernel.ptx")
            nvjitlink.complete(linker)
        except nvjitlink.nvJitLinkError as error:
            log = bytearray(nvjitlink.get_error_log_size(linker))
            nvjitlink.get_error_log(linker, log)
            raise RuntimeError(log.decode(errors="replace").strip("\0\n")) from error
        image = bytearray(nvjitlink.get_linked_cubin_size(linker))
        nvjitlink.get_linked_cubin(linker, image)
        return bytes(image)
    finally:
        nvjitlink.destroy(linker)


@contextlib.contextmanager
def _fake_current_device(capability: tuple[int, int]) -> Iterator[None]:
    """Numba asks the driver what to compile device functions for, whatever `cc` says.

    Every Numba CUDA compile holds the compiler lock, so no other compile sees the fake device.
    """
    real = dispatcher.get_current_device
    dispatcher.get_current_device = lambda: SimpleNamespace(compute_capability=capability)
    try:
        yield
    finally:
        dispatcher.get_current_device = real


@functools.cache
def _toolchain() -> str:
    """Changes with the compilers, and with any edit to the kernels."""
    versions = numba.__version__, numba_cuda.__version__, nvvm_version(), nvjitlink.version()
    return f"{source_digest()} {versions}"
