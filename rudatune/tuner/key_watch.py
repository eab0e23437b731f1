"""Noticing a key that never repeats, which makes every call a tuning."""

from __future__ import annotations

import logging
from collections import defaultdict

from rudatune.decision import printable
from rudatune.results.request import Request
from rudatune.store.key_format import key_leaves

log = logging.getLogger("rudatune")

# More than an anchored size has between 1 and 2**38.
MANY_VALUES = 40


class KeyWatch:
    def __init__(self) -> None:
        self._values: defaultdict[tuple[str, str], set[object]] = defaultdict(set)
        self._warned: set[str] = set()

    def note_miss(self, request: Request) -> None:
        set_name = request.address.set_name
        if set_name in self._warned:
            return
        for path, value in key_leaves(request.key):
            values = self._values[set_name, path]
            values.add(value)
            if len(values) >= MANY_VALUES:
                self._warned.add(set_name)
                log.warning(
                    "%s has taken %d different values, and each needs a tuning of its own; the "
                    "latest is in %s. Bucket it with anchor(), or leave it out of the key.",
                    printable(path),
                    len(values),
                    str(request),
                )
                return
