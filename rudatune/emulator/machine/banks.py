"""Count the bank conflicts of shared-memory accesses.

Shared memory serves 128 bytes a pass, from 32 banks of 4 bytes. A warp's access goes in phases
of as many lanes as fill a pass. A phase takes one more pass for each further word that it wants
from its busiest bank; lanes that want the same word share it.
"""

import numpy as np

from rudatune.emulator.ptx.formats import Array


class BankCounter:
    """Adds up the bank conflicts of one batch."""

    def __init__(self, size: int) -> None:
        self.conflicts = 0
        self._size = size
        self._known: dict[int, int] = {}  # loops repeat the same addresses

    def count(self, lanes: Array, offsets: Array, width: int) -> None:
        if lanes.size != self._size:
            spread = np.full(self._size, -1)
            spread[lanes] = offsets
            offsets = spread
        key = hash((width, offsets.tobytes()))
        if key not in self._known:
            self._known[key] = _extra_passes(offsets, min(max(width, 4), 16))
        self.conflicts += self._known[key]


def _extra_passes(offsets: Array, width: int) -> int:
    phase = 128 // width
    units = np.sort((offsets // width).reshape(-1, phase), axis=1)
    distinct = units >= 0
    distinct[:, 1:] &= units[:, 1:] != units[:, :-1]
    slots = np.arange(len(units))[:, None] * phase + units % phase
    passes = np.bincount(slots[distinct], minlength=offsets.size).reshape(-1, phase).max(axis=1)
    return int(np.maximum(passes - 1, 0).sum())
