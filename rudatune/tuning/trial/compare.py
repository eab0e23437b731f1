"""The built-in comparison of what two runs returned and wrote."""

from __future__ import annotations

import functools
import math
import numbers
from collections.abc import Iterator, Mapping
from typing import Any

import attrs
import numpy as np
from numpy.typing import NDArray

from rudatune.store.key_format import compares_by_identity
from rudatune.values.spans import Span, bfloat16_values, host_values, is_raw_copyable, span_of
from rudatune.values.trees import children, walk

# The largest error that passes, as a share of the largest value. float32's lets any order of
# summing 65,536 products through, and catches the loss of 32 of them.
TOLERANCES = {
    "float16": 1e-2,
    "bfloat16": 4e-2,
    "float32": 1e-4,
    "complex64": 1e-4,
    "float64": 1e-9,
    "complex128": 1e-9,
    "float128": 1e-9,
}
_SMALLEST_STEP = {"float16": 2.0**-24, "float32": 2.0**-149}
_CHUNK = 1 << 15


@attrs.frozen(eq=False)
class ArrayValue:
    """An array of any library, with its elements on the host."""

    library: str
    dtype_name: str
    values: NDArray[Any]
    span: Span | None  # keeps viewed memory alive; None in a snapshot

    def chunks(self, other: ArrayValue | None = None) -> Iterator[list[NDArray[Any]]]:
        """Pieces small enough for the cache, in a type that NumPy computes in quickly."""
        operands = [self.values] if other is None else [self.values, other.values]
        flags: Any = ["external_loop", "buffered", "zerosize_ok", "refs_ok"]
        for pieces in np.nditer(operands, flags, order="C", buffersize=_CHUNK):
            listed: Any = [pieces] if other is None else pieces
            if self.dtype_name == "bfloat16":
                yield [bfloat16_values(piece) for piece in listed]
            elif self.dtype_name == "float16":
                yield [piece.astype(np.float32) for piece in listed]
            else:
                yield list(listed)

    @functools.cached_property
    def scale(self) -> float:
        """The largest finite magnitude."""
        largest = 0.0
        for (piece,) in self.chunks():
            sizes = np.abs(piece)
            top = sizes.max()
            if not np.isfinite(top):
                top = sizes.max(initial=0, where=np.isfinite(sizes))
            largest = max(largest, float(top))
        return largest

    def is_blank(self) -> bool:
        """Whether it holds nothing but zeros, NaNs and infinities."""
        if self.dtype_name in TOLERANCES:
            return self.scale == 0
        return self.values.dtype.kind in "biu" and not self.values.any()


@attrs.frozen
class Container:
    """What is compared of a container itself. Its parts have paths of their own."""

    kind: str
    length: int


Values = dict[str, Any]  # by path: an ArrayValue, a Container, or any other object


def flatten(root: Any, name: str, stream: int | None) -> Values:
    found: Values = {}
    for path, value, is_container in walk(root, name, _parts):
        if is_container:
            kind = "tuple" if isinstance(value, tuple) else type(value).__name__
            found[path] = Container(kind, len(_parts(value) or ()))
        elif span := span_of(value):
            where = f"{span.adapter.library} on {span.adapter.place(value)}"
            found[path] = ArrayValue(where, span.dtype_name, host_values(span, stream), span)
        else:
            found[path] = value
    return found


def snapshot(values: Values) -> Values:
    """`values` with arrays of its own, which no later run can change."""
    return {
        path: attrs.evolve(value, values=value.values.copy(), span=None)
        if isinstance(value, ArrayValue)
        else value
        for path, value in values.items()
    }


def _parts(value: Any) -> list[tuple[Any, Any]] | None:
    if not isinstance(value, np.ndarray):
        return children(value)
    if isinstance(value, np.ma.MaskedArray):
        return [("mask", np.ma.getmaskarray(value)), ("data", value.filled(0))]
    if value.dtype.names:
        return [(name, value[name]) for name in value.dtype.names]
    return None if is_raw_copyable(value) else [("items", value.tolist())]


def difference(
    got: Values, want: Values, tolerance: float | None, scalar_tolerance: float
) -> str | None:
    """The first way in which `got` is not `want`, or `None`."""
    with np.errstate(all="ignore"):
        for path, wanted in want.items():
            if path not in got:
                return f"{path} is missing"
            if problem := _leaf_difference(got[path], wanted, tolerance, scalar_tolerance):
                return f"{path} {problem}"
    return None


def scalar_tolerance_for(inputs: Mapping[str, Any]) -> float:
    """A Python float does not say what it was computed in, so the coarsest input decides."""
    names = [value.dtype_name for value in inputs.values() if isinstance(value, ArrayValue)]
    return max([TOLERANCES["float64"], *(TOLERANCES.get(name, 0) for name in names)])


def _leaf_difference(
    got: Any, want: Any, tolerance: float | None, scalar_tolerance: float
) -> str | None:
    if got is want:
        return None
    if isinstance(got, ArrayValue) and isinstance(want, ArrayValue):
        return _array_difference(got, want, tolerance)
    if is_number(got) and is_number(want):
        if tolerance is None:
            own = [TOLERANCES.get(str(getattr(side, "dtype", "")), 0) for side in (got, want)]
            exact = isinstance(want, numbers.Integral | np.bool_)
            tolerance = 0 if exact else max(scalar_tolerance, *own)
        if got == want or (got != got and want != want):
            return None
        close = tolerance and abs(complex(got) - complex(want)) <= tolerance * abs(want) < math.inf
        return None if close else f"is {got}, not {want}"
    if type(got) is not type(want) or (isinstance(want, Container) and got != want):
        return f"is {_describe(got)}, not {_describe(want)}"
    return _object_difference(got, want, tolerance, scalar_tolerance)


def is_number(value: Any) -> bool:
    return isinstance(value, int | float | complex | np.number | np.bool_)


def _object_difference(
    got: Any, want: Any, tolerance: float | None, scalar_tolerance: float
) -> str | None:
    if hasattr(want, "__array__") and not isinstance(want, np.generic):
        contents: Any = np.asarray(got), np.asarray(want)
    elif compares_by_identity(want):  # no two are equal, so their attributes decide
        contents = getattr(got, "__dict__", None), getattr(want, "__dict__", None)
    else:
        try:
            return None if got == want else f"is {got!r:.80}, not {want!r:.80}"
        except (TypeError, ValueError, RuntimeError):
            return f"is {_describe(got)}, which only a check given to with_check can compare"
    first, second = (flatten(side, "contents", None) for side in contents)
    problem = difference(first, second, tolerance, scalar_tolerance)
    return problem and f"differs: its {problem}"


def _describe(value: Any) -> str:
    if isinstance(value, ArrayValue):
        return "an array"
    if isinstance(value, Container):
        return f"a {value.kind} of {value.length}"
    return "None" if value is None else f"a {type(value).__name__}"


def _array_difference(got: ArrayValue, want: ArrayValue, tolerance: float | None) -> str | None:
    if got.library != want.library:
        return f"is an array of {got.library}, not of {want.library}"
    if got.values.shape != want.values.shape:
        return f"has shape {got.values.shape}, not {want.values.shape}"
    if got.dtype_name != want.dtype_name:
        return f"has dtype {got.dtype_name}, not {want.dtype_name}"
    is_float = want.dtype_name in TOLERANCES
    allowed = 0.0
    if is_float:
        share = TOLERANCES[want.dtype_name] if tolerance is None else tolerance
        allowed = share and max(share * want.scale, _SMALLEST_STEP.get(want.dtype_name, 0))
    start = 0
    for ours, theirs in got.chunks(want):
        if not (is_float and np.abs(ours - theirs).max() <= allowed):
            agree = (ours == theirs) | ((ours != ours) & (theirs != theirs))
            if is_float:
                agree |= np.abs(ours - theirs) <= allowed
            if not agree.all():
                at = int(agree.argmin())
                index = [int(i) for i in np.unravel_index(start + at, want.values.shape)]
                margin = f" (within {allowed:.3g})" if is_float else ""
                return f"at {index} is {ours[at]!s}, not {theirs[at]!s}{margin}"
        start += ours.size
    return None
