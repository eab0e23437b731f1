"""What one tuner knows: a store, and a memory in front of it."""

from __future__ import annotations

from collections.abc import Iterator

import attrs

from rudatune.decision import Decision, Source
from rudatune.results.request import Request
from rudatune.store.protocol import Store
from rudatune.store.record import Address, Record


@attrs.define(eq=False)
class Known:
    record: Record
    source: Source
    is_saved: bool = True
    is_counted: bool = False  # in the tuner's statistics
    raced: set[str] = attrs.field(factory=set)  # digests of the sets tuned in this process

    def winner_in(self, request: Request) -> str | None:
        """The best ranked of the candidates that the request's set has."""
        return next(filter(request.spec.find, self.record.ranking), None)

    def is_current(self, request: Request) -> bool:
        """Whether there is nothing new to race: no other toolchain, no new or edited member."""
        record, sources = self.record, request.sources
        return record.pinned or (
            record.toolchain == request.device._backend.toolchain
            and (sources.digest in self.raced or sources.members.items() <= record.members.items())
        )

    def decision(self, request: Request) -> Decision:
        record = self.record
        trials = tuple(trial for trial in record.trials if request.spec.find(trial.name))
        winner = self.winner_in(request) or request.spec.reference.name
        return Decision(request.key, winner, trials, record.finished, self.source)


class Results:
    def __init__(self, store: Store) -> None:
        self.store = store
        self._known: dict[Address, Known] = {}
        self.missed: set[Address] = set()  # looked for in vain, and not worth another look

    def recall(self, address: Address) -> Known | None:
        return self._known.get(address)

    def reload(self, address: Address) -> Known | None:
        """Ask the store, which another process may have written to."""
        known = self._known.get(address)
        if known is not None and not known.is_saved:
            return known
        record = self.store.load(address)
        if record is not None and (known is None or known.record != record):
            known = self._known[address] = Known(record, "pinned" if record.pinned else "stored")
        return known

    def keep(self, record: Record, source: Source, raced: set[str]) -> Known:
        known = Known(record, source, self.store.save(record), is_counted=True, raced=raced)
        self._known[record.address] = known
        return known

    def records(self, tuner: str, version: str) -> Iterator[Record]:
        """Those in the store, and those that it could not take."""
        unsaved = {a: known.record for a, known in list(self._known.items()) if not known.is_saved}
        yield from unsaved.values()
        for record in self.store.records(tuner):
            if record.address.version == version and record.address not in unsaved:
                yield record

    def addresses(self, tuner: str, version: str) -> set[Address]:
        return {record.address for record in self.records(tuner, version)} | set(self._known)

    def forget(self, address: Address) -> None:
        self._known.pop(address, None)
        self.store.remove(address)
