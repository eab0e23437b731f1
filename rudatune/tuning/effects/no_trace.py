"""Running trials so that the caller's generators, warnings and PyTorch hooks never see them."""

from __future__ import annotations

import contextlib
import contextvars
import sys
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from rudatune.store.record import Address
from rudatune.tuning.effects.generators import SharedGenerators

# The keys for which this thread is running trials, the outermost first.
on_trial = contextvars.ContextVar[tuple[Address, ...]]("on_trial", default=())


@contextlib.contextmanager
def leaving_no_trace(address: Address, named: Sequence[Any] = ()) -> Iterator[SharedGenerators]:
    """Around all of a tuning or a check, the author's `input_fn` and `check` included.

    `named` are the random generators that the reference reaches, and that are not copied.
    """
    with contextlib.ExitStack() as stack:
        stack.callback(on_trial.set, on_trial.get())
        on_trial.set((*on_trial.get(), address))
        if "torch" in sys.modules:
            from rudatune.tuning.effects.torch_state import outside_callers_hooks

            stack.enter_context(outside_callers_hooks())
        stack.enter_context(_without_warnings())
        generators = SharedGenerators(named)
        stack.callback(generators.rewind)
        yield generators


def silently(fn: Callable[..., Any], *inputs: Any) -> Any:
    with _without_warnings():
        return fn(*inputs)


class _InThisThread:
    """Takes the place of a filter's pattern for messages."""

    def __init__(self, pattern: Any) -> None:
        self._pattern, self._thread = pattern, threading.get_ident()

    def match(self, text: str) -> bool:
        is_here = threading.get_ident() == self._thread
        return is_here and (self._pattern is None or bool(self._pattern.match(text)))


@contextlib.contextmanager
def _without_warnings() -> Iterator[None]:
    """Hide this thread's warnings. Those that the program has made errors still are.

    `catch_warnings` would hide other threads' too, undo their changes to the filters, and have
    the warnings that are shown only once shown again.
    """
    filters: Any = warnings.filters
    added = [
        ("error" if action == "error" else "ignore", _InThisThread(pattern), *rest)
        for action, pattern, *rest in [*filters, ("ignore", None, Warning, None, 0)]
        if not isinstance(pattern, _InThisThread | str)
    ]
    try:
        filters[:0] = added
        yield
    finally:
        for each in added:
            with contextlib.suppress(ValueError):
                filters.remove(each)
