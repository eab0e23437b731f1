"""Which records of a folder belong to which key, so that finding one key's reads no other."""

from __future__ import annotations

import hashlib
from pathlib import Path

from rudatune.interrupts import ignoring_file_errors
from rudatune.store.record import Address


class KeyIndex:
    """An empty folder named `KEY-DIGEST` for each record, so that one listing reads all of it.

    It is only a hint. A record that it lacks, as those of earlier releases, has to be read.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def add(self, address: Address) -> None:
        with ignoring_file_errors():
            self._path_of(address).mkdir(parents=True)

    def remove(self, address: Address) -> None:
        with ignoring_file_errors():
            self._path_of(address).rmdir()

    def digests_of_other_keys(self, key: str) -> set[str]:
        wanted = short_digest(key)
        with ignoring_file_errors():
            names = (path.name.partition("-") for path in self._folder.iterdir())
            return {digest for its_key, _, digest in names if its_key != wanted}
        return set()

    def _path_of(self, address: Address) -> Path:
        return self._folder / f"{short_digest(address.key)}-{address.digest}"


def short_digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()[:16]
