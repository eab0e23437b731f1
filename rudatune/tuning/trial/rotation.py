"""Cold caches on the host: each timed call gets a copy of the inputs that no cache still holds."""

from __future__ import annotations

import numpy as np

from rudatune.devices.cpu import ASSUMED_CACHE_BYTES
from rudatune.results.request import Request
from rudatune.tuning.trial.copies import Inputs, TrialCopies

MEMORY_LIMIT_BYTES = 256 << 20
MAX_COPIES = 64
_LINE_BYTES = 64


def timed_copies(request: Request, copies: TrialCopies) -> TrialCopies | Rotation:
    """The inputs for timed runs. A GPU needs no rotation: its stopwatch empties its cache."""
    if not request.settings.cold_cache or request.device.kind != "cpu":
        return copies
    cache_bytes = request.device.properties.get("last_level_cache_bytes", ASSUMED_CACHE_BYTES)
    return Rotation(copies, cache_bytes, request.stream)


class Rotation:
    """Copies that together are twice the cache, since it does not evict strictly by age.

    Small inputs would need too many, so a filler, read once per cycle, makes up the rest. Inputs
    marked `read_only` are copied too, or they would stay warm.
    """

    is_changed_by_runs = True

    def __init__(self, main: TrialCopies, cache_bytes: int, stream: int | None) -> None:
        self._main = self.current = main
        wanted, size = min(2 * cache_bytes, MEMORY_LIMIT_BYTES), main.input_bytes
        count = min(MAX_COPIES, wanted // size) if size else 0
        self._copies = [TrialCopies(main.originals, (), stream) for _ in range(count * (count > 1))]
        for copies in self._copies:
            copies.fresh()
        filler = wanted - size * max(len(self._copies) - 1, 0) if size else 0
        self._filler = np.ones(filler, np.uint8)  # written, so that each page is its own
        self._next = 0

    def again(self) -> Inputs:
        if not self._copies:  # two would pass the limit: the filler alone does it
            inputs = self._main.again()
            self._evict()
            return inputs
        if self._next == 0:
            # All at once, because restoring a copy just before its use would warm it.
            if any(region.is_written for region in self._main.regions):
                self._restore()
            self._evict()
        self.current, self._next = self._copies[self._next], (self._next + 1) % len(self._copies)
        return self.current.again()

    def fresh(self) -> None:
        """After a run that may have written anything."""
        self._main.fresh()
        self._restore()
        self._next = 0

    def _restore(self) -> None:
        for copies in self._copies:
            for region in copies.regions:
                region.restore()

    def _evict(self) -> None:
        self._filler[::_LINE_BYTES].max(initial=0)
