"""A child process that runs the functions it is sent.

It is a fresh interpreter that never imports the parent's `__main__`, and `multiprocessing` has no
part in it. So it is safe from a script with no guard, a notebook, a daemon or a threaded program.
"""

from __future__ import annotations

import contextlib
import os
import pickle
import signal
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import IO, Any

from rudatune import settings
from rudatune.wakeup import Wakeup

START_LIMIT_SECONDS = 120.0
_POLL_SECONDS = 0.25
_READY = b"rudatune child is ready\n"
_BOOT = (
    "import pickle, sys; sys.path[:] = pickle.load(sys.stdin.buffer); "
    "from rudatune.tuning.processes.child import serve; serve()"
)
_PR_SET_PDEATHSIG = 1


class ChildDied(Exception):
    """The message says how, in words that follow "the process"."""

    def __init__(self, how: str, *, was_killed: bool = False) -> None:
        super().__init__(how)
        self.was_killed = was_killed  # by SIGKILL, which is what the OOM killer sends


class ChildHung(ChildDied):
    """It was ended at a time limit."""


class Child:
    """The parent's handle on one child.

    Start it from a thread that outlives it. Raises `OSError` if no process can be started.
    """

    def __init__(self) -> None:
        if getattr(sys, "frozen", False) or not sys.executable:
            raise OSError("this program has no Python interpreter to start")
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-c", _BOOT],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            start_new_session=True,  # Ctrl-C is for the parent, which then ends the whole group
        )
        self._replies: deque[bytes | None] = deque()  # `None` follows the last
        self._has_replied = Wakeup()
        self._is_set_up = False
        self._closing = threading.Lock()
        try:
            threading.Thread(target=self._read_replies, name="rudatune child", daemon=True).start()
        except RuntimeError as error:  # no more threads may start
            self.close()
            _stream(self._process.stdout).close()
            raise OSError(str(error)) from None

    def call(
        self,
        fn: Callable[..., Any],
        *args: Any,
        limit: float | None = None,
        while_waiting: Callable[[], object] = lambda: None,
    ) -> Any:
        """`fn(*args)` in the child, where `fn` is importable and raises nothing.

        Raises `ChildDied`, or `ChildHung` after `limit` seconds. Either way the process is gone.
        """
        if not self._is_set_up:
            self._is_set_up = True
            self._send(pickle.dumps([entry for entry in sys.path if isinstance(entry, str)]))
            self.call(adopt_settings, settings.configured(), limit=START_LIMIT_SECONDS)
        message = pickle.dumps((fn, args), pickle.HIGHEST_PROTOCOL)
        self._send(len(message).to_bytes(8), message)
        started = time.monotonic()
        while limit is None or (left := started + limit - time.monotonic()) > 0:
            self._has_replied.wait(min(_POLL_SECONDS, left if limit else 1))
            if not self._replies:
                while_waiting()
                continue
            if (reply := self._replies.popleft()) is not None:
                return pickle.loads(reply)
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(1)  # for its own exit status, not that of our kill
            self.close()
            status = self._process.returncode
            raise ChildDied(describe_exit(status), was_killed=status == -9)
        self.close()
        raise ChildHung(f"was ended at the time limit of {limit:g} s")

    def close(self) -> None:
        """End it at once, with any compiler that it has started. Any thread may call this."""
        process = self._process
        with self._closing:
            if process.poll() is None:
                with contextlib.suppress(OSError):
                    if hasattr(os, "killpg"):
                        os.killpg(process.pid, signal.SIGKILL)
                    process.kill()
                process.wait()
            with contextlib.suppress(OSError):
                _stream(process.stdin).close()

    def _send(self, *parts: bytes) -> None:
        pipe = _stream(self._process.stdin)
        with contextlib.suppress(OSError, ValueError):  # it is gone, as the reader will say
            pipe.writelines(parts)
            pipe.flush()

    def _read_replies(self) -> None:
        with _stream(self._process.stdout) as pipe:
            # A start-up file may print before the child takes the pipe for itself.
            if any(line.endswith(_READY) for line in pipe):
                while (reply := _receive(pipe)) is not None:
                    self._replies.append(reply)
                    self._has_replied.set()
        self._replies.append(None)
        self._has_replied.set()


def describe_exit(status: int) -> str:
    if status >= 0:
        return f"exited with status {status}"
    with contextlib.suppress(ValueError):
        return f"crashed with {signal.Signals(-status).name} ({signal.strsignal(-status)})"
    return f"crashed with signal {-status}"


def serve() -> None:
    """The child's side. It ends when the parent closes the pipe, or dies."""
    requests, replies = sys.stdin.buffer, os.fdopen(os.dup(1), "wb")
    sys.stdin = open(os.devnull)  # noqa: PTH123, SIM115 - for as long as the process lasts
    detach_child()
    replies.write(_READY)
    while (message := _receive(requests)) is not None:
        fn, args = pickle.loads(message)
        del message
        reply = pickle.dumps(fn(*args))
        replies.writelines([len(reply).to_bytes(8), reply])
        replies.flush()
    os._exit(0)


def detach_child() -> None:
    """Print nothing, dump no core, and die with the parent even in the middle of a hang."""
    nowhere = os.open(os.devnull, os.O_WRONLY)
    os.dup2(nowhere, 1)
    os.dup2(nowhere, 2)
    if sys.platform != "win32":
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    if sys.platform == "linux":
        import ctypes

        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL), 0, 0, 0)


def adopt_settings(configured: dict[str, Any]) -> None:
    """The parent's, except that a child never tunes: the parent holds the device."""
    settings.configure(**configured)
    mode: settings.ModeName = "frozen" if settings.resolve().uses_store else "off"
    settings.configure(mode=mode, record=None, workers=1, isolate=False)


def _receive(pipe: IO[bytes]) -> bytes | None:
    header = pipe.read(8)
    message = pipe.read(size := int.from_bytes(header))
    return message if len(header) == 8 and len(message) == size else None


def _stream(pipe: IO[bytes] | None) -> IO[bytes]:
    assert pipe is not None
    return pipe
