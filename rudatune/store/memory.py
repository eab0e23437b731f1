"""A store that lasts as long as its tuner, and touches no file."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from rudatune.store.protocol import Lease, Scope, Unread
from rudatune.store.record import Address, Record


class FreeLease:
    """Always granted: no other process can see this store."""

    def acquire(self) -> bool:
        return True

    def heartbeat(self) -> None:
        pass

    def progress(self) -> object:
        return None

    def release(self) -> None:
        pass


class MemoryStore:
    """A `Store` in a dictionary."""

    def __init__(self) -> None:
        self._records: dict[Address, Record] = {}

    def load(self, address: Address) -> Record | None:
        return self._records.get(address)

    def save(self, record: Record) -> bool:
        self._records[record.address] = record
        return True

    def remove(self, address: Address) -> None:
        self._records.pop(address, None)

    def clear(self, scope: Scope) -> None:
        for address in filter(scope.holds, list(self._records)):
            self.remove(address)

    def existing(self, addresses: Sequence[Address]) -> Iterator[Address]:
        return (address for address in addresses if address in self._records)

    def records(
        self, tuner: str | None = None, key: str | None = None, unread: list[Unread] | None = None
    ) -> Iterator[Record]:
        for address, record in list(self._records.items()):
            if tuner in (None, address.tuner) and key in (None, address.key):
                yield record

    def failures(self, tuner: str) -> Iterator[Record]:
        return (record for record in self.records(tuner) if record.broken_names)

    def key_lease(self, address: Address) -> Lease:
        return FreeLease()

    def device_lease(self, unit: str) -> Lease:
        return FreeLease()
