"""Writing files safely: a reader sees the old text or the new, and a cache starts private."""

from __future__ import annotations

import contextlib
import errno
import os
import time
from collections.abc import Callable
from pathlib import Path

READER_SECONDS = 5.0


def write_atomically(path: Path, data: bytes, mode: int | None = None) -> None:
    """`mode` is the new file's permissions, if they are not to follow the umask."""
    # Random, since machines that share a folder repeat each other's process numbers.
    draft = path.with_name(f".{os.urandom(8).hex()}.tmp")
    try:
        if mode is not None:
            draft.touch(0o600)
        draft.write_bytes(data)
        if mode is not None:
            with contextlib.suppress(PermissionError):  # FAT and some network shares have no modes
                draft.chmod(mode)
        despite_readers(lambda: draft.replace(path))
    except BaseException:
        with contextlib.suppress(OSError):
            draft.unlink()
        raise


def make_folder(folder: Path, cache: Path) -> None:
    """Make `folder` in `cache`, which is private to this user unless it was there already.

    Folders within it follow the umask, so that users can share a cache that they have opened up.
    """
    cache.mkdir(0o700, parents=True, exist_ok=True)
    folder.mkdir(parents=True, exist_ok=True)


def despite_readers(change: Callable[[], object]) -> None:
    """Windows refuses to replace or delete a file while it is being read, so try for a while."""
    deadline = time.monotonic() + READER_SECONDS
    while True:
        try:
            change()
            return
        except PermissionError as error:
            if error.errno == errno.EPERM or time.monotonic() > deadline:
                raise
        time.sleep(0.01)
