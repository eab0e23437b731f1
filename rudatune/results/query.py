"""Reading, filtering, searching and comparing records, from a store or from exported files."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import attrs

from rudatune.log import log
from rudatune.settings import Settings
from rudatune.store.choose import open_store
from rudatune.store.export import by_address, read_export
from rudatune.store.protocol import Store, Unread
from rudatune.store.record import Address, Record
from rudatune.store.redis_store import RedisStore
from rudatune.values.signature.description import filled_in

ID_LENGTH = 8
_SHORTEST_ID = 4

Change = tuple[Record | None, Record | None]  # before and after


@attrs.frozen
class Filter:
    """Which records are wanted. A field that is `None` accepts all."""

    tuners: Sequence[str] | None = None
    version: str | None = None
    set_name: str | None = None  # whole, or one of its parts between dots
    hardware: str | None = None  # any part of it, in any letter case

    def apply(self, records: Iterable[Record]) -> list[Record]:
        """The wanted records, sorted by address."""
        return sorted((r for r in records if self._accepts(r.address)), key=lambda r: r.address)

    def _accepts(self, address: Address) -> bool:
        return (
            (not self.tuners or address.tuner in self.tuners)
            and self.version in (None, address.version)
            and self.set_name in (None, address.set_name, *address.set_name.split("."))
            and (self.hardware or "").lower() in address.hardware.lower()
        )


@contextlib.contextmanager
def opened_store(settings: Settings) -> Iterator[Store]:
    """The store that `settings` name.

    Raises:
        ConnectionError: Its server is away, or did not take a change. A tuner would only warn.
    """

    def is_not_from_the_server(record: logging.LogRecord) -> bool:
        return record.module != "redis_server"

    log.addFilter(is_not_from_the_server)
    try:
        store = open_store(settings)
        if not isinstance(store, RedisStore):
            yield store
            return
        if not store.server.answers():
            raise ConnectionError(store.server.trouble)
        postponed = store.postponed
        yield store
        if store.postponed > postponed:
            raise ConnectionError(
                f"{store.server.trouble}. This machine keeps the changes, and will send them when "
                "it next uses the server."
            )
    finally:
        log.removeFilter(is_not_from_the_server)


def read_records(
    files: Sequence[str], settings: Settings, unread: list[Unread] | None = None
) -> list[Record]:
    """The records of exported `files`, or with no files those of the store that `settings` name.

    The store's damaged records are left out with a warning, and appended to `unread`.

    Raises:
        ValueError: A file is no export that this release can read.
        OSError: A file or the store cannot be read.
    """
    records, unread = list[Record](), [] if unread is None else unread
    if not files:
        with opened_store(settings) as store:
            records += store.records(unread=unread)
        for part in unread:
            if part.digest is None:
                raise OSError(part.reason)
    for path in files:
        try:
            records += read_export(Path(path))
        except ValueError as error:
            raise ValueError(f"{path} cannot be read as exported results: {error}") from None
    return records


def search(records: list[Record], word: str) -> list[Record]:
    """Those whose id starts with `word`, else whose name or key is it, else that hold it."""
    by_id = [r for r in records if len(word) >= _SHORTEST_ID and r.address.digest.startswith(word)]
    if by_id and (len(word) >= ID_LENGTH or not word.isdigit()):
        return by_id
    texts = ((r, f"{title_of(r.address)}\0{r.key_text}\0{r.winner or ''}") for r in records)
    return (
        [r for r in records if word in (r.address.tuner, r.address.set_name, r.key_text)]
        or [record for record, text in texts if word.lower() in text.lower()]
        or by_id
    )


def decisions_in(records: list[Record]) -> list[Record]:
    """Not the records that only say what a guess or a shipped winner has passed on."""
    return [record for record in records if record.ranking or record.trials]


def passes_of(record: Record, most: int = 12) -> list[str]:
    """For people: the kinds of call on which the winner has agreed with the reference."""
    lines = []
    for group in record.passed.get(record.winner or "", ()):
        rows = [
            [("any" if step else value) for value, step in zip(row, group.steps, strict=False)]
            for row in group.rows
        ]
        note = ", with a constant array" * bool(group.constant)
        note += "; its result is copied" * bool(group.copy_orders)
        lines += [filled_in(group.template, row) + note for row in rows]
    lines = list(dict.fromkeys(lines))
    if not lines:
        is_reference = record.winner == record.reference
        return ["nothing needed: it is the reference" if is_reference else "no real call yet"]
    return lines[:most] + [f"and {len(lines) - most} more"] * (len(lines) > most)


def differences(old: Iterable[Record], new: Iterable[Record]) -> tuple[dict[Address, Change], int]:
    """The addresses whose winner or pin differs, in order, and how many are the same."""
    before, after = (by_address(r for r in records if r.winner) for records in (old, new))
    pairs = {address: (before.get(address), after.get(address)) for address in before | after}
    changes = {
        address: (a, b)
        for address, (a, b) in sorted(pairs.items())
        if not (a and b and (a.winner, a.pinned) == (b.winner, b.pinned))
    }
    return changes, len(pairs) - len(changes)


def remove(store: Store, records: Sequence[Record]) -> int:
    """Remove the records from the store, and return how many are gone."""
    for record in records:
        store.remove(record.address)
    return sum(store.load(record.address) is None for record in records)


def id_of(address: Address) -> str:
    return address.digest[:ID_LENGTH]


def title_of(address: Address) -> str:
    name = "/".join(filter(None, [address.tuner, address.set_name]))
    version = f" (version {address.version})" if address.version else ""
    return f"{name}{version} on {address.hardware}"


def state_of(record: Record) -> str:
    return "pinned" if record.pinned else "" if record.finished else "unfinished"


def seconds_of(record: Record, name: str | None) -> float | None:
    return next((trial.seconds for trial in record.trials if trial.name == name), None)


def gain_of(record: Record) -> float | None:
    """The reference's time over the winner's."""
    reference, winner = seconds_of(record, record.reference), seconds_of(record, record.winner)
    return min(reference / winner, 1e300) if reference and winner else None


def by_group(records: Iterable[Record]) -> dict[Address, list[Record]]:
    """By tuner, version, set and hardware."""
    groups: dict[Address, list[Record]] = {}
    for record in records:
        groups.setdefault(record.address._replace(key=""), []).append(record)
    return groups
