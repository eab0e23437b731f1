"""A lease held as a lock on a file, which the system frees if the holder is killed."""

from __future__ import annotations

import contextlib
import errno
import itertools
import os
import sys
import time
from io import FileIO
from pathlib import Path
from typing import Any

from rudatune.interrupts import ignoring_file_errors, is_an_alarm, run_then_release

if sys.platform != "win32":
    import fcntl

HEARTBEAT_SECONDS = 1.0
MARKER_LIFE_SECONDS = 5.0
MOST_SWEPT = 100  # at a time, since a thousand machines may share the folder

_NO_FLOCK = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)
_open_files: set[FileIO] = set()


class FileLease:
    """A `transient` lease deletes its file on release, so that keys leave no files behind.

    It calls `flock` itself, because an interrupt can leave filelock's own mutex held. filelock
    serves on Windows, and on a file system without `flock`. There the lock is a marker file that a
    thread keeps renewing, and a waiter takes it over after `MARKER_LIFE_SECONDS` with no change.
    """

    def __init__(self, path: Path, *, transient: bool = False) -> None:
        self._path, self._is_transient = path, transient
        self._file: FileIO | None = None
        self._fallback: Any = None
        self._is_held = False
        self._last_heartbeat = 0.0
        self._process = os.getpid()

    def acquire(self) -> bool:
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            is_taken = None if self._fallback else self._flock()
            self._is_held = self._take_fallback() if is_taken is None else is_taken
        except OSError as error:
            if is_an_alarm(error):
                raise
            return True  # nothing can be shared here; saving will say so
        self.heartbeat()
        return self._is_held

    def heartbeat(self) -> None:
        if self._is_held and time.monotonic() - self._last_heartbeat >= HEARTBEAT_SECONDS:
            self._last_heartbeat = time.monotonic()
            with ignoring_file_errors():
                self._path.touch()

    def progress(self) -> object:
        # NFS may answer `stat` from its cache for a minute, but asks the server on `open`.
        with ignoring_file_errors(), self._path.open("rb") as file:
            return os.fstat(file.fileno()).st_mtime_ns
        return None

    def release(self) -> None:
        if self._process != os.getpid():  # a forked child must not free what its parent holds
            return
        was_held, self._is_held = self._is_held, False
        if was_held and self._is_transient:
            with ignoring_file_errors():
                self._path.unlink()
        self._close()
        if self._fallback is not None:
            with ignoring_file_errors():
                self._fallback.release(force=True)

    def _flock(self) -> bool | None:
        """Whether it took the lock, or `None` if there is no `flock` here."""
        while sys.platform != "win32":
            self._close()
            self._file = FileIO(self._path, "a", opener=_open_without_following_links)
            _open_files.add(self._file)
            try:
                fcntl.flock(self._file.fileno(), fcntl.LOCK_EX | fcntl.LOCK_NB)
                if os.path.samestat(os.fstat(self._file.fileno()), self._path.stat()):
                    return True
            except FileNotFoundError:
                continue  # its last holder has deleted the file, so lock the next of that name
            except OSError as error:
                self._close()
                if error.errno not in (*_NO_FLOCK, errno.EAGAIN, errno.EACCES):
                    raise
                return None if error.errno in _NO_FLOCK else False
        return None

    def _close(self) -> None:
        if self._file is not None:
            if sys.platform != "win32" and not self._file.closed:
                with ignoring_file_errors():  # a process that is just starting may share the file
                    fcntl.flock(self._file.fileno(), fcntl.LOCK_UN)
            self._file.close()
            _open_files.discard(self._file)

    def _take_fallback(self) -> bool:
        import filelock  # slow to import

        if self._fallback is None and sys.platform == "win32":
            self._fallback = filelock.FileLock(self._path, thread_local=False)
        elif self._fallback is None:
            marker, life = self._path.with_suffix(".marker"), MARKER_LIFE_SECONDS
            self._fallback = filelock.SoftFileLease(marker, lease_duration=life, thread_local=False)
        with contextlib.suppress(filelock.Timeout):
            return bool(self._fallback.acquire(blocking=False))
        return False


def sweep(folder: Path, keep: Path) -> None:
    """Delete lock files that nobody holds: those of killed processes and of former machines."""
    with ignoring_file_errors():
        others = (path for path in folder.glob("*.lock") if path != keep)
        for path in itertools.islice(others, MOST_SWEPT):
            lease = FileLease(path, transient=True)
            run_then_release(lease.acquire, lease.release)


def _open_without_following_links(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_NOFOLLOW | os.O_NONBLOCK, 0o666)


def _close_after_fork() -> None:
    """Else a killed holder's lock would last as long as its children."""
    while _open_files:
        _open_files.pop().close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_close_after_fork)
