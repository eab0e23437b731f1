"""A store, with the records that this process has read or written kept in memory."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Sequence

import attrs

from rudatune.decision import Decision, Source
from rudatune.devices.cpu import WITHOUT_JIT
from rudatune.results.addresses import may_answer
from rudatune.results.request import Request
from rudatune.store.protocol import Scope, Store, Unread
from rudatune.store.record import FIRST_RUN_ONLY, Address, Cause, Record


def ranked(request: Request, record: Record) -> Iterator[str]:
    """Those of the ranking that the request's set has. Its last resorts come last."""
    last = () if record.pinned else request.spec.last_resorts
    names = sorted(record.ranking, key=last.__contains__) if last else record.ranking
    return filter(request.spec.find, names)


@attrs.define(eq=False)
class Result:
    """A record, with where it came from and what this process has done with it."""

    record: Record
    source: Source
    is_saved: bool = True
    is_counted: bool = False  # in the tuner's statistics
    tuned_sets: Collection[str] = ()  # digests of the sets that this process tuned for the key
    raced_at: float | None = None  # when this process chose the winner, on the device's clock

    @property
    def has_trials_to_repeat(self) -> bool:
        """Some lacked memory, or proved nothing on their inputs."""
        passing = {Cause.MEMORY, Cause.UNDECIDED}.intersection(self.record.causes.values())
        return bool(passing) and self.source != "shipped" and not self.record.finished

    @property
    def first_runs(self) -> dict[str, float]:
        """Of the candidates whose tuning ended before their first sample."""
        trials = self.record.trials
        return {t.name: t.seconds for t in trials if t.seconds and t.reason == FIRST_RUN_ONLY}

    def winner_in(self, request: Request) -> str | None:
        """The best ranked of the candidates that the request's set has."""
        return next(ranked(request, self.record), None)

    def is_current(self, request: Request) -> bool:
        """Whether there is nothing new to race: no other toolchain, no new or edited member."""
        record, sources = self.record, request.sources
        is_covered = sources.members.items() <= record.members.items()
        is_covered &= sources.check == record.check
        return record.pinned or (
            record.toolchain == request.toolchain
            and (is_covered or sources.digest in self.tuned_sets)
        )

    def run_order(self, request: Request) -> tuple[str, ...]:
        """The candidates that answer a call. Each runs only if those before it refuse."""
        record = self.record
        names = dict.fromkeys(
            [*ranked(request, record), record.reference, request.spec.reference.name]
        )
        unsafe = record.unsafe_names - {self.winner_in(request)}
        is_out = unsafe | ((record.broken_names & record.sources.keys()) - {*record.ranking})
        return tuple(name for name in names if name not in is_out and request.spec.find(name))

    def decision(self, request: Request) -> Decision:
        record = self.record
        trials = tuple(trial for trial in record.trials if request.spec.find(trial.name))
        winner = self.winner_in(request) or request.spec.reference.name
        return Decision(request.key, winner, trials, record.finished, self.source)


class ResultCache:
    """A record that the store could not take is kept here for the rest of the process."""

    def __init__(self, store: Store) -> None:
        self.store = store
        self._entries: dict[Address, Result] = {}
        self._in_clear: dict[Address, Address] = {}  # where release 0.1 has the same result

    def get(self, address: Address) -> Result | None:
        """From memory alone."""
        return self._entries.get(address)

    def reload(self, address: Address, fallbacks: Sequence[Address] = ()) -> Result | None:
        """Ask the store, which another process may have written to."""
        entry = self._entries.get(address)
        if entry is not None and not entry.is_saved:
            return entry
        record = self.store.load(address) or self._load_fallback(address, fallbacks)
        if record is not None and (entry is None or entry.record != record):
            entry = self._entries[address] = Result(record, "pinned" if record.pinned else "stored")
        return entry

    def save(self, record: Record, source: Source, tuned_sets: Collection[str] = ()) -> Result:
        """Returns the key's entry, which is another's if it was pinned during the tuning."""
        if source == "tuned" and (latest := self.store.load(record.address)) and latest.pinned:
            before = self.get(record.address)
            if before is None or (before.is_saved and before.record != latest):
                entry = self._entries[record.address] = Result(latest, "pinned")
                return entry
        entry = Result(record, source, self._store(record), True, tuned_sets)
        self._entries[record.address] = entry
        return entry

    def amend(self, request: Request, change: Callable[[Record], Record]) -> Record:
        """Change the key's latest record, without its lock. Returns what it has become.

        Two processes may overwrite each other's change, which costs one of them a repeated check.
        """
        known = self.get(request.address)
        latest = self.reload(request.address, request.fallbacks)
        if latest is None:
            return self.save(change(request.empty_record()), "stored").record
        record = change(latest.record)
        if known and known.record.ranking[:1] == latest.record.ranking[:1]:
            latest = known  # which remembers that this process tuned it
        if record != latest.record:
            latest.record, latest.is_saved = record, self._store(record)
        self._entries[request.address] = latest
        return record

    def records(
        self, tuner: str, version: str | None, unread: list[Unread] | None = None
    ) -> Iterator[Record]:
        """Those in the store, and those that it could not take. `None` is every version."""
        unsaved = {a: each.record for a, each in list(self._entries.items()) if not each.is_saved}
        yield from unsaved.values()
        for record in self.store.records(tuner, None, unread):
            if version in (None, record.address.version) and record.address not in unsaved:
                yield record if record.exact_hardware else record.with_hashed_strings()

    def clear(self, scope: Scope) -> None:
        self.store.clear(scope)
        for address in filter(scope.holds, list(self._entries)):
            self._entries.pop(address, None)

    def _store(self, record: Record) -> bool:
        if WITHOUT_JIT in record.address.hardware and not record.pinned:
            return False  # times without the JIT last only for the process
        is_saved = self.store.save(record)
        if is_saved and (outdated := self._in_clear.pop(record.address, None)):
            self.store.remove(outdated)
        return is_saved

    def _load_fallback(self, address: Address, fallbacks: Sequence[Address]) -> Record | None:
        for record in filter(None, map(self.store.load, fallbacks)):
            if may_answer(record, address):
                if record.address.hardware == address.hardware:
                    self._in_clear[address] = record.address
                return attrs.evolve(record.with_hashed_strings(), address=address)
        return None
