"""The form in which the CPU kernels keep packed weights: `[group][panel][k][width]`.

It is the order in which a register tile reads them. Columns past the end of the last panel are 0.
"""

from __future__ import annotations

from typing import NamedTuple

from rudatune.kernels.cpu.host import Kernel, ceil_div, round_up
from rudatune.kernels.cpu.views import Array, aligned_empty, float_type, store_rounded, widened


class Panels(NamedTuple):
    """Of `groups` matrices with `depth` rows, which run along `k`, and `columns` columns."""

    groups: int
    columns: int
    depth: int
    width: int
    itemsize: int
    k_is_outer: bool = False  # in the plain weights: so for a matrix, and not for filters

    @property
    def per_group(self) -> int:
        return ceil_div(self.columns, self.width)

    @property
    def row_step(self) -> int:
        return self.width * self.itemsize

    @property
    def panel_step(self) -> int:
        return self.depth * self.row_step

    @property
    def group_step(self) -> int:
        return self.per_group * self.panel_step

    def pack(self, plain: Array) -> Array:
        dtype = float_type(self.itemsize)
        packed = aligned_empty((self.groups, self.per_group, self.depth, self.width), dtype)
        packed[:, -1] = 0
        for part, panel in self._pairs(plain, packed):
            panel[...] = part if part.itemsize >= 4 else widened(part, dtype)
        return packed

    def unpack(self, packed: Array, plain: Array) -> None:
        for part, panel in self._pairs(plain, packed):
            store_rounded(part, panel.copy())

    def _pairs(self, plain: Array, packed: Array) -> list[tuple[Array, Array]]:
        """Each panel's elements as `[group, k, column]`, in the plain weights and in the packed."""
        if self.k_is_outer:
            matrices = plain.reshape(self.groups, self.depth, self.columns)
        else:
            matrices = plain.reshape(self.groups, self.columns, self.depth).swapaxes(1, 2)
        parts = (matrices[..., at : at + self.width] for at in range(0, self.columns, self.width))
        return [(part, packed[:, at, :, : part.shape[-1]]) for at, part in enumerate(parts)]


def panel_width(columns: int, tile_width: int, lanes: int) -> int:
    """That of the tile, unless the only panel would be mostly padding."""
    return min(tile_width, round_up(columns, lanes))


def reading(panels: Panels | None, kernel: Kernel) -> Kernel:
    """Marks a kernel whose `b` is the address of these panels, and not of the plain weights."""
    if panels:
        vars(kernel)["panels"] = panels
    return kernel


def panels_of(kernel: Kernel) -> Panels | None:
    return getattr(kernel, "panels", None)
