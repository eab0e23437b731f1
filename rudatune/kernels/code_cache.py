"""Compiled code on disk. A file that is missing, damaged or unwritable only costs a compile."""

from __future__ import annotations

import functools
import hashlib
import os
from pathlib import Path

from rudatune.atomic_file import make_folder, write_atomically
from rudatune.log import log

USER = os.geteuid() if hasattr(os, "geteuid") else None  # Windows has no such owners or modes
_DIGEST_BYTES = 32
_ONLY_A_PLAIN_FILE = getattr(os, "O_NOFOLLOW", 0) | getattr(os, "O_NONBLOCK", 0)


@functools.cache
def source_digest() -> str:
    """Of all the kernels' source, so that no edit or upgrade can leave old machine code in use."""
    digest = hashlib.sha256()
    for path in sorted(Path(__file__).parent.rglob("*.py")):
        digest.update(hashlib.sha256(path.read_bytes()).digest())
    return digest.hexdigest()


def read_code(path: Path | None) -> bytes | None:
    """What `write_code` left there, or `None`. It will run, so it must be this user's alone."""
    if path is None:
        return None
    try:
        with open(path, "rb", opener=_open_plain_file) as file:
            found = os.fstat(file.fileno())
            if USER is not None and (found.st_uid != USER or found.st_mode & 0o022):
                log.debug("%s is not loaded: another user could have written it", path)
                return None
            stored = file.read() or b""
    except OSError:
        return None
    digest, code = stored[:_DIGEST_BYTES], stored[_DIGEST_BYTES:]
    return code if digest == _digest(path, code) else None


def _open_plain_file(path: str, flags: int) -> int:
    return os.open(path, flags | _ONLY_A_PLAIN_FILE)


def _digest(path: Path, code: bytes) -> bytes:
    """With the name, so that one kernel's file cannot be renamed to pass for another's."""
    return hashlib.sha256(path.name.encode() + code).digest()


def write_code(path: Path | None, code: bytes) -> None:
    """Atomic, so that processes may compile the same thing at once."""
    if path is None:
        return
    try:
        make_folder(path.parent, cache=path.parent.parent.parent)  # as in CACHE/kernels/cpu
        write_atomically(path, _digest(path, code) + code, 0o644)
    except OSError as error:
        log.debug("compiled code is not kept: %s", error)
