"""A lease held as a lock on a file, which the system frees if the holder is killed."""

from __future__ import annotations

import contextlib
import os
import time
from pathlib import Path
from typing import Any

HEARTBEAT_SECONDS = 1.0


class FileLease:
    """A `transient` lease deletes its file on release, so that keys leave no files behind."""

    def __init__(self, path: Path, *, transient: bool = False) -> None:
        self._path, self._is_transient = path, transient
        self._lock: Any = None
        self._last_heartbeat = 0.0
        self._process = os.getpid()

    def acquire(self) -> bool:
        import filelock  # slow to import, and only a tuning needs it

        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            lock = filelock.FileLock(self._path, thread_local=False)
            lock.acquire(blocking=False)
        except filelock.Timeout:
            return False
        except (OSError, NotImplementedError):
            return True  # nothing can be shared here; saving will say so
        self._lock = lock
        self.heartbeat()
        return True

    def heartbeat(self) -> None:
        if self._lock is not None and time.monotonic() - self._last_heartbeat >= HEARTBEAT_SECONDS:
            self._last_heartbeat = time.monotonic()
            with contextlib.suppress(OSError):
                os.utime(self._path)

    def progress(self) -> object:
        try:
            return self._path.stat().st_mtime_ns
        except OSError:
            return None

    def release(self) -> None:
        # A forked child shares the lock, and must not free it under its parent.
        if self._lock is not None and self._process == os.getpid():
            with contextlib.suppress(OSError):
                if self._is_transient:
                    self._path.unlink()
            with contextlib.suppress(OSError):
                self._lock.release()
            self._lock = None
