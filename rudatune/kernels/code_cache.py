"""Compiled code on disk. A file that is missing, damaged or unwritable only costs a compile."""

from __future__ import annotations

import hashlib
from pathlib import Path

from rudatune.atomic_file import write_atomically
from rudatune.log import log

_DIGEST_BYTES = 32


def read_code(path: Path | None) -> bytes | None:
    """What `write_code` left there, or `None`."""
    if path is None:
        return None
    try:
        stored = path.read_bytes()
    except OSError:
        return None
    digest, code = stored[:_DIGEST_BYTES], stored[_DIGEST_BYTES:]
    return code if digest == hashlib.sha256(code).digest() else None


def write_code(path: Path | None, code: bytes) -> None:
    """Atomic, so that processes may compile the same thing at once."""
    if path is None:
        return
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, hashlib.sha256(code).digest() + code)
    except OSError as error:
        log.debug("compiled code is not kept: %s", error)
