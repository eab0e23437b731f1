"""Compiled code on disk. A file that is missing, damaged or unwritable only costs a compile."""

from __future__ import annotations

import contextlib
import hashlib
import logging
import uuid
from pathlib import Path

_log = logging.getLogger("rudatune")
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
    draft = path.with_suffix(f".{uuid.uuid4().hex}.tmp")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        draft.write_bytes(hashlib.sha256(code).digest() + code)
        draft.replace(path)
    except OSError as error:
        _log.debug("compiled code is not kept: %s", error)
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()
