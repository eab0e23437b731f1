"""Making a candidate's result as much the caller's own as the reference's is, in its layout."""

from __future__ import annotations

import contextlib
import itertools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from rudatune.devices.arrays import adapter_for
from rudatune.values.kinds.containers import Attributes
from rudatune.values.objects import has_hidden_state
from rudatune.values.registry import kind_of
from rudatune.values.spans import Span, span_of

DEEPEST = 4

# For each array of a result: the order of its copy's axes in memory, or `None` to leave it.
# The last holds for any further arrays.
CopyOrders = tuple[tuple[int, ...] | None, ...]

_ATTRIBUTES = Attributes()


class ResultArray:
    """One array of a result. It does not keep the array alive."""

    def __init__(self, span: Span, is_shared: bool) -> None:
        self.low, self.high, self.library = span.low, span.high, span.adapter.library
        lengths = span.shape
        self.order = tuple(sorted(range(len(lengths)), key=lambda axis: -abs(span.strides[axis])))
        self._strides = [step for step, n in zip(span.strides, lengths, strict=True) if n > 1]
        self._is_dense = not span.has_gaps() and min(self._strides, default=1) > 0
        self._is_writable = not isinstance(span.array, np.ndarray) or span.array.flags.writeable
        self._is_shared, self._owner = is_shared, None
        with contextlib.suppress(TypeError):
            self._owner = weakref.ref(_owner_of(span.array))

    def overlaps(self, other: ResultArray) -> bool:
        return self.low < other.high and other.low < self.high

    def note_dropped(self) -> None:
        """Memory that outlives the result is someone else's too, such as a reused workspace."""
        self._is_shared |= self._owner is not None and self._owner() is not None

    def copy_order(self, want: ResultArray) -> tuple[int, ...] | None:
        """How to copy this so that it can stand for the reference's. `None` if it can already."""
        if want._is_shared or self.low == self.high:
            return None
        is_alike = self._strides == want._strides or not want._is_dense
        is_own = not self._is_shared and (self._is_writable or not want._is_writable)
        return None if is_alike and is_own else want.order


def arrays_of(
    result: Any, inputs: Sequence[Any], is_an_input: Callable[[Span], bool]
) -> dict[str, ResultArray]:
    """By path."""
    found: dict[str, ResultArray] = {}

    def note(path: str, array: Any) -> Any:
        if span := span_of(array):
            is_repeated = any(
                each.low < span.high and span.low < each.high for each in found.values()
            )
            found[path] = ResultArray(span, is_repeated or is_an_input(span))
        return array

    _replace_arrays(result, "result", note, inputs, 0)
    return found


def run_and_copy(fn: Callable[..., Any], orders: CopyOrders, *inputs: Any) -> Any:
    remaining = itertools.chain(orders, itertools.repeat(orders[-1]))
    return _replace_arrays(fn(*inputs), "", lambda _, a: _copy(a, next(remaining)), inputs, 0)


def _replace_arrays(
    value: Any, path: str, replace: Callable[[str, Any], Any], inputs: Sequence[Any], depth: int
) -> Any:
    if adapter_for(value) is not None:
        return replace(path, value)
    kind, cls = kind_of(value), type(value)
    if kind is None and cls.__dictoffset__ and not (callable(value) or has_hidden_state(cls)):
        kind = _ATTRIBUTES
    if kind is None or kind.is_array or depth == DEEPEST or any(value is each for each in inputs):
        return value
    old = kind.parts(value)
    new = [_replace_arrays(part, path + label, replace, inputs, depth + 1) for label, part in old]
    is_changed = any(part is not before for part, (_, before) in zip(new, old, strict=True))
    return kind.build(value, new) if is_changed else value


def _copy(array: Any, order: tuple[int, ...] | None) -> Any:
    if order is None:
        return array
    order = order if len(order) == array.ndim else tuple(range(array.ndim))
    back = sorted(range(len(order)), key=order.__getitem__)
    if hasattr(array, "permute"):
        strides = array.new_empty([array.shape[axis] for axis in order], device="meta").stride()
        return array.new_empty_strided(array.shape, [strides[axis] for axis in back]).copy_(array)
    return array.copy() if back == sorted(back) else array.transpose(order).copy().transpose(back)


def _owner_of(array: Any) -> Any:
    while isinstance(array, np.ndarray) and adapter_for(array.base) is not None:
        array = array.base
    return array.untyped_storage() if hasattr(array, "untyped_storage") else array
