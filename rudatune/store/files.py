"""The default store: one JSON file per decision, in a folder that machines may share."""

from __future__ import annotations

import errno
import functools
import itertools
import os
import platform
import re
import stat
from collections.abc import Iterator, Sequence
from pathlib import Path

from rudatune.atomic_file import despite_readers, make_folder, write_atomically
from rudatune.interrupts import ignoring_file_errors, is_an_alarm
from rudatune.log import WarnOnce
from rudatune.store.failure_index import FailureIndex
from rudatune.store.file_lease import FileLease, sweep
from rudatune.store.key_index import KeyIndex, short_digest
from rudatune.store.protocol import Lease, Scope, Unread
from rudatune.store.record import (
    MAX_DOCUMENT_BYTES,
    Address,
    Damaged,
    LaterFormat,
    Record,
    dumps,
    loads,
    parse_document,
)


class FileStore:
    """A `Store` in `folder`. Each write replaces a whole file, so readers need no lock."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._warn = WarnOnce()
        self._is_swept = False

    def load(self, address: Address) -> Record | None:
        # Strings, since most keys of a new process are missing, and `Path` would double the cost.
        steps = list(itertools.accumulate([str(self.folder), *_parts_of(address)], "{}/{}".format))
        # An NFS client remembers for up to a minute that a name was missing, unless it finds that
        # the name's folder has changed. Opening a folder makes it look.
        if not os.access(steps[-1], os.F_OK):
            with ignoring_file_errors():
                try:
                    for folder in steps[:-1]:
                        os.close(os.open(folder, os.O_RDONLY | getattr(os, "O_DIRECTORY", 0)))
                    os.lstat(steps[-1])
                except FileNotFoundError:
                    return None
        return self._load(Path(steps[-1]), [])

    def save(self, record: Record) -> bool:
        path = self.path_of(record.address)
        if _has_later_format(path):
            return False
        failures, is_new = self._failures(record.address.tuner), not os.access(path, os.F_OK)
        is_first = is_new and not os.access(path.parents[1], os.F_OK)
        try:
            if is_new:
                make_folder(path.parent, self.folder)
            write_atomically(path, dumps(record))
        except OSError as error:
            if is_an_alarm(error):
                raise
            self._warn(
                "access",
                f"cannot store results in {self.folder} ({error}); they last only for this "
                "process. Set RUDATUNE_CACHE_DIR to a writable folder.",
            )
            return False
        if is_new:
            self._index(record.address.tuner).add(record.address)
        failures.add(record)
        if is_first:
            failures.mark_complete()
        return True

    def remove(self, address: Address) -> None:
        path = self.path_of(address)
        if _has_later_format(path):
            return
        self._index(address.tuner).remove(address)
        try:
            # Only on Windows: elsewhere the same error means that the folder is read-only.
            despite_readers(path.unlink) if os.name == "nt" else path.unlink()
        except (FileNotFoundError, NotADirectoryError):
            return
        except OSError as error:
            self._warn("removal", f"cannot remove {path}: {error}")

    def clear(self, scope: Scope) -> None:
        for record in self.records(scope.tuner, scope.key):
            if scope.holds(record.address):
                self.remove(record.address)

    def existing(self, addresses: Sequence[Address]) -> Iterator[Address]:
        tuners = {address.tuner for address in addresses}
        folders = {tuner: self.folder / "decisions" / _safe_name(tuner) for tuner in tuners}
        folders = {tuner: folder for tuner, folder in folders.items() if os.access(folder, os.F_OK)}
        for address in addresses:
            if folder := folders.get(address.tuner):
                digest = address.digest
                if os.access(f"{folder}/{digest[:2]}/{digest}.json", os.F_OK):
                    yield address

    def records(
        self, tuner: str | None = None, key: str | None = None, unread: list[Unread] | None = None
    ) -> Iterator[Record]:
        unread, top = [] if unread is None else unread, self.folder / "decisions"
        skipped = self._index(tuner).digests_of_other_keys(key) if tuner and key else set()
        for folder in self._list(top, unread) if tuner is None else [top / _safe_name(tuner)]:
            for path in (
                p for part in self._list(folder, unread) for p in self._list(part, unread)
            ):
                is_wanted = path.suffix == ".json" and path.stem not in skipped
                if is_wanted and (record := self._load(path, unread)):
                    if key is not None:
                        self._index(record.address.tuner).add(record.address)
                    if key in (None, record.address.key):
                        yield record

    def failures(self, tuner: str) -> Iterator[Record]:
        index, folder = self._failures(tuner), self.folder / "decisions" / _safe_name(tuner)
        if (digests := index.digests()) is not None:
            paths = (folder / digest[:2] / f"{digest}.json" for digest in digests)
            yield from filter(None, (self._load(path, []) for path in paths))
            return
        unread: list[Unread] = []
        for record in self.records(tuner, None, unread):
            index.add(record)
            yield record
        if os.access(folder, os.F_OK) and all(each.digest for each in unread):
            index.mark_complete()

    def key_lease(self, address: Address) -> Lease:
        return FileLease(self._locks() / f"{address.digest}.lock", transient=True)

    def device_lease(self, unit: str) -> Lease:
        path = self._locks() / f"{_safe_name(f'{unit}@{_machine_id()}')}.lock"
        if not self._is_swept:
            self._is_swept = True
            sweep(path.parent, keep=path)
        return FileLease(path)

    def path_of(self, address: Address) -> Path:
        return self.folder.joinpath(*_parts_of(address))

    def _locks(self) -> Path:
        folder = self.folder / "locks"
        with ignoring_file_errors():  # saving will report it
            make_folder(folder, self.folder)
        return folder

    def _index(self, tuner: str) -> KeyIndex:
        return KeyIndex(self.folder / "keys" / _safe_name(tuner))

    def _failures(self, tuner: str) -> FailureIndex:
        return FailureIndex(self.folder / "failures" / _safe_name(tuner))

    def _list(self, folder: Path, unread: list[Unread]) -> list[Path]:
        try:
            return list(folder.iterdir())
        except OSError as error:
            self._note_failure(error, unread)
            return []

    def _load(self, path: Path, unread: list[Unread]) -> Record | None:
        try:
            record = loads(_read(path))
            if record.address.digest != path.stem:
                raise Damaged("it holds another key's decision")
        except OSError as error:
            self._note_failure(error, unread)
        except Damaged as error:
            self._warn("damage", f"ignoring the damaged result {path}: {error}")
            unread.append(Unread(f"{path} is damaged: {error}", path.stem))
        except LaterFormat as error:
            self._warn("format", f"leaving {path} alone: {error}")
            unread.append(Unread(f"{path}: {error}", path.stem))
        else:
            return record
        return None

    def _note_failure(self, error: OSError, unread: list[Unread]) -> None:
        if is_an_alarm(error):
            raise error
        if error.errno not in (errno.ENOENT, errno.ENOTDIR):
            unread.append(Unread(f"cannot read stored results in {self.folder}: {error}"))
            self._warn("access", unread[-1].reason)


@functools.cache
def _machine_id() -> str:
    """Containers have host names of their own, but share their kernel's boot id."""
    with ignoring_file_errors():
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return platform.node()


def _read(path: Path) -> bytes:
    status = path.stat()
    if not stat.S_ISREG(status.st_mode):  # opening a pipe would block
        raise OSError(f"{path} is not a regular file")
    if status.st_size > MAX_DOCUMENT_BYTES:
        raise Damaged(f"it is larger than {MAX_DOCUMENT_BYTES >> 20} MB")
    return path.read_bytes()


def _has_later_format(path: Path) -> bool:
    try:
        with ignoring_file_errors():
            parse_document(_read(path))
    except ValueError as error:
        return isinstance(error, LaterFormat)
    return False


def _parts_of(address: Address) -> list[str]:
    digest = address.digest
    return ["decisions", _safe_name(address.tuner), digest[:2], f"{digest}.json"]


@functools.lru_cache(maxsize=256)
def _safe_name(text: str) -> str:
    """A file name that hints at `text`. The digest keeps apart texts with the same hint."""
    hint = re.sub(r"[^a-z0-9]+", "_", text.lower())[:40].strip("_")
    return f"{hint}-{short_digest(text)}".lstrip("-")
