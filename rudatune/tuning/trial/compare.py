"""The built-in comparison of what two runs returned and wrote."""

from __future__ import annotations

import contextlib
import enum
import math
import numbers
from typing import Any

import numpy as np

from rudatune.store.key_format import compares_by_identity
from rudatune.tuning.trial.scale import Scale, scale_of, typical_magnitude
from rudatune.values.contents import PYTHON, ArrayValue, Container, Contents, paired_chunks
from rudatune.values.floats import FLOAT64, format_of
from rudatune.values.kind import Incomparable
from rudatune.values.kinds.containers import Scalars


class Comparison:
    """Compares runs with `want`. `inputs` are those that all of them started from."""

    def __init__(self, want: Contents, inputs: Contents, tolerance: float | None) -> None:
        self._want, self._tolerance = want, tolerance
        floats = [each for each in inputs.values() if isinstance(each, ArrayValue) and each.format]
        # A Python float does not say what it was computed in, so the coarsest input decides.
        formats = [FLOAT64, *(each.format for each in floats if each.format)]
        self._scalar_tolerance = max(each.tolerance for each in formats)
        self._typical_input = min(filter(None, map(typical_magnitude, floats)), default=1.0)
        self._scales: dict[str, Scale] = {}

    def difference(self, got: Contents) -> str | None:
        """The first way in which `got` is not `want`, or `None`. Raises `Incomparable`."""
        settled: tuple[str, ...] = ()  # how the paths begin within an object that is equal
        with np.errstate(all="ignore"):
            for path, want in self._want.items():
                if path.startswith(settled):
                    continue
                if path not in got:
                    return f"{path} is missing"
                if _are_equal_objects(got[path], want):
                    settled = (f"{path}.", f"{path}[")
                elif problem := self._leaf_difference(path, got[path], want):
                    return f"{path} {problem}"
        return None

    def _leaf_difference(self, path: str, got: Any, want: Any) -> str | None:
        if isinstance(want, Incomparable):
            raise Incomparable(f"{path} is {want}")
        if got is want:
            return None
        if isinstance(got, ArrayValue) and isinstance(want, ArrayValue):
            return self._array_difference(path, got, want)
        if is_number(got) and is_number(want):
            return self._number_difference(got, want)
        if type(got) is not type(want) or (isinstance(want, Container) and got != want):
            return f"is {_describe(got)}, not {_describe(want)}"
        if compares_by_identity(want) and not isinstance(want, type | enum.Enum):
            raise Incomparable(f"{path} is {_describe(want)}")
        try:
            if got == want or (got != got and want != want):
                return None
        except (TypeError, ValueError, RuntimeError):
            raise Incomparable(f"{path} is {_describe(want)}") from None
        if isinstance(want, Scalars | tuple) and len(got) == len(want):
            problems = (self._leaf_difference(path, *pair) for pair in zip(got, want, strict=True))
            return next((f"at [{at}] {text}" for at, text in enumerate(problems) if text), None)
        return f"is {got!r:.80}, not {want!r:.80}"

    def _number_difference(self, got: Any, want: Any) -> str | None:
        if got == want or (got != got and want != want):
            return None
        if (tolerance := self._tolerance) is None:
            dtypes = [str(getattr(side, "dtype", "")) for side in (got, want)]
            own = [each.tolerance for each in map(format_of, dtypes) if each]
            is_exact = isinstance(want, numbers.Integral | np.bool_)
            tolerance = 0 if is_exact else max([self._scalar_tolerance, *own])
        close = tolerance and abs(complex(got) - complex(want)) <= tolerance * abs(want) < math.inf
        return None if close else f"is {got}, not {want}"

    def _array_difference(self, path: str, got: ArrayValue, want: ArrayValue) -> str | None:
        if got.library != want.library:
            return f"is an array of {got.library}, not of {want.library}"
        if got.values.shape != want.values.shape:
            return f"has shape {got.values.shape}, not {want.values.shape}"
        if got.dtype_name != want.dtype_name and want.library != PYTHON:
            return f"has dtype {got.dtype_name}, not {want.dtype_name}"
        share = allowed = 0.0
        if (floats := want.format) is not None:
            share = max(floats.tolerance, self._scalar_tolerance * (want.library == PYTHON))
            share = share if self._tolerance is None else self._tolerance
            if share and path not in self._scales:
                self._scales[path] = scale_of(want, self._typical_input)
            allowed = share and max(self._scales[path].allowed_error(share), floats.smallest_step)
        start = 0
        for ours, theirs in paired_chunks(got, want):
            if not (floats and np.abs(ours - theirs).max() <= allowed):
                agree = (ours == theirs) | ((ours != ours) & (theirs != theirs))
                if floats:
                    limits = np.maximum(allowed, share * np.nan_to_num(np.abs(theirs), posinf=0))
                    agree |= np.abs(ours - theirs) <= limits
                if not agree.all():
                    at = int(agree.argmin())
                    index = [int(i) for i in np.unravel_index(start + at, want.values.shape)]
                    margin = f" (within {limits[at]:.3g})" if floats else ""
                    return f"at {index} is {ours[at]!s}, not {theirs[at]!s}{margin}"
            start += ours.size
        return None


def is_number(value: Any) -> bool:
    return isinstance(value, int | float | complex | np.number | np.bool_)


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
