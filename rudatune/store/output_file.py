"""Writing a file that the user has named."""

from __future__ import annotations

import stat
from pathlib import Path

from rudatune.atomic_file import write_atomically


def write_output(path: Path, data: bytes) -> None:
    """Atomically, through a link, and keeping its mode. A pipe or a device is written to."""
    try:
        if path.exists() and not path.is_file():
            path.write_bytes(data)
            return
        target = path.resolve()
        target.parent.mkdir(parents=True, exist_ok=True)
        mode = stat.S_IMODE(target.stat().st_mode) if target.exists() else None
        write_atomically(target, data, mode)
    except OSError as error:  # which would name the draft
        raise OSError(error.errno, error.strerror, str(path)) from None
