"""Private copies of a call's inputs, with the same strides, alignment and overlap."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

import numpy as np

from rudatune.devices.arrays.adapter import Bytes
from rudatune.values.kind import Access
from rudatune.values.spans import Span, overlapping, span_of
from rudatune.values.trees import Tree

RED_ZONE_BYTES = 4096
ALIGNMENT_KEPT = 4096

# Read as floats of any width these are small and finite, so that adding to one changes it too.
_RED_ZONE = (0x21 + np.arange(RED_ZONE_BYTES) * 7 % 13).astype(np.uint8)
_CHUNK_BYTES = 1 << 18

Inputs = tuple[Any, ...]


class Region:
    """The copy of one range of memory, between two red zones. Its arrays overlap in it."""

    def __init__(self, spans: list[Span], stream: int | None) -> None:
        first = spans[0]
        self.spans = spans
        self.origin = first.low
        self.size = max(span.high for span in spans) - self.origin
        self.memory = first.adapter.memory(first.array, stream)
        self.is_written = False
        # Each library views only its own buffers, and any can view a NumPy one's memory.
        owner = next((span for span in spans if span.adapter.library != "numpy"), first)
        room = self.size + 2 * RED_ZONE_BYTES + ALIGNMENT_KEPT
        self._buffer = owner.adapter.allocate(owner.array, room, stream)
        self._base = owner.adapter.address(self._buffer)
        earliest = self._base + RED_ZONE_BYTES
        self.address = earliest + (self.origin - earliest) % ALIGNMENT_KEPT

    def view(self, span: Span) -> Any:
        offset = self.address - self._base + span.address - self.origin
        return span.adapter.view(span.array, self._buffer, offset)

    def restore(self) -> None:
        self.memory.copy(self.address, self.origin, self.size)

    def copy_back(self) -> None:
        if not _same_bytes(*self._now_and_before()):  # memory that nobody wrote may be read-only
            self.memory.copy(self.origin, self.address, self.size)

    def fill_red_zones(self) -> None:
        self.memory.write(self.address - RED_ZONE_BYTES, _RED_ZONE)
        self.memory.write(self.address + self.size, _RED_ZONE)

    def note_writes(self) -> None:
        self.is_written = self.is_written or not _same_bytes(*self._now_and_before())

    def stray_write(self) -> str | None:
        """Where something was written that belongs to none of the arrays."""
        zones = {
            "before": self.address - RED_ZONE_BYTES,
            "past the end of": self.address + self.size,
        }
        for place, start in zones.items():
            if not _same_bytes(self.memory.read(start, RED_ZONE_BYTES), _RED_ZONE):
                return place
        if self.is_written and any(span.has_gaps() for span in self.spans):
            changed = np.not_equal(*self._now_and_before()).view(np.uint8)
            for span in self.spans:
                element = np.dtype((np.uint8, (span.itemsize,)))
                span.view_in(changed, self.origin, element)[...] = 0
            if changed.any():
                return "between the elements of"
        return None

    def _now_and_before(self) -> tuple[Bytes, Bytes]:
        return self.memory.read(self.address, self.size), self.memory.read(self.origin, self.size)


class TrialCopies:
    """Copies of `originals`, which stay untouched and are what a reset goes back to.

    Arrays at the `shared` positions are not copied, unless they overlap one that is. An array of
    an unknown library that cannot be rebuilt is used as it is: `backups` holds its bytes.
    """

    def __init__(self, originals: Inputs, shared: Collection[int], stream: int | None) -> None:
        self.originals, self.tree = originals, Tree(originals, shared)
        spans, saved = [], []
        for _, value, kind, _ in self.tree.nodes.values():
            if kind is None:
                spans.append(span_of(value))
            elif kind.access is Access.RESTORED and id(value) in self.tree.private:
                saved.append(span_of(kind.contents(value)[0][1]))
        groups = list(overlapping([span for span in spans if span and span.low < span.high]))
        self.input_bytes = sum(max(span.high for span in group) - group[0].low for group in groups)
        self.regions = [
            Region(group, stream)
            for group in groups
            if any(id(span.array) in self.tree.private for span in group)
        ]
        self.backups = [Region([span], stream) for span in saved if span and span.low < span.high]
        for backup in self.backups:
            backup.restore()
        self._regions_by_array = {id(s.array): each for each in self.regions for s in each.spans}
        self.shared_spans = [
            span
            for group in groups
            for span in group
            if id(span.array) not in self._regions_by_array
        ]
        self._views: dict[int, Any] = {}
        self._inputs: Inputs = ()

    @property
    def is_changed_by_runs(self) -> bool:
        is_written = any(region.is_written for region in self.regions)
        return is_written or self.tree.has_mutable_copies or bool(self.backups)

    @property
    def current(self) -> TrialCopies:
        """The copies that `again` last gave, as a `Rotation` has too."""
        return self

    def fresh(self) -> Inputs:
        """The inputs with everything restored, for a run that will be checked."""
        self.put_back()
        for region in self.regions:
            region.restore()
            region.fill_red_zones()
        self._views = {
            id(span.array): region.view(span) for region in self.regions for span in region.spans
        }
        self._inputs = self.tree.rebuild(self._views)
        return self._inputs

    def again(self) -> Inputs:
        """The inputs for a timed run: only what some candidate writes is restored."""
        self.put_back()
        for region in self.regions:
            if region.is_written:
                region.restore()
        return self.tree.rebuild(self._views) if self.tree.has_mutable_copies else self._inputs

    def put_back(self) -> None:
        """Undo what a run wrote to the arrays that could not be copied."""
        for backup in self.backups:
            backup.copy_back()

    def note_writes(self) -> None:
        for region in self.regions:
            region.note_writes()

    def stray_write(self) -> str | None:
        for region in self.regions:
            if place := region.stray_write():
                return f"wrote {place} {self.tree.nodes[id(region.spans[0].array)].path}"
        return None

    def is_written(self, array: Any) -> bool:
        """Whether some run has written to the copy of this array. True for any other value."""
        region = self._regions_by_array.get(id(array))
        return region is None or region.is_written

    def was_seen_written(self, array: Any) -> bool:
        return id(array) in self._regions_by_array and self.is_written(array)

    def holds(self, span: Span) -> bool:
        """Whether it lies in memory that trials are given as an input."""
        is_in_a_copy = any(0 <= span.low - each.address < each.size for each in self.regions)
        return is_in_a_copy or any(each.low <= span.low < each.high for each in self.shared_spans)


def _same_bytes(first: Bytes, second: Bytes) -> bool:
    if first.size <= _CHUNK_BYTES:
        return first.tobytes() == second.tobytes()
    return all(
        first[start : start + _CHUNK_BYTES].tobytes()
        == second[start : start + _CHUNK_BYTES].tobytes()
        for start in range(0, first.size, _CHUNK_BYTES)
    )
