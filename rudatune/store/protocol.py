"""What every store offers."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Protocol

from rudatune.store.record import Address, Record


class Lease(Protocol):
    """A lock among processes, which is freed when its holder dies."""

    def acquire(self) -> bool:
        """Take it if it is free, without waiting. Where it cannot be enforced, it is granted."""

    def heartbeat(self) -> None:
        """Show waiters that the holder is making progress. Cheap to call often."""

    def progress(self) -> object:
        """For a waiter: a value that changes with each `heartbeat` of the holder."""

    def release(self) -> None: ...


class Store(Protocol):
    """Keeps records by address. If it fails, it warns once and acts as if it were empty."""

    def load(self, address: Address) -> Record | None: ...

    def save(self, record: Record) -> bool:
        """Whether it was kept."""

    def remove(self, address: Address) -> None: ...

    def records(self, tuner: str | None = None) -> Iterator[Record]:
        """Every readable record, or those of one tuner, in no set order."""

    def key_lease(self, address: Address) -> Lease:
        """The lock to tune one key."""

    def device_lease(self, unit: str) -> Lease:
        """The lock to time calls on one device of this machine."""
