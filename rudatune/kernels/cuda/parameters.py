"""Kernel parameters: named tuples that hold ints on the host and registers in a kernel."""

from __future__ import annotations

import functools
import typing
from collections.abc import Iterator, Sequence
from typing import Annotated, Any, NamedTuple

import numpy as np
from numba.cuda import types

from rudatune.errors import Unsupported
from rudatune.kernels.cuda.tracing import Value, ptx

Int32 = Annotated[Any, "int32"]
Int64 = Annotated[Any, "int64"]


class Divisor(NamedTuple):
    """A number to divide by with a multiplication and a shift: a GPU has no integer divider."""

    value: Int32
    negated: Int32  # makes the remainder one multiply-add
    multiplier: Int32
    shift: Int32


def divisor(value: int) -> Divisor:
    """Exact for every dividend in [0, 2**31), by Granlund and Montgomery's method."""
    shift = 31 + (value - 1).bit_length()
    multiplier = ceil_div(1 << shift, value)  # in [2**31, 2**32), and passed as a signed word
    return Divisor(value, -value, multiplier - 2**32, shift)


def divide(dividend: Value, by: Divisor) -> tuple[Value, Value]:
    """The quotient and the remainder."""
    text = (
        "{ .reg .u64 product; mul.wide.u32 product, $1, $2; shr.u64 product, product, $3; "
        "cvt.u32.u64 $0, product; }"
    )
    (quotient,) = ptx(text, "r", dividend, by.multiplier, by.shift, pure=True)
    return quotient, quotient * by.negated + dividend


def unravel(index: Value, lengths: Sequence[Divisor]) -> list[Value]:
    """Row-major coordinates in the shape `[anything, *lengths]`."""
    coordinates: list[Value] = []
    for length in reversed(lengths):
        index, coordinate = divide(index, length)
        coordinates.insert(0, coordinate)
    return [index, *coordinates]


def ceil_div(dividend: int, by: int) -> int:
    return -(-dividend // by)


def round_up(number: int, multiple: int) -> int:
    return ceil_div(number, multiple) * multiple


def numba_type(annotation: Any, rank: int = 0) -> Any:
    """The type of a parameter. A field annotated `tuple[X, ...]` has `rank` members."""
    if annotation in (Int32, Int64):
        return getattr(types, annotation.__metadata__[0])
    if typing.get_origin(annotation) is tuple:
        return types.UniTuple(numba_type(typing.get_args(annotation)[0], rank), rank)
    members = [numba_type(field, rank) for field in _fields(annotation)]
    return types.BaseTuple.from_types(members, annotation)


def flatten(value: Any, annotation: Any = None) -> Iterator[np.int32 | np.int64]:
    """The scalars of a named tuple, in the order of the kernel's parameters."""
    if annotation == Int64:
        yield np.int64(value)
    elif annotation == Int32:
        if not -(2**31) <= value < 2**31:
            raise Unsupported(f"it indexes in 32 bits, and a size or stride is {value}")
        yield np.int32(value)
    elif typing.get_origin(annotation) is tuple:
        for member in value:
            yield from flatten(member, typing.get_args(annotation)[0])
    else:
        for member, field in zip(value, _fields(value.__class__), strict=True):
            yield from flatten(member, field)


@functools.cache
def _fields(named_tuple: Any) -> list[Any]:
    return list(typing.get_type_hints(named_tuple, include_extras=True).values())
