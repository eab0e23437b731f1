"""What the Numba loops need beyond Python: raw tables, calls by address and atomics."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import extending, types
from numba.core import cgutils

intrinsic: Callable[[Callable[..., Any]], Any] = extending.intrinsic
_I64 = ir.IntType(64)


def _pointer_maker(element: Any) -> Any:
    def typer(typing_context: Any, address: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            return builder.inttoptr(arguments[0], context.get_value_type(signature.return_type))

        return types.CPointer(element)(types.int64), emit  # type: ignore[no-untyped-call]

    return intrinsic(typer)


table_at = _pointer_maker(types.int64)
words_at = _pointer_maker(types.uint32)  # for moving floats of either size


@intrinsic
def call(typing_context: Any, routine: Any, arguments: Any) -> Any:
    """Call the function at an address with a tuple of whole numbers. Gives its result, if any."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        given = zip(cgutils.unpack_tuple(builder, values[1]), arguments, strict=True)  # type: ignore[no-untyped-call]
        numbers = [context.cast(builder, value, kind, types.int64) for value, kind in given]
        kind = ir.FunctionType(_I64, [_I64] * len(numbers))
        return builder.call(builder.inttoptr(values[0], kind.as_pointer()), numbers)

    return types.int64(types.int64, arguments), emit


@intrinsic
def fetch_and_increment(typing_context: Any, address: Any) -> Any:
    """The next number from the counter at `address`. No two threads get the same one."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        counter = builder.inttoptr(arguments[0], _I64.as_pointer())
        return builder.atomic_rmw("add", counter, _I64(1), "monotonic")

    return types.int64(types.int64), emit


@intrinsic
def compare_and_swap(typing_context: Any, address: Any, expected: Any, new: Any) -> Any:
    """Whether the word at `address` was `expected`, and so has become `new`."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        word = builder.inttoptr(arguments[0], _I64.as_pointer())
        return builder.extract_value(builder.cmpxchg(word, *arguments[1:], "seq_cst"), 1)

    return types.boolean(types.int64, types.int64, types.int64), emit


def packed_words(values: tuple[Any, ...]) -> Any:
    """Named tuples of whole numbers, and the address and length of record arrays, end to end."""
    parts = (each if isinstance(each, tuple) else (each.ctypes.data, len(each)) for each in values)
    return np.array([word for part in parts for word in part], np.int64)


def unpacker(kinds: tuple[Any, ...]) -> Any:
    """The intrinsic that reads values of these Numba types from the address of `packed_words`."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        table, indices = builder.inttoptr(arguments[0], _I64.as_pointer()), itertools.count()

        def word() -> Any:
            return builder.load(builder.gep(table, [_I64(next(indices))]))

        def value(kind: Any) -> Any:
            if not isinstance(kind, types.Array):
                return context.make_tuple(builder, kind, [word() for _ in kind])
            array, size = context.make_array(kind)(context, builder), _I64(kind.dtype.size)
            data = builder.inttoptr(word(), array.data.type)
            context.populate_array(
                array, data=data, shape=[word()], strides=[size], itemsize=size, meminfo=None
            )
            return array._getvalue()

        return context.make_tuple(builder, signature.return_type, list(map(value, kinds)))

    def typer(typing_context: Any, address: Any) -> Any:
        return types.Tuple(kinds)(types.int64), emit  # type: ignore[no-untyped-call]

    return intrinsic(typer)
