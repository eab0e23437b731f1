"""An operand seen as a matrix, with no copy: the index map that the loops follow.

A row is a pixel of a grid. Its columns are taps, each a run of contiguous channels at some
distance from that pixel. A plain matrix is the case of one axis and one tap.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np


class Axis(NamedTuple):
    """Index `i` under tap `t` lies at position `first + i * scale + t * tap_shift`.

    Positions outside `range(limit)` are padding, and read as zero.
    """

    size: int = 1
    step: int = 0  # in bytes
    taps: int = 1
    tap_step: int = 0  # in bytes
    first: int = 0
    scale: int = 0
    tap_shift: int = 0
    limit: int = 1

    def is_padded(self, span: int = 1) -> bool:
        reach = (self.taps - 1) * self.tap_shift
        last = self.first + (self.size - 1) * self.scale + max(reach, 0) + span - 1
        return self.first + min(reach, 0) < 0 or last >= self.limit


class Matrix(NamedTuple):
    """An index map: the address of each row, and of each tap relative to its row."""

    offset: int  # in bytes, of the first tap of the first row
    group_step: int  # in bytes, to the matrix of the next group or of the next in a batch
    run: int  # elements in a tap
    span: int  # pixels along x that one run covers
    padded: int
    image: Axis
    z: Axis
    y: Axis
    x: Axis

    @property
    def rows(self) -> int:
        return self.image.size * self.z.size * self.y.size * self.x.size

    @property
    def taps(self) -> int:
        return self.z.taps * self.y.taps * self.x.taps

    @property
    def columns(self) -> int:
        return self.taps * self.run


def record_type(fields: Sequence[str], **nested: np.dtype[Any]) -> np.dtype[Any]:
    """How a named tuple of whole numbers, and of the `nested` ones, reaches a compiled loop."""
    return np.dtype([(name, nested.get(name, np.int64)) for name in fields], align=True)


_AXIS = record_type(Axis._fields)
MATRIX = record_type(Matrix._fields, image=_AXIS, z=_AXIS, y=_AXIS, x=_AXIS)


def gathered(
    image: Axis, spatial: Sequence[Axis], run: int, *, offset: int, group_step: int, span: int = 1
) -> Matrix:
    """A matrix over a batch of grids of one to three axes."""
    z, y, x = [Axis()] * (3 - len(spatial)) + list(spatial)
    padded = z.is_padded() or y.is_padded() or x.is_padded(span)
    if not padded and math.prod(axis.taps for axis in spatial) == 1:
        grid = [(axis.size, axis.step) for axis in (image, *spatial)]
        return plain(grid, run, offset=offset, group_step=group_step)
    return Matrix(offset, group_step, run, span, padded, image, z, y, x)


def plain(
    grid: Sequence[tuple[int, int]], columns: int, *, offset: int = 0, group_step: int = 0
) -> Matrix:
    """A matrix whose rows lie on a grid of up to four `(size, step)`, outermost first."""
    axes = [Axis(size, step) for size, step in merge_axes(grid)]
    image, z, y, x = [Axis()] * (4 - len(axes)) + axes
    return Matrix(offset, group_step, columns, 1, False, image, z, y, x)


def merge_axes(grid: Sequence[tuple[int, int]]) -> list[tuple[int, int]]:
    """The same grid in as few axes as its steps allow."""
    merged: list[tuple[int, int]] = []
    for size, step in grid:
        if merged and merged[-1][1] == size * step:
            merged[-1] = (merged[-1][0] * size, step)
        elif size != 1:
            merged.append((size, step))
    return merged
