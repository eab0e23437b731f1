"""How a Python function becomes a driver call.

A call is named as in `cuda.h`. It takes the driver and then the C arguments, as far as it needs
them; their annotations give the C types. It returns nothing, or raises `DriverError`.
"""

import ctypes
import enum
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from rudatune.emulator.ptx.formats import Array

Pointer = int
Size = int  # also any other 64-bit number
Int = int
Unsigned = int
Text = bytes

C_TYPES: dict[str, Any] = {
    "Pointer": ctypes.c_uint64,
    "Size": ctypes.c_uint64,
    "Int": ctypes.c_int,
    "Unsigned": ctypes.c_uint,
    "Text": ctypes.c_char_p,
}

Handler = TypeVar("Handler", bound=Callable[..., None])
CALLS: dict[str, dict[int, Callable[..., None]]] = {}  # name: {first CUDA version: function}


class Status(enum.IntEnum):
    """`CUresult`, without its prefix."""

    INVALID_VALUE = 1
    OUT_OF_MEMORY = 2
    NOT_INITIALIZED = 3
    INVALID_DEVICE = 101
    INVALID_IMAGE = 200
    INVALID_CONTEXT = 201
    NO_BINARY_FOR_GPU = 209
    INVALID_PTX = 218
    FILE_NOT_FOUND = 301
    INVALID_HANDLE = 400
    ILLEGAL_STATE = 401
    NOT_FOUND = 500
    ILLEGAL_ADDRESS = 700
    LAUNCH_OUT_OF_RESOURCES = 701
    LAUNCH_TIMEOUT = 702
    PEER_ACCESS_ALREADY_ENABLED = 704
    HOST_MEMORY_ALREADY_REGISTERED = 712
    HOST_MEMORY_NOT_REGISTERED = 713
    ILLEGAL_INSTRUCTION = 715
    MISALIGNED_ADDRESS = 716
    LAUNCH_FAILED = 719
    COOPERATIVE_LAUNCH_TOO_LARGE = 720
    NOT_SUPPORTED = 801
    STREAM_CAPTURE_UNSUPPORTED = 900
    STREAM_CAPTURE_INVALIDATED = 901
    STREAM_CAPTURE_MERGE = 902
    STREAM_CAPTURE_UNMATCHED = 903
    STREAM_CAPTURE_ISOLATION = 905
    STREAM_CAPTURE_IMPLICIT = 906
    CAPTURED_EVENT = 907
    STREAM_CAPTURE_WRONG_THREAD = 908
    UNKNOWN = 999


class DriverError(Exception):
    """The C interface has room only for the status, so a `reason` goes to the log."""

    def __init__(self, status: Status, reason: str = "") -> None:
        super().__init__(status, reason)
        self.status = status
        self.reason = reason


def call(*names: str, since: int = 0) -> Callable[[Handler], Handler]:
    """Register a call. `since` is the CUDA version from which a name means this signature."""

    def register(function: Handler) -> Handler:
        for name in names:
            CALLS.setdefault(name, {})[since] = function
        return function

    return register


def require(condition: object, reason: str = "", status: Status = Status.INVALID_VALUE) -> None:
    if not condition:
        raise DriverError(status, reason)


def put(pointer: Pointer, value: float, ctype: Any = ctypes.c_uint64) -> None:
    """Write a result, unless the caller passed NULL for it."""
    if pointer:
        ctype.from_address(pointer).value = value


def put_int(pointer: Pointer, value: int) -> None:
    put(pointer, value, ctypes.c_int)


def host_bytes(pointer: Pointer, size: int) -> Array:
    return np.frombuffer(memoryview((ctypes.c_uint8 * size).from_address(pointer)), np.uint8)


def get_array(pointer: Pointer, count: int, ctype: Any = ctypes.c_uint64) -> tuple[int, ...]:
    require(pointer or not count, "an array argument is NULL")
    return tuple((ctype * count).from_address(pointer)) if count else ()
