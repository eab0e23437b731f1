"""What every store offers."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple, Protocol

from rudatune.store.record import Address, Record


class Scope(NamedTuple):
    """The records of one version of a tuner, or only those of one hardware model or one key."""

    tuner: str
    version: str
    hardware: str | None = None
    key: str | None = None  # canonical JSON

    def holds(self, address: Address) -> bool:
        return (
            (self.tuner, self.version) == (address.tuner, address.version)
            and self.hardware in (None, address.hardware)
            and self.key in (None, address.key)
        )


class Unread(NamedTuple):
    """A part of a store that could not be read."""

    reason: str
    digest: str | None = None  # the address's, if it is one record whose text is at fault


class Lease(Protocol):
    """A lock among processes, which is freed when its holder dies."""

    def acquire(self) -> bool:
        """Take it if it is free, without waiting. Where it cannot be enforced, it is granted."""

    def heartbeat(self) -> None:
        """Show waiters that the holder is making progress. Cheap to call often."""

    def progress(self) -> object:
        """For a waiter: a value that changes with each `heartbeat` of the holder."""

    def release(self) -> None:
        """Free whatever `acquire` took. It may be called again, as after an interrupt."""


class Store(Protocol):
    """Keeps records by address. If it fails, it warns once and acts as if it were empty."""

    def load(self, address: Address) -> Record | None: ...

    def save(self, record: Record) -> bool:
        """Whether it was kept."""

    def remove(self, address: Address) -> None: ...

    def clear(self, scope: Scope) -> None:
        """Remove the records in `scope`."""

    def existing(self, addresses: Sequence[Address]) -> Iterator[Address]:
        """Those that may have a record, in order. Far cheaper than a `load` of each."""

    def records(
        self, tuner: str | None = None, key: str | None = None, unread: list[Unread] | None = None
    ) -> Iterator[Record]:
        """Every readable record, or those of one tuner, or of one of its keys, in no set order.

        What cannot be read is appended to `unread`.
        """

    def failures(self, tuner: str) -> Iterator[Record]:
        """Enough of a tuner's records to show each candidate that was wrong or failed in any."""

    def key_lease(self, address: Address) -> Lease:
        """The lock to tune one key."""

    def device_lease(self, unit: str) -> Lease:
        """The lock to time calls on one device of this machine."""
