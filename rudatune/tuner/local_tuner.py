"""`LocalTuner`: the hit path, and handing a miss on."""

from __future__ import annotations

import contextlib
import contextvars
import functools
import os
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path
from types import FunctionType
from typing import Any, TypeVar, TypeVarTuple, Unpack

import attrs

from rudatune import settings as settings_module
from rudatune.decision import Decision
from rudatune.devices import Device, get_device
from rudatune.devices.arrays import stream_handle
from rudatune.errors import TuningError, Unsupported
from rudatune.results.request import Request
from rudatune.results.shipped import Shipped, ShippedFile
from rudatune.settings import SettingsArguments, resolve, validate
from rudatune.store.export import write_export
from rudatune.store.key_format import encode_key
from rudatune.store.record import Address
from rudatune.tunable import check_name, function_of
from rudatune.tunable_set import AnySet, TunableSet
from rudatune.tuner.builds import Builds
from rudatune.tuner.resolver import Resolver

Ins = TypeVarTuple("Ins")
Args = TypeVarTuple("Args")
K = TypeVar("K")
Out = TypeVar("Out")
Built = TypeVar("Built")

Route = tuple[Callable[..., Any], tuple[str, ...]]  # the winner, and all names in order

_EVERY: Any = object()


@attrs.frozen
class Stats:
    tunings: int  # keys tuned
    loads: int  # results read from the store or a shipped file
    seconds: float  # spent tuning


class _Era:
    """Marks the routes that still hold. Whatever may change a winner starts a new one."""

    def __init__(self, tuner: LocalTuner) -> None:
        self._tuner = weakref.ref(tuner)

    @property
    def is_over(self) -> bool:
        return (tuner := self._tuner()) is None or tuner._era is not self


class LocalTuner:
    """Finds the fastest right candidate for each key and device, and remembers it across runs.

    It does nothing until it is used. Change `version` to drop stored results. `shipped` is an
    exported file, read when the store has no result. Its own `settings` are the weakest.
    """

    def __init__(
        self,
        name: str,
        version: str = "",
        *,
        shipped: ShippedFile | None = None,
        **settings: Unpack[SettingsArguments],
    ) -> None:
        check_name(name, "a tuner's name")
        if not isinstance(version, str):
            raise TypeError(f"a tuner's version must be a string, not {type(version).__name__}")
        self._name, self._version, self._shipped = name, version, shipped
        self._settings = validate(settings)
        self._resolver = Resolver(None if shipped is None else Shipped(shipped))
        self._builds = Builds()
        self._plain_builds: dict[tuple[object, object], Any] = {}
        self._era = _Era(self)
        _tuners[id(self)] = self

    @property
    def name(self) -> str:
        return self._name

    @property
    def version(self) -> str:
        return self._version

    @property
    def stats(self) -> Stats:
        """`.tunings`, `.loads`, and `.seconds` spent tuning, so far."""
        return Stats(self._resolver.tunings, self._resolver.loads, self._resolver.seconds)

    def init_for_device(
        self, device: Device | str, build: Callable[[Device, *Args], Built], *args: *Args
    ) -> Built:
        """`build(device, *args)`, once per device, function and arguments.

        What a lambda or a partial captures counts as arguments.
        """
        built: Built
        if not args:
            try:
                built = self._plain_builds[device, build]
            except (KeyError, TypeError):
                pass
            else:
                return built
        built = self._builds.get(get_device(device), build, args)
        at_top_level = isinstance(build, FunctionType) and "<" not in build.__code__.co_qualname
        if at_top_level and not args and isinstance(device, Device | str):
            self._plain_builds[device, build] = built
        return built

    def execute(
        self,
        device: Device | str,
        tunables: TunableSet[K, Out, *Ins],
        inputs: tuple[*Ins],
        *,
        stream: object = None,
    ) -> Out:
        """Run the winner once on `inputs`, tuning first if this key has none."""
        try:
            key = tunables._key_fn(*inputs)
        except Exception:
            _check_call(tunables, inputs)
            raise
        try:
            fn, names = tunables._routes[self._era][device][key]
        except (KeyError, TypeError):
            fn = None
        if fn is None:  # outside the handler, so that no error is chained to the look-up
            fn, names = self._find_route(device, tunables, key, inputs, stream)
        try:
            return fn(*inputs)  # type: ignore[no-any-return]
        except Unsupported as refusal:
            reason = str(refusal)
        return self._run_runners_up(tunables, key, inputs, names, reason)  # type: ignore[no-any-return]

    def tune(
        self,
        device: Device | str,
        tunables: TunableSet[K, Out, *Ins],
        inputs: tuple[*Ins],
        *,
        stream: object = None,
        force: bool = False,
        **settings: Unpack[SettingsArguments],
    ) -> Decision:
        """The decision for these inputs' key, with no run on the inputs themselves.

        It tunes in every mode, and carries on from an unfinished result. `force` starts afresh.
        """
        request = self._request(device, tunables, inputs, stream, validate(settings))
        decision = self._tune(request, force=force, widen="max_trials" in settings)
        if decision is None:
            raise TuningError(f"cannot tune {request}: another tuning holds it, and has stalled")
        return decision

    def lookup(
        self, device: Device | str, tunables: TunableSet[K, Out, *Ins], inputs: tuple[*Ins]
    ) -> Decision | None:
        """The decision that a call would follow, or `None`. Runs no candidate."""
        request = self._request(device, tunables, inputs)
        known = self._resolver.find(request)
        return known.decision(request) if known else None

    def pin(
        self,
        device: Device | str,
        tunables: TunableSet[K, Out, *Ins],
        inputs: tuple[*Ins],
        name: str,
    ) -> Decision:
        """Store a winner chosen by hand. It is not checked, and stands until cleared or forced."""
        request = self._request(device, tunables, inputs)
        known = self._resolver.pin(request, name)
        self._begin_era()
        return known.decision(request)

    def export(self, path: str | os.PathLike[str]) -> None:
        """Write the results of this name and version, for every device, to one file."""
        records = {
            record.address: record
            for results in self._resolver.all_results(resolve(self._settings))
            for record in results.records(self._name, self._version)
            if record.winner is not None
        }
        write_export(Path(path), records.values())

    def clear(self, *, device: Device | str | None = None, key: object = _EVERY) -> None:
        """Forget this version's results, stored ones too: all, or one device's, or one key's."""
        settings = resolve(self._settings)
        backend = None if device is None else get_device(device)._backend
        hardware = backend and backend.hardware(settings.thread_count)
        key_text = None if key is _EVERY else encode_key(key)
        for results in self._resolver.all_results(settings):
            for address in results.addresses(self._name, self._version):
                if hardware in (None, address.hardware) and key_text in (None, address.key):
                    results.forget(address)
        self._begin_era()

    def __repr__(self) -> str:
        return f"LocalTuner({self._name!r}, version={self._version!r})"

    def __reduce__(self) -> tuple[Any, ...]:
        make = functools.partial(LocalTuner, shipped=self._shipped, **self._settings)
        return make, (self._name, self._version)

    def _begin_era(self) -> None:
        self._era = _Era(self)

    def _tune(self, request: Request, **options: bool) -> Decision | None:
        try:
            known = self._resolver.tune(request, **options)
        finally:
            self._begin_era()
        return known.decision(request) if known else None

    def _request(
        self,
        device: Device | str,
        tunables: AnySet,
        inputs: tuple[Any, ...],
        stream: object = None,
        call_settings: dict[str, Any] | None = None,
        key: object = _EVERY,
    ) -> Request:
        _check_call(tunables, inputs)
        if key is _EVERY:
            key = tunables._key_fn(*inputs)
        settings, found = resolve(self._settings, call_settings or {}), get_device(device)
        hardware = found._backend.hardware(settings.thread_count)
        return Request(
            address=Address(self._name, self._version, tunables.name, hardware, encode_key(key)),
            device=found,
            tunables=tunables,
            key=key,
            inputs=inputs,
            stream=stream_handle(stream),
            settings=settings,
            follows_stale=settings.mode in ("frozen", "strict"),
        )

    def _find_route(
        self,
        device: Device | str,
        tunables: AnySet,
        key: object,
        inputs: tuple[Any, ...],
        stream: object,
    ) -> Route:
        era = self._era  # read first: a route found under old settings must not outlive them
        request = self._request(device, tunables, inputs, stream, key=key)
        if (interceptor := _interceptor.get()) is not None:
            return interceptor(request)
        answer = self._resolver.answer(request)
        route = route_through(tunables, answer.names)
        if answer.is_lasting and not _interceptions and isinstance(device, Device | str):
            routes = tunables._routes
            if era not in routes:
                for over in [other for other in list(routes) if other.is_over]:
                    routes.pop(over, None)
            routes.setdefault(era, {}).setdefault(device, {})[key] = route
        return route

    def _run_runners_up(
        self,
        tunables: AnySet,
        key: object,
        inputs: tuple[Any, ...],
        names: tuple[str, ...],
        first_reason: str,
    ) -> Any:
        reasons = {names[0]: first_reason}
        for tunable in filter(None, map(tunables._spec.find, names[1:])):
            try:
                return tunable.fn(*inputs)
            except Unsupported as refusal:
                reasons[tunable.name] = str(refusal)
        raise TuningError(
            f"every candidate of {self._name} refuses these inputs of {key!r}:", reasons
        )


def route_through(tunables: AnySet, names: tuple[str, ...]) -> Route:
    """The route that starts at the first of `names` that the set has."""
    first = next(filter(None, map(tunables._spec.find, names)))
    try:
        fn = function_of(first)
    except Unsupported:  # from a space's `make`: it will refuse again when it is called
        fn = first.fn
    return fn, names[names.index(first.name) :]


def _check_call(tunables: object, inputs: object) -> None:
    if not isinstance(tunables, TunableSet):
        raise TypeError(f"tunables must be a TunableSet, not {type(tunables).__name__}")
    if not isinstance(inputs, tuple):
        raise TypeError(f"inputs must be a tuple, as in (x,), not {type(inputs).__name__}")


_tuners: weakref.WeakValueDictionary[int, LocalTuner] = weakref.WeakValueDictionary()
_interceptor = contextvars.ContextVar[Callable[[Request], Route] | None](
    "interceptor", default=None
)
_interceptions: list[object] = []  # in any thread: while there are some, no route is kept


def _begin_eras() -> None:
    for reference in _tuners.valuerefs():
        if (tuner := reference()) is not None:
            tuner._begin_era()


settings_module.on_change(_begin_eras)


@contextlib.contextmanager
def intercept(interceptor: Callable[[Request], Route]) -> Iterator[None]:
    """Have `interceptor` route every `execute` of this thread, in place of any tuner."""
    _interceptions.append(interceptor)
    token = _interceptor.set(interceptor)
    _begin_eras()
    try:
        yield
    finally:
        _interceptor.reset(token)
        _interceptions.remove(interceptor)
