"""Decisions shared through Redis or Valkey, with a copy of each in the local store.

A change is first made locally, and then sent. Whenever a key is looked up, the server's state and
the machine's are compared by their `Revision`, and the newer replaces the other. That one rule
covers a server that is away, full or read-only, and one that comes back empty or out of date.
"""

from __future__ import annotations

import atexit
import contextlib
import functools
import itertools
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from rudatune.log import WarnOnce
from rudatune.store.files import FileStore
from rudatune.store.key_index import short_digest
from rudatune.store.protocol import Lease, Scope, Unread
from rudatune.store.record import Address, Damaged, LaterFormat, Record, dumps, loads
from rudatune.store.redis_copies import Copies, Revision, State, newest
from rudatune.store.redis_lease import RedisLease
from rudatune.store.redis_server import Server, Unavailable

_CLEARED = b"cleared"  # stands in for a removed decision, so that no machine's copy restores it
_BATCH = 1000
_ATTEMPTS = 5  # at replacing a value that other machines keep changing

# KEYS: the decision, its revision and its lease. ARGV: the decision and the revision as they were
# read, their new values, and whether to give way to a tuning that is under way.
# A full server lets a script that has begun with DEL go on writing, so a clear always works.
_REPLACE = """
if (redis.call('GET', KEYS[1]) or '') ~= ARGV[1] then return 'changed' end
if (redis.call('GET', KEYS[2]) or '') ~= ARGV[2] then return 'changed' end
if ARGV[5] == '1' and redis.call('EXISTS', KEYS[3]) == 1 then return 'tuning' end
if ARGV[3] == 'cleared' then redis.call('DEL', KEYS[1]) end
redis.call('SET', KEYS[1], ARGV[3])
redis.call('SET', KEYS[2], ARGV[4])
return 'replaced'
"""


class RedisStore:
    """A `Store` on `server`, with this machine's copies in `files`."""

    def __init__(self, server: Server, files: FileStore) -> None:
        self.server, self._files, self._copies = server, files, Copies(files, server.name)
        self._warn = WarnOnce()
        self._met: set[Address] = set()  # what this process can restore, should the server lose it
        self._connections = server.connections  # at the last such check
        self._next_catch_up = 0.0
        self.postponed = 0  # changes that the server did not take at once
        server.on_recovery.append(self._catch_up)

    def load(self, address: Address) -> Record | None:
        self._catch_up_if_due()
        try:
            state = self._sync(address)
        except Unavailable:
            state = self._copies.state(address)
        return state.record if state else None

    def save(self, record: Record) -> bool:
        return self._change(record.address, record)

    def remove(self, address: Address) -> None:
        self._change(address, None)

    def clear(self, scope: Scope) -> None:
        now, unread = Revision().after_change_by_hand(), list[Unread]()
        for record in self.records(scope.tuner, scope.key, unread):
            if scope.holds(record.address):
                self.remove(record.address)
        if any(part.digest is None for part in unread):
            self._copies.add_clear(scope, now)

    def existing(self, addresses: Sequence[Address]) -> Iterator[Address]:
        found = set(self._files.existing(addresses))
        with contextlib.suppress(Unavailable):
            values = self._get(list(map(_decision_name, addresses)))
            found.update(itertools.compress(addresses, values))
        return (address for address in addresses if address in found)

    def records(
        self, tuner: str | None = None, key: str | None = None, unread: list[Unread] | None = None
    ) -> Iterator[Record]:
        self._catch_up_if_due()
        unread = [] if unread is None else unread
        answered, cleared = set[str](), dict[str, State]()
        try:
            for name, theirs in self._scan(tuner, key, unread):
                if theirs.record is None:
                    cleared[name] = theirs
                elif key in (None, theirs.record.address.key):
                    answered.add(name)
                    yield from self._newer_record(theirs.record.address, theirs)
        except Unavailable:
            unread.append(Unread(str(self.server.trouble)))
        for copy in self._files.records(tuner, key, unread):
            if (name := _decision_name(copy.address)) not in answered:
                yield from self._newer_record(copy.address, cleared.get(name))

    def failures(self, tuner: str) -> Iterator[Record]:
        return self.records(tuner)

    def key_lease(self, address: Address) -> Lease:
        return RedisLease(self.server, _lease_name(address), self._files.key_lease(address))

    def device_lease(self, unit: str) -> Lease:
        return self._files.device_lease(unit)

    def send_before_exit(self) -> None:
        """The cache folder may end with this process, so wait out a pause."""
        while self._copies.has_unsent and self.server.is_paused and not self.server.answers():
            pass
        if self._copies.has_unsent:
            self._catch_up()

    def _newer_record(self, address: Address, theirs: State | None) -> Iterator[Record]:
        """Yields nothing if the key is cleared."""
        mine = _after_an_older_clear(self._copies.state(address), theirs)
        if (state := newest(theirs, mine)) and state.record:
            yield state.record

    def _change(self, address: Address, record: Record | None) -> bool:
        """Whether the folder or the server has kept it."""
        before = self._copies.state(address) or State(Revision(), None)
        is_by_hand = record is None or record.pinned or before.is_pinned
        revision = before.revision
        with contextlib.suppress(Unavailable, LaterFormat):
            theirs = self._fetch(address)[0]
            if theirs and (is_by_hand or not theirs.is_pinned):  # else a new pin beats this tuning
                revision = max(revision, theirs.revision)
        if record is None or is_by_hand:
            revision = revision.after_change_by_hand()
        else:
            revision = revision.after_tuning(record)
        is_kept = self._copies.change(address, State(revision, record, time.time_ns()))
        with contextlib.suppress(Unavailable):
            self._sync(address)
            return True
        self.postponed += 1
        return is_kept

    def _sync(self, address: Address) -> State | None:
        """Give both sides the newer state, and return it. Raises `Unavailable`."""
        for _ in range(_ATTEMPTS):
            mine = self._copies.state(address)
            try:
                theirs, as_read = self._fetch(address)
            except LaterFormat:
                self._copies.give_up(address)
                return mine
            if mine or theirs:
                self._met.add(address)
            mine = _after_an_older_clear(mine, theirs)
            if mine is None or newest(theirs, mine) is theirs:
                if theirs is not None and theirs != mine:
                    self._copies.settle(address, theirs)
                return theirs
            # An old copy does not fill a gap that a tuning is about to fill.
            gives_way = not (theirs or mine.unsent_since or mine.is_pinned)
            names = _decision_name(address), _revision_name(address), _lease_name(address)
            data = dumps(mine.record) if mine.record else _CLEARED
            new = data, " ".join(map(str, mine.revision)), int(gives_way)
            reply = self.server.send("EVAL", _REPLACE, 3, *names, *as_read, *new)
            if reply == b"tuning":
                return None
            if reply == b"replaced":
                self._copies.settle(address, mine)
                break
        return mine

    def _catch_up_if_due(self) -> None:
        """Send what earlier processes left. While that fails, it gets a twentieth of the time."""
        if (started := time.monotonic()) >= self._next_catch_up and not self._catch_up():
            self._next_catch_up = started + 20 * (time.monotonic() - started)

    def _catch_up(self) -> bool:
        """Send the unsent changes, and what a restart may have lost. False if that failed."""
        try:
            for scope, revision in self._copies.unsent_clears():  # first, as they make room
                for _, state in self._scan(scope.tuner, scope.key, []):
                    if state.record and scope.holds(state.record.address):
                        self._sync(state.record.address)
                self._copies.drop_clear(scope, revision)
            for address in self._copies.unsent_addresses():
                self._sync(address)
            if (opened := self.server.connections) != self._connections:
                for address in self._met.copy():
                    self._sync(address)
                self._connections = opened
        except Unavailable:
            return False
        return True

    def _fetch(self, address: Address) -> tuple[State | None, list[bytes]]:
        """The server's state, and its two values as read. Raises `Unavailable` or `LaterFormat`."""
        as_read = list(self._get([_decision_name(address), _revision_name(address)]))
        try:
            return self._parse(_decision_name(address), *as_read), as_read
        except Damaged:
            return None, as_read

    def _scan(
        self, tuner: str | None, key: str | None, unread: list[Unread]
    ) -> Iterator[tuple[str, State]]:
        """With `key`, a value is not read if its revision's name shows another key."""
        pattern = f"rudatune:*:{'*' if tuner is None else short_digest(tuner)}:*"
        found, cursor = set[str](), None
        while cursor != 0:
            cursor, batch = self.server.send("SCAN", cursor or 0, "MATCH", pattern, "COUNT", _BATCH)
            found.update(name.decode(errors="replace") for name in batch)
        revision_names = {n[-32:]: n for n in found if n.startswith("rudatune:revision:")}
        pairs = [
            (name, revision_names.get(name[-32:], name))
            for name in found
            if name.startswith("rudatune:decision:")
        ]
        if key is not None:
            wanted = f":{short_digest(key)}:"
            pairs = [(name, other) for name, other in pairs if other == name or wanted in other]
        values = self._get([name for pair in pairs for name in pair])
        for name, _ in pairs:
            try:
                state = self._parse(name, next(values), next(values))
            except (Damaged, LaterFormat) as error:
                unread.append(Unread(f"{name} on {self.server.name}: {error}", name[-32:]))
                continue
            if state is not None:
                yield name, state

    def _get(self, names: list[str]) -> Iterator[bytes]:
        batches = (names[start : start + _BATCH] for start in range(0, len(names), _BATCH))
        return (value or b"" for batch in batches for value in self.server.send("MGET", *batch))

    def _parse(self, name: str, data: bytes, revision_text: bytes) -> State | None:
        """Raises `Damaged` or `LaterFormat`, after a warning."""
        if not data:
            return None
        try:
            record = None if data == _CLEARED else loads(data)
            if record and _decision_name(record.address) != name:
                raise Damaged("it holds another key's decision")
        except (Damaged, LaterFormat) as error:
            self._warn("damage", f"ignoring {name} on {self.server.name}: {error}")
            raise
        revision = Revision()
        with contextlib.suppress(ValueError, TypeError):
            revision = Revision(*map(int, revision_text.split()))
        if record is None or record.pinned:  # release 0.1 wrote these without a revision
            revision = max(revision, Revision(by_hand=1))
        return State(revision, record)


@functools.cache
def store_on(server: Server, folder: Path) -> RedisStore:
    """One for all of a process's tuners. It outlives them, to send their unsent changes."""
    store = RedisStore(server, FileStore(folder))
    atexit.register(store.send_before_exit)
    return store


def _after_an_older_clear(mine: State | None, theirs: State | None) -> State | None:
    """A clear does not undo a tuning that came after it, even one that did not know of it."""
    is_later = mine and theirs and mine.unsent_since > theirs.revision.by_hand
    if is_later and mine and mine.record and theirs and theirs.record is None:
        revision = max(mine.revision, theirs.revision.after_tuning(mine.record))
        return mine._replace(revision=revision)
    return mine


def _decision_name(address: Address) -> str:
    return f"rudatune:decision:{short_digest(address.tuner)}:{address.digest}"


def _revision_name(address: Address) -> str:
    tuner, key = short_digest(address.tuner), short_digest(address.key)
    return f"rudatune:revision:{tuner}:{key}:{address.digest}"


def _lease_name(address: Address) -> str:
    return f"rudatune:lease:{address.digest}"
