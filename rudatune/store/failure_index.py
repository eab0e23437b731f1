"""Which records of a folder show a candidate wrong or failing, so that finding them reads few."""

from __future__ import annotations

import re
from pathlib import Path

from rudatune.atomic_file import write_atomically
from rudatune.interrupts import ignoring_file_errors
from rudatune.store.key_format import canonical_json
from rudatune.store.key_index import short_digest
from rudatune.store.record import Record

_COMPLETE = "complete"


class FailureIndex:
    """Up to 16 files for each broken candidate, each with the digest of one such record."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def add(self, record: Record) -> None:
        digest = record.address.digest
        for name in record.broken_names:
            candidate = [*record.address._replace(key=""), name, record.sources.get(name)]
            self._write(short_digest(canonical_json(candidate)) + digest[-1], digest)

    def mark_complete(self) -> None:
        """Every record has been added. Those of release 0.1 were written without an index."""
        with ignoring_file_errors():
            (self._folder / _COMPLETE).mkdir(parents=True, exist_ok=True)

    def digests(self) -> set[str] | None:
        """`None` unless the index is complete."""
        with ignoring_file_errors():
            if (self._folder / _COMPLETE).is_dir():
                found = (path.read_bytes() for path in self._folder.iterdir() if path.is_file())
                return {text.decode() for text in found if re.fullmatch(b"[0-9a-f]{32}", text)}
        return None

    def _write(self, name: str, text: str) -> None:
        with ignoring_file_errors():
            self._folder.mkdir(parents=True, exist_ok=True)
            write_atomically(self._folder / name, text.encode())
