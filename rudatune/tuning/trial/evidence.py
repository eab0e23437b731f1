"""How much a check on some inputs proves, and whether a later call's inputs would prove more."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from rudatune.results.request import Request
from rudatune.store.record import Doubt, DoubtKind
from rudatune.tuning.trial.compare import is_number
from rudatune.tuning.trial.global_state import leaving_no_trace
from rudatune.values.contents import ArrayValue, Contents, contents_of, paired_chunks
from rudatune.values.spans import Span
from rudatune.values.trees import outer_parts, walk


class Evidence:
    """What the inputs held `before` the reference ran, and what it returned or left `after`."""

    def __init__(self, before: Contents, after: Contents) -> None:
        self._before, self._after = before, after
        self._arrays = {p: each for p, each in before.items() if isinstance(each, ArrayValue)}
        self._written = {p for p in before if p in after and _differs(before[p], after[p])}

    def non_finite_inputs(self) -> list[str]:
        """Not those that the reference overwrote, such as an `out` from `np.empty`."""
        return [
            path
            for path, array in self._arrays.items()
            if not array.is_finite() and (path not in self._written or not self._is_finite(path))
        ]

    def blank_inputs(self) -> list[str]:
        blank = [p for p, array in self._arrays.items() if array.values.size and array.is_blank()]
        return [path for path in blank if path not in self._written] or blank

    def proves_nothing(self, is_an_input: Callable[[Span], bool]) -> bool:
        """Whether a candidate that computes nothing could give the same answer."""
        read = [array for path, array in self._arrays.items() if path not in self._written]
        read = [array for array in read if array.format] or read
        if read and all(array.is_blank() for array in read):
            return True  # a warm-up on zeros, whatever it gives
        for path, value in self._after.items():
            if path in self._before and path not in self._written:
                continue
            if isinstance(value, ArrayValue):
                is_alias = path not in self._before and value.span and is_an_input(value.span)
                if not is_alias and not value.is_blank():
                    return False
            elif is_number(value) and value == value and value != 0:
                return False
        return True

    def _is_finite(self, path: str) -> bool:
        return not isinstance(after := self._after[path], ArrayValue) or after.is_finite()


def inputs_where(request: Request, test: Callable[[ArrayValue], bool]) -> list[str]:
    """The paths of the call's own arrays that pass `test`."""
    known = {id(node.value) for node in walk(request.inputs, "inputs", outer_parts)}
    contents = contents_of(request.inputs, "inputs", request.stream, known)
    return [path for path, each in contents.items() if isinstance(each, ArrayValue) and test(each)]


def has_better_evidence(request: Request, doubt: Doubt) -> bool:
    """Whether one of the inputs that made the stored verdicts doubtful is different now."""
    if doubt.kind is DoubtKind.REFERENCE_RAISED:
        return True  # only a run can tell
    test = is_non_finite if doubt.kind is DoubtKind.NON_FINITE_INPUTS else ArrayValue.is_blank
    with leaving_no_trace():
        return not set(doubt.inputs) <= set(inputs_where(request, test))


def is_non_finite(array: ArrayValue) -> bool:
    return not array.is_finite()


def _differs(before: object, after: object) -> bool:
    if not (isinstance(before, ArrayValue) and isinstance(after, ArrayValue)):
        return is_number(before) != is_number(after) or (is_number(before) and before != after)
    if before.values.shape != after.values.shape or before.dtype_name != after.dtype_name:
        return True
    with np.errstate(all="ignore"):
        return any(
            not ((old == new) | ((old != old) & (new != new))).all()
            for old, new in paired_chunks(before, after)
        )
