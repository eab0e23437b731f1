"""Making `fork` wait until another thread has finished a compile or a lazy import.

A child has only the thread that forked. It would inherit the other's locks, and wait for ever.
"""

from __future__ import annotations

import functools
import logging  # noqa: F401 - so that its fork hook is registered before ours
import os
import pkgutil
import sys
import threading
import time
from types import FrameType
from typing import Any

LONGEST_IMPORT_SECONDS = 30  # the importing thread may itself be waiting for the one that forks

NO_FORK = threading.RLock()


def _before_fork() -> None:
    deadline = time.monotonic() + LONGEST_IMPORT_SECONDS
    while True:
        NO_FORK.acquire()
        frames = sys._current_frames()
        del frames[threading.get_ident()]
        if not any(map(_imports_for_us, frames.values())) or time.monotonic() > deadline:
            return
        NO_FORK.release()
        time.sleep(0.005)


def _imports_for_us(frame: FrameType | None) -> bool:
    """Whether a thread is in an import that began under our code, perhaps in a library's."""
    is_importing = False
    while frame is not None:
        if is_importing and str(frame.f_globals.get("__name__")).startswith("rudatune."):
            return True
        is_importing |= frame.f_code.co_filename == "<frozen importlib._bootstrap>"
        frame = frame.f_back
    return False


# The hook registered last runs first. Ours must run before logging's takes its lock, or the thread
# that we wait for would block in `getLogger`.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork, after_in_parent=NO_FORK.release, after_in_child=NO_FORK.release
    )


@functools.cache
def imported(name: str) -> Any:
    """The module `"package.module"` or its member `"package.module:member"`, imported now."""
    with NO_FORK:
        return pkgutil.resolve_name(name)
