"""`LocalTuner`: the hit path, and handing a miss on."""

from __future__ import annotations

import functools
import os
import sys
import weakref
from collections.abc import Callable, Sequence
from pathlib import Path
from types import FunctionType
from typing import Any, TypeVar, TypeVarTuple, Unpack

import attrs

from rudatune import fork_guard  # noqa: F401 - a miss imports much, and a fork must wait for that
from rudatune.decision import Decision
from rudatune.devices import Device, get_device
from rudatune.errors import TuningError, Unsupported
from rudatune.results.lookup import Results
from rudatune.settings import (
    SettingsArguments,
    ShippedFile,
    TunerSettings,
    resolve,
    shipped_files,
    validate,
)
from rudatune.tunable import check_name
from rudatune.tunable_set import AnySet, TunableSet
from rudatune.tuner.builds import Builds
from rudatune.tuner.hit.answer import MISS
from rudatune.tuner.hit.routes import Routes, interceptor
from rudatune.tuner.miss import MissPath
from rudatune.tuner.requests import Requests, check_call
from rudatune.tuning.trial.obstacles import is_traced

Ins = TypeVarTuple("Ins")
Args = TypeVarTuple("Args")
K = TypeVar("K")
Out = TypeVar("Out")
Built = TypeVar("Built")

_modules = sys.modules
_EVERY: Any = object()
tuners: weakref.WeakValueDictionary[int, LocalTuner] = weakref.WeakValueDictionary()


@attrs.frozen
class Stats:
    """What a tuner has done so far in this process.

    Attributes:
        tunings: The number of tunings that it ran.
        loads: The number of results that it read from the store or a shipped file.
        seconds: The time that it spent tuning.
    """

    tunings: int
    loads: int
    seconds: float


class LocalTuner:
    """Finds the fastest right candidate for each key and device, and remembers it across runs.

    It does nothing until it is used, so it can be made when a module is imported.

    Args:
        name: Names its results in the store. Use your package's name as a prefix.
        version: Change it to have everything tuned afresh.
        shipped: An exported file or several, as paths or package resources. They are read when
            the store has no result, after those of the setting `shipped`.
        **settings: Defaults for this tuner. The environment, `configure` and a call's own
            settings all take precedence.

    Raises:
        ValueError: The name is empty, or a setting is unknown or has a bad value.

    Example:
        >>> from rudatune import LocalTuner, Tunable, TunableSet, anchor
        >>> tuner = LocalTuner("mylib.total", store="memory")
        >>> totals = (
        ...     TunableSet(lambda values: anchor(len(values)))
        ...     .with_(Tunable("sum", sum))
        ...     .with_(Tunable("backwards", lambda values: sum(reversed(values))))
        ... )
        >>> tuner.execute("cpu", totals, ([1, 2, 3],))  # tunes, then runs the winner
        6
        >>> tuner.execute("cpu", totals, ([1, 2, 3, 4],)), tuner.stats.tunings  # the same key
        (10, 1)
    """

    def __init__(
        self,
        name: str,
        version: str = "",
        *,
        shipped: ShippedFile | Sequence[ShippedFile] | None = None,
        **settings: Unpack[TunerSettings],
    ) -> None:
        check_name(name, "a tuner's name")
        if not isinstance(version, str):
            raise TypeError(f"a tuner's version must be a string, not {type(version).__name__}")
        self._name, self._version, self._shipped = name, version, shipped
        self._settings = validate(settings)
        self._results = Results(() if shipped is None else shipped_files(shipped))
        self._request = Requests(name, version, self._settings).make
        self._routes = Routes()
        self._misses = MissPath(self._results, self._routes)
        self._builds = Builds()
        self._plain_builds: dict[tuple[object, object], Any] = {}
        # One attribute less on the hit path.
        self._route_table, self._shortcuts = self._routes.table, self._routes.shortcuts
        tuners[id(self)] = self

    @property
    def name(self) -> str:
        """The name that its results are stored under."""
        return self._name

    @property
    def version(self) -> str:
        """The version that its results belong to."""
        return self._version

    @property
    def stats(self) -> Stats:
        """`.tunings`, `.loads`, and `.seconds` spent tuning, so far."""
        return Stats(self._misses.tunings.count, self._misses.loads, self._misses.tunings.seconds)

    def init_for_device(
        self, device: Device | str, build: Callable[[Device, *Args], Built], *args: *Args
    ) -> Built:
        """Build something, usually a `TunableSet`, once per device, function and arguments.

        Args:
            device: A `Device`, or its name.
            build: Called as `build(device, *args)`. What a lambda or a partial captures counts as
                arguments. Its errors reach the caller.
            *args: Passed on to `build`.

        Returns:
            What `build` returned, now or on an earlier call.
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
        """Run the winner once on `inputs`, tuning first if their key has none.

        A winner is checked against the reference before it answers a new kind of call.

        Args:
            device: Where the candidates run: a `Device`, or its name.
            tunables: The candidates.
            inputs: The arguments of the key function and of the candidates, as a tuple.
            stream: The CUDA stream that the candidates launch on: a handle, or an object with
                `__cuda_stream__`. `None` is the array library's current stream.

        Returns:
            What the winner returns. Its errors reach the caller unchanged, except `Unsupported`,
            which passes the call on to the next best candidate.

        Raises:
            TuningError: Every candidate refuses.
            NotTuned: The key has no result, and the mode is `strict`.
            DeviceLost: A candidate faulted in its trial, and the CUDA context is lost.
        """
        try:
            key = tunables._key_fn(*inputs)
        except Exception:
            check_call(tunables, inputs)
            raise
        try:
            fn, runners_up, hit, countdown = self._route_table[tunables._token][device][key]
        except (KeyError, TypeError):
            fn = hit = countdown = None
        if countdown is not None and not ("torch._dynamo" in _modules and is_compiling()):
            countdown.left = left = countdown.left - 1
            if left < 0 and not countdown.is_put_off():
                fn = None
        elif hit is not None and not ("torch._dynamo" in _modules and is_compiling()):
            if (result := hit(inputs, stream)) is not MISS:
                return result  # type: ignore[no-any-return]
            fn = None
        if fn is not None:
            try:
                return fn(*inputs)  # type: ignore[no-any-return]
            except Unsupported as refusal:
                reason = str(refusal)
            return runners_up.run(inputs, reason)  # type: ignore[no-any-return]
        if "torch._dynamo" in _modules:
            from rudatune.tuner import dynamo

            return dynamo.miss(self, device, tunables, key, inputs, stream)  # type: ignore[no-any-return]
        return self._miss(device, tunables, key, inputs, stream)  # type: ignore[no-any-return]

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
        """Tune these inputs' key now, in any mode, with no run on the inputs themselves.

        A finished result is returned as it is, and an unfinished one is carried on.

        Args:
            device: Where the candidates run: a `Device`, or its name.
            tunables: The candidates.
            inputs: The arguments of the key function and of the candidates, as a tuple.
            stream: The CUDA stream that the candidates launch on: a handle, or an object with
                `__cuda_stream__`. `None` is the array library's current stream.
            force: Discard what is known, and start afresh.
            **settings: For this tuning alone, such as `preset="thorough"`.

        Returns:
            The decision, with every trial.

        Raises:
            TuningError: No candidate works, or another tuning holds the key and has stalled.
            Exception: Whatever the reference raises on these inputs.
            DeviceLost: A candidate faulted in its trial, and the CUDA context is lost.

        Example:
            >>> from rudatune import LocalTuner, Tunable, TunableSet
            >>> from rudatune.testing import FakeDevice
            >>> device = FakeDevice()
            >>> tunables = (
            ...     TunableSet(lambda: 0)
            ...     .with_(Tunable("slow", lambda: device.spend(2.0)))
            ...     .with_(Tunable("fast", lambda: device.spend(1.0)))
            ... )
            >>> LocalTuner("example", store="memory").tune(device, tunables, ()).winner
            'fast'
        """
        request = self._request(device, tunables, inputs, stream, validate(settings))
        decision = self._misses.tune(request, force=force, widen="max_trials" in settings)
        if decision is None:
            raise TuningError(f"cannot tune {request}: another tuning holds it, and has stalled")
        return decision

    def lookup(
        self, device: Device | str, tunables: TunableSet[K, Out, *Ins], inputs: tuple[*Ins]
    ) -> Decision | None:
        """Find the decision that a call would follow. It runs no candidate.

        Args:
            device: Where the candidates run: a `Device`, or its name.
            tunables: The candidates.
            inputs: The arguments of the key function and of the candidates, as a tuple.

        Returns:
            The decision, or `None` if there is none.
        """
        return self._misses.decision(self._request(device, tunables, inputs))

    def pin(
        self,
        device: Device | str,
        tunables: TunableSet[K, Out, *Ins],
        inputs: tuple[*Ins],
        name: str,
    ) -> Decision:
        """Store a winner chosen by hand. It is not checked, and stands until cleared or forced.

        Args:
            device: Where the candidates run: a `Device`, or its name.
            tunables: The candidates.
            inputs: The arguments of the key function and of the candidates, as a tuple.
            name: The candidate's name.

        Returns:
            The decision that was stored.

        Raises:
            ValueError: The set has no candidate of that name.
        """
        request = self._request(device, tunables, inputs)
        result = self._results.pin(request, name)
        self._misses.forget_routes(request)
        return result.decision(request)

    def export(self, path: str | os.PathLike[str], *, replace: bool = False) -> None:
        """Write the results of this name and version, for every device, to one file.

        Args:
            path: The file, to give to another tuner as `shipped`. If it is an export already, it
                keeps its other results, and any that only there are pinned or finished.
            replace: Discard what the file holds, even if it is no export.

        Raises:
            OSError: The file is no export or cannot be written, or the store cannot be read. The
                file is then left as it was.
        """
        self._results.export(
            self._name, self._version, resolve(self._settings), Path(path), replace
        )

    def clear(self, *, device: Device | str | None = None, key: object = _EVERY) -> None:
        """Forget this version's results, stored ones too.

        Args:
            device: Only those of this device's model.
            key: Only those of this key.

        Raises:
            TypeError: `key` is no value that a key function may return.
        """
        found, keys = (
            None if device is None else get_device(device),
            () if key is _EVERY else (key,),
        )
        self._results.clear(self._name, self._version, resolve(self._settings), found, keys)
        self._misses.predictors.clear()
        self._misses.forget_schedules()
        self._routes.drop_predictions()
        if key is _EVERY:
            self._routes.drop_all()
        else:
            self._routes.drop(key, found)

    def __repr__(self) -> str:
        return f"LocalTuner({self._name!r}, version={self._version!r})"

    def __reduce__(self) -> tuple[Any, ...]:
        make = functools.partial(LocalTuner, shipped=self._shipped, **self._settings)
        return make, (self._name, self._version)

    def _miss(
        self,
        device: Device | str,
        tunables: AnySet,
        key: object,
        inputs: tuple[Any, ...],
        stream: object,
    ) -> Any:
        generation = self._routes.generation  # before the settings are read
        try:
            request = self._request(device, tunables, inputs, stream, key=key)
        except TypeError:
            if not (isinstance(inputs, tuple) and is_traced(inputs)):
                raise
            request = None  # the key holds a symbolic size, so no result can be its own
        if request is None:
            return tunables._spec.reference.fn(*inputs)
        if (run := interceptor.get()) is not None:
            return run(request)
        return self._misses.run(request, device, stream, generation)


def is_compiling() -> bool:
    """Ask only once `torch._dynamo` has been imported."""
    return bool(sys.modules["torch"].compiler.is_dynamo_compiling())
