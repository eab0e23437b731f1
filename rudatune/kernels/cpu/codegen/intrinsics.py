"""What the Numba loops need beyond Python: raw tables, calls by address and a shared counter."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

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
    """Call the routine at an address with a tuple of whole numbers."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        given = zip(cgutils.unpack_tuple(builder, values[1]), arguments, strict=True)  # type: ignore[no-untyped-call]
        numbers = [context.cast(builder, value, kind, types.int64) for value, kind in given]
        kind = ir.FunctionType(ir.VoidType(), [_I64] * len(numbers))
        builder.call(builder.inttoptr(values[0], kind.as_pointer()), numbers)
        return context.get_dummy_value()

    return types.void(types.int64, arguments), emit


@intrinsic
def fetch_and_increment(typing_context: Any, counter: Any) -> Any:
    """The next number from `counter[0]`. No two threads get the same one."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        array = context.make_array(counter)(context, builder, arguments[0])
        return builder.atomic_rmw("add", array.data, _I64(1), "monotonic")

    return types.int64(counter), emit
