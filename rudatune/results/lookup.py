"""Finding a key's result: in memory, then in the store, then in the shipped file."""

from __future__ import annotations

import enum
import itertools
from collections.abc import Sequence
from importlib.resources.abc import Traversable
from pathlib import Path
from typing import Any

import attrs

from rudatune.decision import printable
from rudatune.devices import Device
from rudatune.log import log
from rudatune.results.addresses import hardware_names, torch_threads
from rudatune.results.cache import Result, ResultCache
from rudatune.results.request import Request
from rudatune.results.shipped import Shipped
from rudatune.results.thread_counts import at_other_thread_counts
from rudatune.settings import Settings
from rudatune.store.choose import open_store
from rudatune.store.export import write_export
from rudatune.store.key_format import key_forms
from rudatune.store.memory import MemoryStore
from rudatune.store.protocol import Scope, Unread
from rudatune.store.record import Address, Record


class Freshness(enum.Enum):
    FOUND = enum.auto()
    STALE = enum.auto()  # it has a winner, but the toolchain or the set has changed since
    MISSING = enum.auto()


@attrs.frozen
class Lookup:
    """What is known about a key. A `MISSING` one may still have a record of passes and failures."""

    state: Freshness
    result: Result | None = None


class Results:
    """All that one tuner knows: a cache for each store that it has used, and shipped files."""

    def __init__(self, own_files: tuple[Traversable, ...]) -> None:
        self._own_files = own_files
        self._shipped: dict[object, Shipped] = {}
        self._other_counts: dict[tuple[ResultCache, Address], list[Address]] = {}  # that exist
        self._caches: dict[object, ResultCache] = {}
        self._off_cache = ResultCache(MemoryStore())  # what `tune` finds in the mode "off"

    def store_cache(self, settings: Settings) -> ResultCache:
        """For the store that the settings name, whatever the mode."""
        place = "memory" if settings.store == "memory" else (settings.store, settings.cache_folder)
        if place not in self._caches:
            self._caches.setdefault(place, ResultCache(open_store(settings)))
        return self._caches[place]

    def cache(self, settings: Settings) -> ResultCache:
        return self.store_cache(settings) if settings.uses_store else self._off_cache

    def all_caches(self, settings: Settings) -> list[ResultCache]:
        return [self.store_cache(settings), self._off_cache]

    def shipped(self, settings: Settings) -> Shipped:
        """The files that the setting names, then the tuner's own."""
        if settings.shipped not in self._shipped:
            self._shipped[settings.shipped] = Shipped((*(settings.shipped or ()), *self._own_files))
        return self._shipped[settings.shipped]

    def look_up(
        self,
        request: Request,
        *,
        stale_ok: bool = False,
        other_thread_counts: bool = False,
        reload: bool = True,
    ) -> Lookup:
        """Runs no candidate. With `stale_ok`, a stale result ends the search as a current one does.

        With `other_thread_counts`, so does the result of the nearest count. Without `reload` the
        store is not asked.
        """
        cache = self.cache(request.settings)
        wanted = (Freshness.FOUND, *[Freshness.STALE] * stale_ok)
        own = _classify(cache.get(request.address), request)
        if reload and own.state not in wanted:
            own = _classify(cache.reload(request.address, request.fallbacks), request)
        if own.state in wanted:
            return own
        if own.state is Freshness.STALE and own.result.record.toolchain == request.toolchain:  # type: ignore[union-attr]
            return own  # racing the edit against this winner is cheap, and beats a shipped result
        shipped = self.find_shipped(request)
        if other_thread_counts and reload and (nearest := self._look_up_nearest(request, shipped)):
            return nearest
        return Lookup(Freshness.FOUND, shipped) if shipped else own

    def find_shipped(self, request: Request) -> Result | None:
        return self.shipped(request.settings).find(request) if request.settings.uses_store else None

    def own_record(self, request: Request) -> Record | None:
        """What this process has read or written at the key's own address."""
        result = self.cache(request.settings).get(request.address)
        return result.record if result else None

    def broken_names(self, request: Request) -> set[str]:
        """The candidates that were wrong or failed for this key here, and are not edited since."""
        if (record := self.own_record(request)) is None:
            return set()
        found = filter(None, map(request.spec.find, record.broken_names))
        return {t.name for t in found if record.sources.get(t.name) == request.sources.of(t)}

    def pin(self, request: Request, name: str) -> Result:
        if request.spec.find(name) is None:
            known_names = ", ".join(request.spec.members)
            raise ValueError(f"cannot pin {name!r}: the set has only {known_names}")
        cache = self.store_cache(request.settings)
        earlier = cache.reload(request.address, request.fallbacks)
        record = earlier.record if earlier else request.empty_record()
        for trial in record.trials:
            if trial.name == name and trial.status == "wrong":
                message = f"pinning {name!r}, which was wrong in {request}: {trial.reason}"
                log.warning("%s", printable(message))
        checked = {trial.name for trial in record.trials if trial.status == "ok"}
        ranking = (name, *(other for other in record.ranking if other in checked - {name}))
        pinned = attrs.evolve(record, ranking=ranking, pinned=True, finished=True)
        return cache.save(pinned, "pinned")

    def export(
        self, tuner: str, version: str, settings: Settings, path: Path, replace: bool
    ) -> None:
        unread: list[Unread] = []
        records = [
            record
            for cache in self.all_caches(settings)
            for record in cache.records(tuner, version, unread)
            if record.winner is not None
        ]
        write_export(path, records, unread, replace=replace)

    def clear(
        self,
        tuner: str,
        version: str,
        settings: Settings,
        device: Device | None,
        keys: Sequence[Any],
    ) -> None:
        """No `device` is every one, and so are no `keys`."""
        hardware: set[str | None] = {None}
        if device is not None:
            default = settings.thread_count
            counts = default, settings.threads or torch_threads(device) or default
            hardware = {name for n in counts for name in hardware_names(device, n, default)}
        forms: set[str | None] = {form for key in keys for form in key_forms(key)} or {None}
        for cache, name, form in itertools.product(self.all_caches(settings), hardware, forms):
            cache.clear(Scope(tuner, version, name, form))

    def _look_up_nearest(self, request: Request, shipped: Result | None) -> Lookup | None:
        """The stored result of the nearest thread count, unless `shipped` is nearer."""
        cache, address = self.cache(request.settings), request.address
        if (stored := self._other_counts.get((cache, address))) is None:
            others = at_other_thread_counts(address)
            if shipped and (theirs := shipped.record.address) in (address, *others):
                others = others[: (address, *others).index(theirs)]
            keys = dict.fromkeys(each.key for each in (address, *request.fallbacks))
            others = [other._replace(key=key) for other in others for key in keys]
            stored = self._other_counts[cache, address] = list(cache.store.existing(others))
        for other in stored:
            found = _classify(cache.get(other) or cache.reload(other), request)
            if found.state is not Freshness.MISSING:
                return found
        if shipped is None:  # look again next time
            self._other_counts.pop((cache, address), None)
        return None


def _classify(entry: Result | None, request: Request) -> Lookup:
    if entry is None or entry.winner_in(request) is None:
        return Lookup(Freshness.MISSING, entry)
    return Lookup(Freshness.FOUND if entry.is_current(request) else Freshness.STALE, entry)
