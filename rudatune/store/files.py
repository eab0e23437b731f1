"""The default store: one JSON file per decision, in a folder that machines may share."""

from __future__ import annotations

import contextlib
import hashlib
import platform
import re
import stat
from collections.abc import Iterator
from pathlib import Path

from rudatune.atomic_file import write_atomically
from rudatune.log import WarnOnce
from rudatune.store.file_lease import FileLease
from rudatune.store.protocol import Lease
from rudatune.store.record import (
    MAX_DOCUMENT_BYTES,
    Address,
    Damaged,
    LaterFormat,
    Record,
    dumps,
    loads,
)


class FileStore:
    """A `Store` in `folder`. Each write replaces a whole file, so readers need no lock."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._warn = WarnOnce()

    def load(self, address: Address) -> Record | None:
        return self._load(self.path_of(address))

    def save(self, record: Record) -> bool:
        path = self.path_of(record.address)
        if _has_later_format(path):
            return False
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(path, dumps(record))
        except OSError as error:
            self._warn(
                "access",
                f"cannot store results in {self.folder} ({error}); they last only for this "
                "process. Set RUDATUNE_CACHE_DIR to a writable folder.",
            )
            return False
        return True

    def remove(self, address: Address) -> None:
        path = self.path_of(address)
        if _has_later_format(path):
            return
        try:
            path.unlink()
        except (FileNotFoundError, NotADirectoryError):
            return
        except OSError as error:
            self._warn("removal", f"cannot remove {path}: {error}")

    def records(self, tuner: str | None = None) -> Iterator[Record]:
        folder = "*" if tuner is None else _safe_name(tuner)
        with contextlib.suppress(OSError):
            for path in (self.folder / "decisions").glob(f"{folder}/*/*.json"):
                if record := self._load(path):
                    yield record

    def key_lease(self, address: Address) -> Lease:
        return FileLease(self.folder / "locks" / f"{address.digest}.lock", transient=True)

    def device_lease(self, unit: str) -> Lease:
        return FileLease(self.folder / "locks" / f"{_safe_name(f'{unit}@{platform.node()}')}.lock")

    def path_of(self, address: Address) -> Path:
        digest = address.digest
        tuner = _safe_name(address.tuner)
        return self.folder / "decisions" / tuner / digest[:2] / f"{digest}.json"

    def _load(self, path: Path) -> Record | None:
        try:
            record = loads(_read(path))
            if record.address.digest != path.stem:
                raise Damaged("it holds another key's decision")
        except (FileNotFoundError, NotADirectoryError):
            return None
        except OSError as error:
            self._warn("access", f"cannot read stored results in {self.folder}: {error}")
        except Damaged as error:
            self._warn("damage", f"ignoring the damaged result {path}: {error}")
        except LaterFormat as error:
            self._warn("format", f"leaving {path} alone: {error}")
        else:
            return record
        return None


def _read(path: Path) -> bytes:
    status = path.stat()
    if not stat.S_ISREG(status.st_mode):  # opening a pipe would block
        raise OSError(f"{path} is not a regular file")
    if status.st_size > MAX_DOCUMENT_BYTES:
        raise Damaged(f"it is larger than {MAX_DOCUMENT_BYTES >> 20} MB")
    return path.read_bytes()


def _has_later_format(path: Path) -> bool:
    try:
        loads(_read(path))
    except (OSError, ValueError) as error:
        return isinstance(error, LaterFormat)
    return False


def _safe_name(text: str) -> str:
    """A file name that hints at `text`. The digest keeps apart texts with the same hint."""
    hint = re.sub(r"[^a-z0-9]+", "_", text.lower())[:40].strip("_")
    digest = hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()[:16]
    return f"{hint}-{digest}".lstrip("-")
