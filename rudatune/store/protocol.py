"""What every store offers."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Protocol

from rudatune.store.record import Address, Record


class Lease(Protocol):
    """The sole right to something among processes. It ends with its holder."""

    def acquire(self) -> bool:
        """Take it if it is free, without waiting. Where it cannot be enforced, it is granted."""

    def beat(self) -> None:
        """Show those who wait that the holder is getting on. Cheap to call often."""

    def pulse(self) -> object:
        """For those who wait: a value that changes when the holder beats."""

    def release(self) -> None: ...


class Store(Protocol):
    """A store never raises for its own troubles: it warns once, and acts as if it were empty."""

    def load(self, address: Address) -> Record | None: ...

    def save(self, record: Record) -> bool:
        """Whether it was kept."""

    def remove(self, address: Address) -> None: ...

    def records(self, tuner: str | None = None) -> Iterator[Record]:
        """Every readable record, or those of one tuner, in no set order."""

    def key_lease(self, address: Address) -> Lease:
        """The right to tune one key."""

    def device_lease(self, unit: str) -> Lease:
        """The right to time calls on one device of this machine."""
