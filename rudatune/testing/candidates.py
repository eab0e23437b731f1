"""Running a call once with each candidate, so that the losers are tested too."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from rudatune.errors import Unsupported
from rudatune.results.request import Request
from rudatune.tuner.hit.routes import intercept
from rudatune.tuning.select.catalog import run_untuned

T = TypeVar("T")


def each_candidate(call: Callable[[], T]) -> Iterator[tuple[str, T]]:
    """Run a call once per candidate of the first set that it executes, to test them all.

    Any other set runs untuned. Nothing is tuned or stored.

    Args:
        call: Takes no arguments, and executes the set.

    Yields:
        `(name, result)` for each candidate that does not refuse, also if the heuristic omits it.

    Raises:
        ValueError: The call executes no set.

    Example:
        >>> from rudatune import LocalTuner, Tunable, TunableSet
        >>> tunables = TunableSet(type).with_(Tunable("abs", abs)).with_(Tunable("same", int))
        >>> dict(each_candidate(lambda: LocalTuner("example").execute("cpu", tunables, (-1,))))
        {'abs': 1, 'same': -1}
    """
    router = _Router()
    while True:
        try:
            with intercept(router.route):
                result = call()
        except _Refused:
            pass
        else:
            if router.current is None:
                raise ValueError("the call executed no TunableSet, so it has no candidates to try")
            yield router.current, result
        if not router.advance():
            return


class _Refused(BaseException):
    """Ends the call. It is no `Exception`, so that the call's own handlers let it pass."""


class _Router:
    """Routes the first set that is executed to each of its candidates in turn."""

    def __init__(self) -> None:
        self._set: tuple[str, str] | None = None
        self._names: Iterator[str] = iter(())
        self._is_running = False
        self.current: str | None = None

    def advance(self) -> bool:
        self.current = next(self._names, None)
        return self.current is not None

    def route(self, request: Request) -> Any:
        this_set = request.address.tuner, request.address.set_name
        if self._set is None:
            self._set = this_set
            self._names = (tunable.name for tunable in request.spec)
            self.advance()
        tunable = request.spec.find(self.current or "")
        if this_set != self._set or self._is_running or tunable is None:
            return run_untuned(request)
        return self._run(tunable.fn, *request.inputs)

    def _run(self, fn: Callable[..., Any], *inputs: Any) -> Any:
        self._is_running = True
        try:
            return fn(*inputs)
        except Unsupported:
            raise _Refused from None
        finally:
            self._is_running = False
