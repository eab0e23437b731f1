"""Routes: the table that makes a hit one dictionary look-up."""

from __future__ import annotations

import contextlib
import contextvars
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import attrs

from rudatune import settings
from rudatune.devices import Device, get_device
from rudatune.results.request import Request
from rudatune.tunable_set import AnySet
from rudatune.tuner.hit.answer import MISS, Answer, Caller, Function, RunnersUp
from rudatune.tuner.hit.signature_table import Hit, SignatureTable
from rudatune.tuner.schedule import MAX_KEYS, Countdown, put_within
from rudatune.values.signature.atoms import are_unrolled, torch_settings

# The candidate, unless no graph may be built around it; those that answer if it refuses; and the
# function that runs a call, or else the countdown if a call needs only that and the candidate.
# It is a plain tuple for speed.
Route = tuple[Function | None, RunnersUp, Hit | None, Countdown | None]


class _Origin(NamedTuple):
    """What a key's route was made from."""

    choice: object  # routes made from equal ones share their signatures
    table: SignatureTable | None


@attrs.define(eq=False)
class _SetRoutes:
    tunables: weakref.ref[AnySet]
    origins: dict[tuple[Any, Any], _Origin] = attrs.field(factory=dict)  # by device and key
    predicted: set[tuple[Any, Any]] = attrs.field(factory=set)
    shortcuts: SignatureTable | None = None


class Routes:
    """One tuner's routes, as `table[set's token][device][key]`. A set's routes go when it goes.

    It takes no lock. Instead `generation` rises before every drop, and a route that was worked
    out under an earlier generation is not kept.
    """

    def __init__(self) -> None:
        self.table: dict[object, dict[Any, dict[Any, Route]]] = {}
        # By token, for a set whose key follows from the signature: a hit that needs no key.
        self.shortcuts: dict[object, Hit] = {}
        self.generation = 0
        self._sets: dict[object, _SetRoutes] = {}
        _all_routes[id(self)] = self

    def caller_for(self, request: Request, answer: Answer) -> Caller:
        label = f"{request.address.tuner} refuses these inputs of {request.key!r}"
        return Caller(request.spec, answer, label, request.sources.captured)

    def add(
        self, request: Request, device: object, caller: Caller, choice: object, generation: int
    ) -> None:
        """`device` is as the caller spells it, since that is what a hit looks for."""
        if _interceptions or not _names_one_device(device):
            return
        answer, own, place = caller.answer, self._of_set(request.tunables), (device, request.key)
        before = own.origins.get(place)
        table = before.table if before and before.choice == choice else None
        if answer.is_by_signature:
            table = table or SignatureTable(request.sources.captured)
            table.add(request.signature.atoms, caller)
        elif request.holds_tensors:
            table = SignatureTable(None)
            table.add(torch_settings(), caller)
        else:
            table = None
        fn = caller.fn if answer.is_traceable else None
        route: Route = fn, caller.runners_up, caller.hit, None
        if table is not None:
            route = fn, caller.runners_up, table.make_hit(request.inputs), None
        elif caller.is_plain and answer.is_traceable:
            route = fn, caller.runners_up, None, answer.countdown
        if before is not None and before.choice != choice:
            self._drop_shortcuts(request.tunables._token, own)
        by_key = self.table.setdefault(request.tunables._token, {}).setdefault(device, {})
        put_within(by_key, request.key, route, MAX_KEYS)
        put_within(own.origins, place, _Origin(choice, table), 2 * MAX_KEYS)
        if answer.is_prediction:
            own.predicted.add(place)
        self._add_shortcut(request, own, caller)
        if generation != self.generation:
            self._drop_place(request.tunables._token, own, place)

    def plain_caller(self, tunables: AnySet, device: object, key: object) -> Caller | None:
        """What answers a key's calls on tensors, if they are neither checked nor timed."""
        origin = self._of_set(tunables).origins.get((device, key))
        return origin.table.find_plain(torch_settings()) if origin and origin.table else None

    def drop(self, key: object, device: Device | None, set_name: str | None = None) -> None:
        """Drop one key's routes: on devices of one model or on all, in sets of one name or all."""
        self.generation += 1
        model = device and device._backend.hardware(1)
        for token, own in self._sets.copy().items():
            if (tunables := own.tunables()) is not None and set_name in (None, tunables.name):
                for spelled in list(self.table.get(token, ())):
                    if model in (None, get_device(spelled)._backend.hardware(1)):
                        self._drop_place(token, own, (spelled, key))

    def drop_predictions(self) -> None:
        self.generation += 1
        for token, own in self._sets.copy().items():
            places, own.predicted = own.predicted, set()
            for place in list(places):
                self._drop_place(token, own, place)

    def drop_all(self) -> None:
        self.generation += 1
        for table in self.table, self.shortcuts, self._sets:
            table.clear()

    def _of_set(self, tunables: AnySet) -> _SetRoutes:
        token, tables = tunables._token, (self.table, self.shortcuts, self._sets)
        if (own := self._sets.get(token)) is None:
            reference = weakref.ref(tunables, lambda _: [each.pop(token, None) for each in tables])
            own = self._sets[token] = _SetRoutes(reference)
        return own

    def _add_shortcut(self, request: Request, own: _SetRoutes, caller: Caller) -> None:
        is_settled = caller.answer.timing is None and not caller.answer.waiting
        if request.spec.key_follows_signature and is_settled and are_unrolled(request.inputs):
            own.shortcuts = own.shortcuts or SignatureTable(request.sources.captured)
            own.shortcuts.add(request.signature.atoms, caller, may_vary=False)
            hit = own.shortcuts.make_hit(request.inputs, only_these_types=True)
            self.shortcuts[request.tunables._token] = hit

    def _drop_place(self, token: object, own: _SetRoutes, place: tuple[Any, Any]) -> None:
        self.table.get(token, {}).get(place[0], {}).pop(place[1], None)
        if own.origins.pop(place, None) is not None:
            self._drop_shortcuts(token, own)

    def _drop_shortcuts(self, token: object, own: _SetRoutes) -> None:
        self.shortcuts.pop(token, None)
        own.shortcuts = None


def _names_one_device(device: object) -> bool:
    """Not so for an array, nor for `torch.device("cuda")`, which is whichever is current."""
    if type(device).__name__ == "device" and type(device).__module__ == "torch":
        return str(device) == "cpu" or device.index is not None  # type: ignore[attr-defined]
    return isinstance(device, Device | str)


def no_shortcut(inputs: object, stream: object) -> Any:
    return MISS


_all_routes: weakref.WeakValueDictionary[int, Routes] = weakref.WeakValueDictionary()
_interceptions: list[object] = []  # in any thread: while there are some, no route is kept
Interceptor = Callable[[Request], Any]
interceptor = contextvars.ContextVar[Interceptor | None]("interceptor", default=None)


@settings.on_change
def _drop_all_routes() -> None:
    for reference in _all_routes.valuerefs():
        if (routes := reference()) is not None:
            routes.drop_all()


@contextlib.contextmanager
def intercept(run: Interceptor) -> Iterator[None]:
    """Have `run` answer every `execute` of this thread, in place of any tuner."""
    _interceptions.append(run)
    token = interceptor.set(run)
    _drop_all_routes()
    try:
        yield
    finally:
        interceptor.reset(token)
        _interceptions.remove(run)
