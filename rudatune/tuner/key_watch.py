"""Noticing keys that mislead: one that never repeats, and those that two sets share."""

from __future__ import annotations

from collections import defaultdict

from rudatune.log import WarnOnce
from rudatune.results.request import Request
from rudatune.store.key_format import key_leaves

# More than an anchored size has between 1 and 2**38.
MANY_VALUES = 40


class KeyWatch:
    """Warns, once per set, when one field of the missed keys has taken many values."""

    def __init__(self) -> None:
        self._values: defaultdict[tuple[str, str], set[object]] = defaultdict(set)
        self._unnamed_sets: dict[str, frozenset[str]] = {}  # the code of the first, by hardware
        self._warn = WarnOnce()

    def note_set(self, request: Request) -> None:
        """A set that only adds candidates to another, or lacks some, is the same operation."""
        if request.address.set_name:
            return
        code = request.sources.code
        first = self._unnamed_sets.setdefault(request.address.hardware, code)
        if not (code <= first or first <= code):
            self._warn(
                None,
                f"the tuner {request.address.tuner!r} is used with two different sets that have no "
                "name, so equal keys of theirs overwrite each other's results. Give each a name, "
                "as in TunableSet(key_fn, name='forward').",
            )

    def note_miss(self, request: Request) -> None:
        set_name = request.address.set_name
        if set_name in self._warn:
            return
        for path, value in key_leaves(request.key):
            values = self._values[set_name, path]
            values.add(value)
            if len(values) >= MANY_VALUES:
                self._warn(
                    set_name,
                    f"{path} has taken {len(values)} different values, and each needs a tuning of "
                    f"its own; the latest is in {request}. Bucket it with anchor(), or leave it "
                    "out of the key.",
                )
                return
