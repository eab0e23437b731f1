"""The magnitude that an array's errors are measured against.

It is the largest value, because the error of a sum or an FFT follows the size of its terms, and not
that of each result. But a mask or a sentinel is no result of the arithmetic, and would hide any
error in the rest. Values count as such when they stand far above both the rest and the inputs,
and are few or nearly equal.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from rudatune.values.contents import ArrayValue
from rudatune.values.floats import FLOAT64, decode

GAP_OCTAVES = 7  # with no value in them
FEW = 1 / 16  # of the values that are not zero
NEARLY_EQUAL_OCTAVES = 2
_LOWEST_EXPONENT = -1100
_SAMPLE = 1024


class Scale(NamedTuple):
    magnitude: float
    rounding: float = 0.0  # what the huge values may have added to the rest, as in an FFT

    def allowed_error(self, tolerance: float) -> float:
        return max(tolerance * self.magnitude, self.rounding)


def typical_magnitude(array: ArrayValue) -> float:
    """The median of a sample's magnitudes, zeros and infinities aside. 0 if there are none."""
    places = np.linspace(0, array.values.size - 1, min(_SAMPLE, array.values.size)).astype(int)
    sizes = np.abs(decode(np.asarray(array.values.flat[places]), array.dtype_name))
    sizes = np.sort(sizes[np.isfinite(sizes) & (sizes > 0)])
    return float(sizes[sizes.size // 2]) if sizes.size else 0.0


def scale_of(array: ArrayValue, typical_input: float) -> Scale:
    scale, huge = Scale(array.largest), typical_input * 2**GAP_OCTAVES
    if scale.magnitude < huge or not np.isfinite(scale.magnitude):
        return scale
    counts = _count_by_octave(array)
    octaves = np.flatnonzero(counts)
    clusters = np.split(octaves, np.flatnonzero(np.diff(octaves) > GAP_OCTAVES) + 1)
    step = 2.0 ** -(array.format or FLOAT64).fraction_bits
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
