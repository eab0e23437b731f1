"""How far each float of a result may lie from the reference's. docs/tuning.md gives the rule."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import attrs
import numpy as np
from numpy.typing import NDArray

from rudatune.values.contents import ArrayValue
from rudatune.values.floats import Format, decode

ROUNDING_STEPS = 32  # of the largest value, which a sum or an FFT spreads over the others
MOVEMENT_FACTOR = 32  # or less, where the tolerance itself is fewer rounding steps
# An error beyond this share of the data's size is no rounding, however far the reference moves.
LARGEST_ROUNDING = 0.04
MARGINAL_FACTOR = 4

# A mask or a sentinel is no result of the arithmetic, and would hide any error in the rest. Values
# count as such when they stand far above both the rest and the inputs, and are few or nearly equal.
GAP_OCTAVES = 7  # with no value in them
FEW = 1 / 16  # of the values that are not zero
NEARLY_EQUAL_OCTAVES = 2
_LOWEST_EXPONENT = -1100
_SAMPLE = 1024


class Scale(NamedTuple):
    magnitude: float  # of the largest value, masks and sentinels aside
    rounding: float = 0.0  # what those may have added to the rest, as in an FFT


@attrs.frozen(eq=False, slots=False)
class Allowance:
    """The allowance of each element of `want`. Its parts are worked out only if they are needed."""

    want: ArrayValue
    floats: Format
    tolerance: float | None  # the author's, which is a share of the largest value
    before: ArrayValue | None  # if it was updated in place
    moved: list[ArrayValue]  # the reference's answers to inputs that differ by a rounding step
    typical_input: Callable[[], float]

    def first_excess(
        self, ours: NDArray[Any], theirs: NDArray[Any], start: int, is_lenient: bool
    ) -> int | None:
        """The first place where `ours` is too far from `theirs`, the piece of `want` at `start`."""
        errors, own = np.abs(ours - theirs), np.abs(theirs)
        own[~np.isfinite(own)] = 0
        share = self.floats.tolerance if self.tolerance is None else self.tolerance
        piece = slice(start, start + ours.size)
        limits = share * own
        if self.tolerance is None and self.before is not None:
            limits = share * self._sizes.values[piece] + 2 * self._step * own
        if (errors <= limits).all():
            return None
        limits = np.maximum(limits, self._least)
        if is_lenient or self.moved:
            largest = LARGEST_ROUNDING * max(self._scale.magnitude, self.typical_input())
            movement = self._movement[piece] if self.moved else 0
            explained = min(MOVEMENT_FACTOR, share / self._step) * movement
            if is_lenient:
                explained = MARGINAL_FACTOR * np.maximum(limits, explained)
                limits = np.maximum(limits, MARGINAL_FACTOR * movement)
            limits = np.maximum(limits, np.minimum(explained, largest))
        agree = errors <= limits
        agree |= (ours == theirs) | ((ours != ours) & (theirs != theirs))
        return None if agree.all() else int(agree.argmin())

    @property
    def _step(self) -> float:
        return float(2.0**-self.floats.fraction_bits)

    @functools.cached_property
    def _sizes(self) -> ArrayValue:
        """Of each value, or of its change if that is smaller: `np.empty` may hold anything."""
        if self.before is None or self.tolerance is not None:
            return self.want
        after = _flat(self.want)
        sizes = np.fmin(np.abs(after - _flat(self.before)), np.abs(after))
        sizes[~np.isfinite(sizes)] = 0
        return ArrayValue(self.want.library, str(sizes.dtype), sizes, None)

    @functools.cached_property
    def _scale(self) -> Scale:
        return scale_of(self._sizes, self.typical_input(), self._step)

    @functools.cached_property
    def _least(self) -> float:
        """What is allowed however small the element is."""
        if self.tolerance == 0:
            return 0.0
        largest, rounding = self._scale
        least = max(rounding, self.floats.smallest_step)
        if self.tolerance is not None:
            return max(least, self.tolerance * largest)
        share, median = self.floats.tolerance, typical_magnitude(self._sizes, largest)
        return max(least, share * median, min(share, ROUNDING_STEPS * self._step) * largest)

    @functools.cached_property
    def _movement(self) -> NDArray[Any]:
        """A few tries may leave an element where it was, so each counts as moving like most."""
        want = _flat(self.want)
        movement: NDArray[Any] = functools.reduce(
            np.fmax, (np.abs(_flat(each) - want) for each in self.moved)
        )
        movement[~np.isfinite(movement)] = 0
        return np.asarray(np.maximum(movement, np.median(movement)))


def _flat(array: ArrayValue) -> NDArray[Any]:
    return decode(array.values.reshape(-1), array.dtype_name)


def typical_magnitude(array: ArrayValue, largest: float = np.inf) -> float:
    """The median of a sample's magnitudes up to `largest`, zeros aside. 0 if there are none."""
    step = array.values.size // _SAMPLE | 1  # odd, so that it is not in step with rows
    sizes = np.abs(decode(np.asarray(array.values.flat[::step]), array.dtype_name))
    sizes = np.sort(sizes[(sizes > 0) & (sizes <= largest) & (sizes < np.inf)])
    return float(sizes[sizes.size // 2]) if sizes.size else 0.0


def scale_of(array: ArrayValue, typical_input: float, step: float) -> Scale:
    scale, huge = Scale(array.largest), typical_input * 2**GAP_OCTAVES
    if scale.magnitude < huge or not np.isfinite(scale.magnitude):
        return scale
    counts = _count_by_octave(array)
    octaves = np.flatnonzero(counts)
    clusters = np.split(octaves, np.flatnonzero(np.diff(octaves) > GAP_OCTAVES) + 1)
    while len(clusters) > 1:
        top = clusters.pop()
        rest = float(np.ldexp(0.999, int(clusters[-1][-1]) + _LOWEST_EXPONENT))
        is_few = counts[top].sum() <= FEW * counts.sum()
        rounding = 2 * step * scale.magnitude
        is_rounding_error = rounding / 2048 <= rest <= 32 * rounding and rest < typical_input / 64
        if (
            scale.magnitude < huge
            or is_rounding_error
            or not (is_few or top[-1] - top[0] < NEARLY_EQUAL_OCTAVES)
        ):
            break
        scale = Scale(rest, rounding if rounding <= rest / 100 else 0.0)
    return scale


def _count_by_octave(array: ArrayValue) -> NDArray[np.intp]:
    counts = np.zeros(-2 * _LOWEST_EXPONENT, np.intp)
    for piece in array.chunks():
        sizes = np.abs(piece)
        exponents = np.frexp(sizes[np.isfinite(sizes) & (sizes > 0)])[1] - _LOWEST_EXPONENT
        counts += np.bincount(exponents.clip(0, counts.size - 1), minlength=counts.size)
    return counts
