"""Load a stand-in for `libcuda.so.1` into this process.

NVIDIA's bindings take one symbol from the library, `cuGetProcAddress_v2`, and ask it for the rest.
So the library needs no code: it is an ELF file whose one absolute symbol is the address of a
ctypes callback. Later loads of that name find it already there.
"""

import _thread
import ctypes
import logging
import os
import platform
import struct
import sys
import tempfile
import threading
from collections.abc import Callable

from rudatune.emulator.driver.calls import C_TYPES, CALLS, DriverError, Status, put, put_int
from rudatune.emulator.driver.state import Driver

SONAME = "libcuda.so.1"
MACHINES = {"x86_64": 62, "aarch64": 183}
_NEED_NO_INIT = ("cuInit", "cuDriverGetVersion", "cuGetErrorName", "cuGetErrorString")

logger = logging.getLogger("rudatune.emulator")


def is_loaded() -> bool:
    try:
        ctypes.CDLL(SONAME, mode=os.RTLD_NOLOAD)
    except OSError:
        return False
    return True


def load(driver: Driver) -> None:
    entry_points = _EntryPoints(driver)
    signature = ctypes.c_char_p, ctypes.c_uint64, ctypes.c_int, ctypes.c_uint64, ctypes.c_uint64
    address = _callback(entry_points.look_up, *signature)
    with tempfile.NamedTemporaryFile(suffix=f"-{SONAME}") as file:
        file.write(_shared_object(b"cuGetProcAddress_v2", address))
        file.flush()
        ctypes.CDLL(file.name)


class _EntryPoints:
    """The C function pointers that `cuGetProcAddress` hands out, made when first asked for."""

    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        # cuda-core 0.7 releases its contexts after Python has shut down, when a callback would
        # crash. So that call is a C function that takes nothing and returns 0.
        does_nothing = ctypes.cast(ctypes.CDLL(None).sched_yield, ctypes.c_void_p).value or 0
        self._addresses = {("cuDevicePrimaryCtxRelease", 0): does_nothing}
        self._renew_lock()
        os.register_at_fork(after_in_child=self._renew_lock)

    def _renew_lock(self) -> None:
        # Reentrant, since the garbage collector may free a buffer in the middle of a call.
        self._lock = threading.RLock()

    def look_up(self, symbol: bytes, result: int, version: int, flags: int, found: int) -> int:
        name = symbol.decode()
        since = max((x for x in CALLS.get(name, ()) if x <= version), default=0)
        if (name, since) not in self._addresses:
            function = CALLS.get(name, {}).get(since, _not_modelled)
            types = [C_TYPES[x] for x in function.__annotations__.values() if x in C_TYPES]
            self._addresses[name, since] = _callback(self._guarded(name, function), *types)
        put(result, self._addresses[name, since])
        put_int(found, 0)
        return 0

    def _guarded(self, name: str, function: Callable[..., None]) -> Callable[..., int]:
        """No exception may leave a callback: ctypes would drop it and return garbage."""
        driver, process, is_exiting = self._driver, os.getpid, sys.is_finalizing
        releases = name.endswith(("Destroy", "Free", "FreeAsync", "FreeHost", "Release", "Unload"))

        def entry_point(*arguments: object) -> int:
            if releases and is_exiting():  # this module's names may be gone already
                return 0
            try:
                with self._lock:
                    for counters in driver.counters:
                        counters.driver_calls[name] += 1
                    # As on hardware, a child of `fork` cannot use its parent's driver.
                    if name not in _NEED_NO_INIT and driver.initialised_in != process():
                        return Status.NOT_INITIALIZED
                    function(driver, *arguments)
            except DriverError as error:
                if error.reason:
                    logger.error("emulated %s: %s", name, error.reason)
                return error.status
            except KeyboardInterrupt:
                # Raise it again once the main thread is back out of the callback.
                threading.Timer(0.001, _thread.interrupt_main).start()
                return Status.UNKNOWN
            except BaseException:
                logger.exception("the emulator itself failed in %s", name)
                return Status.UNKNOWN
            return 0

        return entry_point


def _not_modelled(driver: Driver) -> None:
    raise DriverError(Status.NOT_SUPPORTED, "this driver call is not modelled")


def _callback(function: Callable[..., int], *types: type) -> int:
    callback = ctypes.CFUNCTYPE(ctypes.c_int, *types)(function)
    # Never freed: destructors call the driver while Python shuts down.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(callback))
    return ctypes.cast(callback, ctypes.c_void_p).value or 0


def _shared_object(symbol: bytes, address: int) -> bytes:
    strings = b"\0" + SONAME.encode() + b"\0" + symbol + b"\0"
    global_function, absolute = 0x12, 0xFFF1
    symbols = bytes(24) + struct.pack(
        "<IBBHQQ", len(SONAME) + 2, global_function, 0, absolute, address, 0
    )
    hash_table = struct.pack("<6I", 1, 2, 1, 0, 0, 0)  # one bucket, which holds symbol 1

    dynamic_at, dynamic_size = 64 + 3 * 56, 7 * 16
    symbols_at = dynamic_at + dynamic_size
    hash_at = symbols_at + len(symbols)
    strings_at = hash_at + len(hash_table)
    size = strings_at + len(strings)
    dynamic = [
        (14, 1),  # DT_SONAME
        (4, hash_at),  # DT_HASH
        (5, strings_at),  # DT_STRTAB
        (6, symbols_at),  # DT_SYMTAB
        (10, len(strings)),  # DT_STRSZ
        (11, 24),  # DT_SYMENT
        (0, 0),
    ]
    segments = [  # type, offset, size, alignment
        (1, 0, size, 65536),  # PT_LOAD
        (2, dynamic_at, dynamic_size, 8),  # PT_DYNAMIC
        (0x6474E551, 0, 0, 16),  # PT_GNU_STACK, or the loader would want an executable stack
    ]
    shared_object, read_write = 3, 6
    identity = shared_object, MACHINES[platform.machine()], 1  # e_type, e_machine, e_version
    tables = 0, 64, 0, 0, 64, 56, len(segments), 64, 0, 0  # e_entry to e_shstrndx
    header = b"\x7fELF\2\1\1".ljust(16, b"\0") + struct.pack("<HHIQQQI6H", *identity, *tables)
    return b"".join(
        [
            header,
            *(
                struct.pack("<II6Q", kind, read_write, at, at, at, length, length, align)
                for kind, at, length, align in segments
            ),
            *(struct.pack("<QQ", *entry) for entry in dynamic),
            symbols,
            hash_table,
            strings,
        ]
    )
