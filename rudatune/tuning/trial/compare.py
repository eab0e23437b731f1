"""The built-in comparison of what two runs returned and wrote."""

from __future__ import annotations

import contextlib
import enum
import functools
import numbers
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rudatune.store.key_format import compares_by_identity
from rudatune.tuning.trial.allowance import Allowance, typical_magnitude
from rudatune.values.contents import PYTHON, ArrayValue, Container, Contents, paired_chunks
from rudatune.values.floats import FLOAT64, Format, format_of
from rudatune.values.kind import Incomparable
from rudatune.values.kinds.containers import Scalars


class Mismatch(NamedTuple):
    """Where two runs differ. Only `detail` shows the values."""

    path: str
    problem: str
    detail: str
    is_in_values: bool = False  # of numbers, where rounding or a tie might explain it


class Comparison:
    """Compares runs with `want`. `read_inputs` gives what all of them started from."""

    def __init__(
        self, want: Contents, read_inputs: Callable[[], Contents], tolerance: float | None
    ) -> None:
        self.want, self._tolerance = want, tolerance
        self._read_inputs = functools.cache(read_inputs)
        self._allowances: dict[str, Allowance] = {}
        self._moved: list[Contents] = []
        self._is_lenient = False
        self.has_ties = False  # the reference's integers change with a rounding of its inputs

    def difference(self, got: Contents, *, is_lenient: bool = False) -> Mismatch | None:
        """The first way in which `got` is not `want`, or `None`. Raises `Incomparable`.

        What passes only if `is_lenient` is too close to call.
        """
        self._is_lenient = is_lenient
        settled: tuple[str, ...] = ()  # how the paths begin within an object that is equal
        with np.errstate(all="ignore"):
            for path, want in self.want.items():
                if path.startswith(settled):
                    continue
                if path not in got:
                    return _mismatch(path, "is missing")
                if _are_equal_objects(got[path], want):
                    settled = (f"{path}.", f"{path}[")
                elif mismatch := self._leaf_difference(path, got[path], want):
                    return mismatch
        return None

    def allow_for(self, moved: Contents) -> None:
        """`moved` is the reference's answer to inputs that differ by one rounding step."""
        self._moved.append(moved)
        self._allowances.clear()
        for path, want in self.want.items():
            ours, theirs = _as_array(moved.get(path)), _as_array(want)
            if ours and theirs and theirs.format is None:
                self.has_ties |= not np.array_equal(ours.values, theirs.values)

    def _leaf_difference(self, path: str, got: Any, want: Any) -> Mismatch | None:
        if isinstance(want, Incomparable):
            raise Incomparable(f"{path} is {want}")
        if got is want:
            return None
        if isinstance(got, ArrayValue) and isinstance(want, ArrayValue):
            return self._array_difference(path, got, want)
        if is_number(got) and is_number(want):
            return self._number_difference(path, got, want)
        if type(got) is not type(want) or (isinstance(want, Container) and got != want):
            return _mismatch(path, f"is {_describe(got)}, not {_describe(want)}")
        if compares_by_identity(want) and not isinstance(want, type | enum.Enum):
            raise Incomparable(f"{path} is {_describe(want)}")
        try:
            if got == want or (got != got and want != want):
                return None
        except (TypeError, ValueError, RuntimeError):
            raise Incomparable(f"{path} is {_describe(want)}") from None
        if isinstance(want, Scalars | tuple) and len(got) == len(want):
            pairs = enumerate(zip(got, want, strict=True))
            found = (self._leaf_difference(f"{path} at [{at}]", *pair) for at, pair in pairs)
            return next(filter(None, found), None)
        return Mismatch(path, "differs", f"is {got!r:.80}, not {want!r:.80}")

    def _number_difference(self, path: str, got: Any, want: Any) -> Mismatch | None:
        if got == want or (got != got and want != want):
            return None
        if self._tolerance is not None or not isinstance(want, numbers.Integral | np.bool_):
            own = [format_of(str(getattr(side, "dtype", ""))) for side in (got, want)]
            floats = max(filter(None, [self._coarsest_input, *own]))
            ours, theirs = np.array([[got], [want]], complex)
            allowance = self._allowance(
                path, ArrayValue(PYTHON, "complex128", theirs, None), floats
            )
            if allowance.first_excess(ours, theirs, 0, self._is_lenient) is None:
                return None
        return Mismatch(path, "differs", f"is {got}, not {want}", is_in_values=True)

    def _array_difference(self, path: str, got: ArrayValue, want: ArrayValue) -> Mismatch | None:
        if got.library != want.library:
            return _mismatch(path, f"is an array of {got.library}, not of {want.library}")
        if got.values.shape != want.values.shape:
            return _mismatch(path, f"has shape {got.values.shape}, not {want.values.shape}")
        if got.dtype_name != want.dtype_name and want.library != PYTHON:
            return _mismatch(path, f"has dtype {got.dtype_name}, not {want.dtype_name}")
        start, floats = 0, want.format
        if floats and want.library == PYTHON:
            floats = self._coarsest_input
        for ours, theirs in paired_chunks(got, want):
            if floats is None or (ours == theirs).all():
                at = _first_unequal(ours, theirs)
            else:
                allowance = self._allowance(path, want, floats)
                at = allowance.first_excess(ours, theirs, start, self._is_lenient)
            if at is not None:
                index = [int(i) for i in np.unravel_index(start + at, want.values.shape)]
                detail = f"at {index} is {ours[at]!s}, not {theirs[at]!s}"
                return Mismatch(path, f"differs at {index}", detail, is_in_values=True)
            start += ours.size
        return None

    def _allowance(self, path: str, want: ArrayValue, floats: Format) -> Allowance:
        if path not in self._allowances:
            before = self._read_inputs().get(path) if path.startswith("inputs") else None
            moved = (_as_array(each.get(path)) for each in self._moved)
            self._allowances[path] = Allowance(
                want,
                floats,
                self._tolerance,
                before=before if _is_like(before, want) else None,
                moved=[each for each in moved if each and _is_like(each, want)],
                typical_input=lambda inputs=self._read_inputs: _typical(inputs()),  # type: ignore[misc]
            )
        return self._allowances[path]

    @functools.cached_property
    def _coarsest_input(self) -> Format:
        """A Python float does not say what it was computed in, so the inputs decide."""
        return max(
            [FLOAT64, *(each.format for each in _floats_in(self._read_inputs()) if each.format)]
        )


def is_number(value: Any) -> bool:
    return isinstance(value, int | float | complex | np.number | np.bool_)


def _mismatch(path: str, problem: str) -> Mismatch:
    return Mismatch(path, problem, problem)


def _floats_in(contents: Contents) -> list[ArrayValue]:
    return [each for each in contents.values() if isinstance(each, ArrayValue) and each.format]


def _typical(inputs: Contents) -> float:
    return min(filter(None, map(typical_magnitude, _floats_in(inputs))), default=1.0)


def _as_array(value: Any) -> ArrayValue | None:
    if is_number(value):
        values = np.array([value])
        return ArrayValue(PYTHON, str(values.dtype), values, None)
    return value if isinstance(value, ArrayValue) else None


def _is_like(value: Any, want: ArrayValue) -> bool:
    is_floats = isinstance(value, ArrayValue) and value.format is not None
    return is_floats and value.values.shape == want.values.shape


def _first_unequal(ours: NDArray[Any], theirs: NDArray[Any]) -> int | None:
    agree = ours == theirs
    if not agree.all():
        agree |= (ours != ours) & (theirs != theirs)
    return None if agree.all() else int(agree.argmin())


def _are_equal_objects(got: Any, want: Any) -> bool:
    if isinstance(got, Container) and isinstance(want, Container) and want.equatable is not None:
        with contextlib.suppress(Exception):
            return bool(got.name == want.name and (got.equatable == want.equatable) is True)
    return False


def _describe(value: Any) -> str:
    if isinstance(value, ArrayValue):
        return "an array"
    if isinstance(value, Container):
        return f"a {value.name} of {value.length}"
    if isinstance(value, Incomparable):
        return str(value)
    return "None" if value is None else f"a {type(value).__name__}"
