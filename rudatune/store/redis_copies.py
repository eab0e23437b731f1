"""One machine's side of a Redis store: its copies, their revisions, and its unsent changes."""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from rudatune.atomic_file import make_folder, write_atomically
from rudatune.interrupts import ignoring_file_errors
from rudatune.store.files import FileStore
from rudatune.store.key_index import short_digest
from rudatune.store.protocol import Scope
from rudatune.store.record import Address, Record, dumps, from_json, to_json


class Revision(NamedTuple):
    """Orders the states of one key, so that all machines keep the same one: the greatest.

    A pin or a clear thus beats every tuning that did not know of it, and a tuning beats what it
    started from. Clocks decide only between pins and clears that did not know of each other.
    """

    by_hand: int = 0  # when it was last pinned, unpinned or cleared, in nanoseconds since 1970
    finished: int = 0  # tunings since then
    unfinished: int = 0  # tunings since the last finished one

    def after_tuning(self, record: Record) -> Revision:
        if record.finished and record.winner is not None:
            return Revision(self.by_hand, self.finished + 1)
        return self._replace(unfinished=self.unfinished + 1)

    def after_change_by_hand(self) -> Revision:
        return Revision(max(time.time_ns(), self.by_hand + 1))


class State(NamedTuple):
    """A key's record, or `None` if it was cleared, with its revision."""

    revision: Revision
    record: Record | None
    unsent_since: int = 0  # in nanoseconds since 1970, if the server has yet to get it

    @property
    def is_pinned(self) -> bool:
        return self.record is not None and self.record.pinned


def newest(*states: State | None) -> State | None:
    """Of equals, the first."""
    return max(filter(None, states), key=lambda state: state.revision, default=None)


class Copies:
    """The records themselves are in the file store. The rest is in `redis/SERVER/` beside it.

    `seen/` has the revision of each copy, `unsent/` the changes that the server has yet to get,
    and `clears/` the scopes that were cleared when the server could not be listed. An unsent
    change has its own file, so that another process that copies from the server cannot undo it.
    """

    def __init__(self, files: FileStore, server_name: str) -> None:
        self._files = files
        self._unwritten: dict[Address, State] = {}  # copies that the folder could not take
        folder = files.folder / "redis" / short_digest(server_name)
        self._seen, self._unsent, self._clears = (
            _Notes(folder / name, files.folder) for name in ("seen", "unsent", "clears")
        )

    @property
    def has_unsent(self) -> bool:
        return bool(self._unsent or self._clears)

    def state(self, address: Address) -> State | None:
        """The newest that this machine knows."""
        clears = [State(r, None, r.by_hand) for s, r in self.unsent_clears() if s.holds(address)]
        return newest(self._unsent_state(address), *clears, self._copy(address))

    def change(self, address: Address, state: State) -> bool:
        """Keep a change until `settle` is called. Returns whether it outlasts this process."""
        record = state.record and to_json(state.record)
        self._unsent.put(address.digest, [address, state.revision, record, state.unsent_since])
        return self._write_copy(address, state)

    def settle(self, address: Address, state: State) -> None:
        """The server has `state`, which is as new as any of this machine's was."""
        unsent = self._unsent_state(address)
        if unsent is None or unsent.revision <= state.revision:
            self._write_copy(address, state)
            self.give_up(address)

    def give_up(self, address: Address) -> None:
        self._unsent.delete(address.digest)

    def unsent_addresses(self) -> Iterator[Address]:
        for name in self._unsent:
            try:
                yield Address(*self._unsent.get(name)[0])
            except (TypeError, LookupError):
                self._unsent.delete(name)

    def add_clear(self, scope: Scope, revision: Revision) -> None:
        self._clears.put(short_digest(repr((scope, revision))), [scope, revision])

    def drop_clear(self, scope: Scope, revision: Revision) -> None:
        self._clears.delete(short_digest(repr((scope, revision))))

    def unsent_clears(self) -> list[tuple[Scope, Revision]]:
        clears = []
        for note in map(self._clears.get, self._clears):
            with contextlib.suppress(TypeError, ValueError, LookupError):
                clears.append((Scope(*note[0]), Revision(*map(int, note[1]))))
        return clears

    def _unsent_state(self, address: Address) -> State | None:
        with contextlib.suppress(TypeError, ValueError):
            _, revision, record, since = self._unsent.get(address.digest)
            return State(Revision(*map(int, revision)), record and from_json(record), int(since))
        return None

    def _copy(self, address: Address) -> State | None:
        """A record that was made or changed without this server has the lowest revision."""
        if state := self._unwritten.get(address):
            return state
        record = self._files.load(address)
        with contextlib.suppress(TypeError, ValueError):
            revision, fingerprint = self._seen.get(address.digest)
            if fingerprint == _fingerprint(record):
                return State(Revision(*map(int, revision)), record)
        return State(Revision(), record) if record else None

    def _write_copy(self, address: Address, state: State) -> bool:
        self._seen.put(address.digest, [state.revision, _fingerprint(state.record)])
        self._unwritten.pop(address, None)
        if state.record is None:
            self._files.remove(address)
        elif not self._files.save(state.record):
            self._unwritten[address] = State(state.revision, state.record)
        return address not in self._unwritten


class _Notes:
    """A folder of small JSON values by name. What it cannot write, it keeps in memory."""

    def __init__(self, folder: Path, cache: Path) -> None:
        self._cache = cache
        self._folder = folder
        self._unwritten: dict[str, Any] = {}

    def __iter__(self) -> Iterator[str]:
        yield from list(self._unwritten)
        with ignoring_file_errors(), os.scandir(self._folder) as entries:
            yield from (entry.name for entry in entries if not entry.name.startswith("."))

    def __bool__(self) -> bool:
        return any(self)

    def get(self, name: str) -> Any:
        """`None` if it is missing or damaged."""
        if (value := self._unwritten.get(name)) is None:
            with ignoring_file_errors(), contextlib.suppress(ValueError, RecursionError):
                return json.loads((self._folder / name).read_bytes())
        return value

    def put(self, name: str, value: Any) -> None:
        self._unwritten[name] = value
        with ignoring_file_errors():
            make_folder(self._folder, self._cache)
            write_atomically(self._folder / name, json.dumps(value).encode())
            self._unwritten.pop(name, None)

    def delete(self, name: str) -> None:
        self._unwritten.pop(name, None)
        with ignoring_file_errors():
            (self._folder / name).unlink()


def _fingerprint(record: Record | None) -> str:
    return hashlib.sha256(dumps(record) if record else b"").hexdigest()[:16]
