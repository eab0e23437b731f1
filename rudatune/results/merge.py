"""Merging records from several machines, into one list or into a store."""

from __future__ import annotations

import math
from collections.abc import Iterable

from rudatune.results.query import seconds_of
from rudatune.store.protocol import Store
from rudatune.store.record import Address, Record, dumps


def merge(records: Iterable[Record]) -> list[tuple[Record, list[str]]]:
    """Keep one record per address: pinned before finished, and then the faster winner.

    Returns:
        Each kept record, with the other winners that it was preferred to. Which record is kept
        does not depend on the order of `records`.
    """
    by_address: dict[Address, list[Record]] = {}
    for record in map(Record.with_hashed_strings, records):
        by_address.setdefault(record.address, []).append(record)
    kept = ((max(group, key=_preference), group) for group in by_address.values())
    return [(best, sorted({str(r.winner) for r in g} - {str(best.winner)})) for best, g in kept]


def import_records(store: Store, records: Iterable[Record]) -> dict[str, int]:
    """Save each record, unless only the stored one is pinned or finished.

    Returns:
        How many were `new`, `replaced`, `unchanged` and `left as stored`. Those that the store
        could not take are not counted.
    """
    counts = dict.fromkeys(["new", "replaced", "unchanged", "left as stored"], 0)
    for record in records:
        stored = store.load(record.address)
        if stored == record:
            counts["unchanged"] += 1
        elif stored and stored.precedence > record.precedence:
            counts["left as stored"] += 1
        elif store.save(record):
            counts["replaced" if stored else "new"] += 1
    return counts


def _preference(record: Record) -> tuple[tuple[bool, bool], float, bytes]:
    seconds = seconds_of(record, record.winner)
    return record.precedence, -math.inf if seconds is None else -seconds, dumps(record)
