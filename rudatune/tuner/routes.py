"""Routes: the table that makes a hit one dictionary look-up."""

from __future__ import annotations

import contextlib
import contextvars
import types
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from rudatune import settings
from rudatune.devices import Device, get_device
from rudatune.errors import Unsupported
from rudatune.results.request import Request
from rudatune.tunable import function_of
from rudatune.tunable_set import AnySet
from rudatune.tuner.account import MAX_KEYS
from rudatune.tuner.adaptive import TimedRoute
from rudatune.tuner.miss import Answer
from rudatune.tuning.select.catalog import untuned_choices

Route = tuple[Callable[..., Any], tuple[str, ...]]  # the winner, and all names in order


class Routes:
    """One tuner's routes, as `table[set's token][device][key]`. A set's routes go when it goes.

    It takes no lock. Instead `generation` rises before every drop, and a route that was worked
    out under an earlier generation is not kept.
    """

    def __init__(self) -> None:
        self.table: dict[object, dict[Any, dict[Any, Route]]] = {}
        self.timed: dict[tuple[object, Any, Any], TimedRoute] = {}  # by token, device and key
        self.traced = types.SimpleNamespace()  # those that are constants of a compiled graph
        self.generation = 0
        self._guesses: list[tuple[dict[Any, Route], Any]] = []  # where each is in the table
        self._sets: dict[object, weakref.ref[AnySet]] = {}
        _all_routes[id(self)] = self

    def add(self, request: Request, device: Device | str, answer: Answer, generation: int) -> None:
        """`device` is as the caller spells it, since that is what a hit looks for."""
        if _interceptions:
            return
        token, key, table, sets = request.tunables._token, request.key, self.table, self._sets
        if answer.timed:  # its calls are no hits, since `adaptive` times each
            if len(self.timed) >= MAX_KEYS:
                self.timed.clear()
            self.timed[token, device, key] = answer.timed
            if generation != self.generation:
                self.timed.pop((token, device, key), None)
            return
        if token not in sets:
            sets[token] = weakref.ref(
                request.tunables, lambda _: (table.pop(token, None), sets.pop(token, None))
            )
        by_key = table.setdefault(token, {}).setdefault(device, {})
        route = route_through(request.tunables, answer.names)
        by_key[key] = route if answer.calls is None else _expiring(route, answer.calls, by_key, key)
        if answer.is_guess:
            self._guesses.append((by_key, key))
        if generation != self.generation:
            by_key.pop(key, None)

    def find_timed(self, tunables: AnySet, device: object, key: object) -> TimedRoute | None:
        """One that is due for a review is dropped, so that this call is a miss."""
        try:
            timed = self.timed.get(place := (tunables._token, device, key))
        except (TypeError, AttributeError):  # the miss path says what is wrong with the call
            return None
        if timed and timed.needs_review():
            self.timed.pop(place, None)
            return None
        return timed

    def drop(self, key: object, device: Device | None, set_name: str | None = None) -> None:
        """Drop one key's routes: on devices of one model or on all, in sets of one name or all.

        Guesses go too, since they may rest on this key's result.
        """
        self._drop_guesses()
        model = device and device._backend.hardware(1)
        for token, reference in self._sets.copy().items():
            if (tunables := reference()) is not None and set_name in (None, tunables.name):
                for spelled, by_key in self.table.get(token, {}).copy().items():
                    if model in (None, get_device(spelled)._backend.hardware(1)):
                        by_key.pop(key, None)

    def drop_all(self) -> None:
        self._drop_guesses()
        self.table.clear()

    def _drop_guesses(self) -> None:
        self.generation += 1
        self.timed.clear()
        guesses, self._guesses = self._guesses, []
        for by_key, key in guesses:
            by_key.pop(key, None)


def _expiring(route: Route, calls: int, by_key: dict[Any, Route], key: object) -> Route:
    """`route`, which drops itself after that many calls."""
    fn, names = route

    def run(*inputs: Any) -> Any:
        nonlocal calls
        if (calls := calls - 1) <= 0:
            by_key.pop(key, None)
        return fn(*inputs)

    return run, names


def route_through(tunables: AnySet, names: tuple[str, ...]) -> Route:
    """The route that starts at the first of `names` that the set has."""
    first = next(filter(None, map(tunables._spec.find, names)))
    try:
        fn = function_of(first)
    except Unsupported:  # from a space's `make`: it will refuse again when it is called
        fn = first.fn
    return fn, names[names.index(first.name) :]


def untuned_route(request: Request) -> Route:
    return route_through(request.tunables, untuned_choices(request, None))


_all_routes: weakref.WeakValueDictionary[int, Routes] = weakref.WeakValueDictionary()
_interceptions: list[object] = []  # in any thread: while there are some, no route is kept
interceptor = contextvars.ContextVar[Callable[[Request], Route] | None]("interceptor", default=None)


@settings.on_change
def _drop_all_routes() -> None:
    for reference in _all_routes.valuerefs():
        if (routes := reference()) is not None:
            routes.drop_all()


@contextlib.contextmanager
def intercept(choose_route: Callable[[Request], Route]) -> Iterator[None]:
    """Have `choose_route` answer every `execute` of this thread, in place of any tuner."""
    _interceptions.append(choose_route)
    token = interceptor.set(choose_route)
    _drop_all_routes()
    try:
        yield
    finally:
        interceptor.reset(token)
        _interceptions.remove(choose_route)
