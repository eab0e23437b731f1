"""Changing PyTorch's `fp32_precision` flags for a moment, and leaving them as they were.

An operation's flag may inherit from its back end's, and that from the global one. Reading a flag
gives the value in force, so writing that back would end the inheritance.
"""

from __future__ import annotations

import contextlib
import sys
import threading
from collections.abc import Iterator
from typing import Any

_lock = threading.RLock()


@contextlib.contextmanager
def overridden(backend: Any, operation: Any, precision: str) -> Iterator[None]:
    """Puts `precision` in force for `operation`, and for all that inherit from the same flags.

    It works from the global flag down. A flag that then still differs has a value of its own, which
    can be put back. The flags are global, so this affects other threads too.
    """
    with _lock, contextlib.ExitStack() as undo:
        undo.enter_context(sys.modules["torch"].backends.flags(fp32_precision=precision))
        for flags in backend, operation:
            if (own := flags.fp32_precision) != precision:
                undo.callback(setattr, flags, "fp32_precision", own)
                flags.fp32_precision = precision
        yield


def own_precision(backend: Any, operation: Any) -> str:
    """The value to write back to `operation`'s flag: `"none"` if it inherits."""
    precision: str = operation.fp32_precision
    if precision == "none" or precision != backend.fp32_precision:
        return precision
    # It equals its parent. Only a change to the parent shows whether it follows.
    with overridden(backend, backend, "none"):
        return str(operation.fp32_precision)
