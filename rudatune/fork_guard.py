"""A lock that makes `fork` wait until another thread has finished a compile or a lazy import.

A child has only the thread that forked. It would inherit the other's locks, and wait for ever.
"""

from __future__ import annotations

import functools
import os
import pkgutil
import threading
from typing import Any

NO_FORK = threading.RLock()

if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=NO_FORK.acquire, after_in_parent=NO_FORK.release, after_in_child=NO_FORK.release
    )


@functools.cache
def imported(name: str) -> Any:
    """The module `"package.module"` or its member `"package.module:member"`, imported now."""
    with NO_FORK:
        return pkgutil.resolve_name(name)
