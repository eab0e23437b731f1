"""Results of the same CPU at another thread count, for when tuning is no option."""

from __future__ import annotations

import functools
import os
import re

from rudatune.store.record import Address

MOST_THREADS_LOOKED_FOR = 256  # in a store, unless the machine has more cores

_THREADS = re.compile(r", ([1-9]\d{0,5}) threads?$")


def model_of(hardware: str) -> str:
    """The hardware's description without its thread count."""
    return _THREADS.sub("", hardware)


def distance(hardware: str, other: str) -> tuple[float, int]:
    """Sorts `other` by the ratio of its thread count to `hardware`'s; of equals, fewer first."""
    ours, theirs = (int(m[1]) if (m := _THREADS.search(h)) else 1 for h in (hardware, other))
    return max(ours / theirs, theirs / ours), theirs


def at_other_thread_counts(address: Address) -> list[Address]:
    """The nearest first. There are none for hardware that has no thread count."""
    return [address._replace(hardware=other) for other in _other_counts(address.hardware)]


@functools.lru_cache(maxsize=16)
def _other_counts(hardware: str) -> list[str]:
    if (model := model_of(hardware)) == hardware:
        return []
    counts = range(1, max(MOST_THREADS_LOOKED_FOR, os.cpu_count() or 1) + 1)
    others = {f"{model}, {count} thread{'s' * (count > 1)}" for count in counts} - {hardware}
    return sorted(others, key=functools.partial(distance, hardware))
