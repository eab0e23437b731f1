"""A store that lasts as long as its tuner, and touches no file."""

from __future__ import annotations

from collections.abc import Iterator

from rudatune.store.protocol import Lease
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

    def records(self, tuner: str | None = None) -> Iterator[Record]:
        kept = list(self._records.values())
        return (record for record in kept if tuner in (None, record.address.tuner))

    def key_lease(self, address: Address) -> Lease:
        return FreeLease()

    def device_lease(self, unit: str) -> Lease:
        return FreeLease()
