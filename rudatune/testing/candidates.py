"""Running a call once with each candidate, so that the losers are tested too."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from rudatune.errors import Unsupported
from rudatune.results.request import Request
from rudatune.tuner.local_tuner import Route, intercept, route_through
from rudatune.tuner.resolver import untuned_choices

T = TypeVar("T")


def each_candidate(call: Callable[[], T]) -> Iterator[tuple[str, T]]:
    """Run `call()` once per candidate of the first set that it executes.

    Yields `(name, result)` for those that do not refuse, also if the heuristic omits them.
    Any other set runs untuned. Nothing is tuned or stored.
    """
    tour = _Tour()
    while True:
        try:
            with intercept(tour.route):
                result = call()
        except _Refused:
            pass
        else:
            if tour.current is None:
                raise ValueError("the call executed no TunableSet, so it has no candidates to try")
            yield tour.current, result
        if not tour.advance():
            return


class _Refused(BaseException):
    """Ends the call. It is no `Exception`, so that the call's own handlers let it pass."""


class _Tour:
    def __init__(self) -> None:
        self._set: tuple[str, str] | None = None
        self._names: Iterator[str] = iter(())
        self._is_running = False
        self.current: str | None = None

    def advance(self) -> bool:
        self.current = next(self._names, None)
        return self.current is not None

    def route(self, request: Request) -> Route:
        this_set = request.address.tuner, request.address.set_name
        if self._set is None:
            self._set = this_set
            self._names = (tunable.name for tunable in request.spec)
            self.advance()
        tunable = request.spec.find(self.current or "")
        if this_set != self._set or self._is_running or tunable is None:
            return route_through(request.tunables, untuned_choices(request, None))
        return functools.partial(self._run, tunable.fn), (tunable.name,)

    def _run(self, fn: Callable[..., Any], *inputs: Any) -> Any:
        self._is_running = True
        try:
            return fn(*inputs)
        except Unsupported:
            raise _Refused from None
        finally:
            self._is_running = False
