"""Writing a file that the user has named."""

from __future__ import annotations

from pathlib import Path

from rudatune.atomic_file import write_atomically


def write_output(path: Path, data: bytes) -> None:
    """Atomically, and through a link. A pipe or a device is written to, never replaced."""
    try:
        if path.exists() and not path.is_file():
            path.write_bytes(data)
            return
        target = path.resolve()
        target.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(target, data)
    except OSError as error:  # which would name the draft
        raise OSError(error.errno, error.strerror, str(path)) from None
