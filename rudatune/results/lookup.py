"""Finding a key's result: in memory, then in the store, then in the shipped file."""

from __future__ import annotations

import enum
from importlib.resources.abc import Traversable

import attrs

from rudatune.decision import printable
from rudatune.log import log
from rudatune.results.cache import Entry, ResultCache
from rudatune.results.request import Request
from rudatune.results.shipped import Shipped
from rudatune.results.thread_counts import at_other_thread_counts
from rudatune.settings import Settings
from rudatune.store.choose import open_store
from rudatune.store.memory import MemoryStore
from rudatune.store.record import Address


class State(enum.Enum):
    FOUND = enum.auto()
    PROVISIONAL = enum.auto()  # it is current, but rests on doubtful evidence
    STALE = enum.auto()  # it has a winner, but the toolchain or the set has changed since
    MISSING = enum.auto()


@attrs.frozen
class Lookup:
    """What is known about a key. A `MISSING` one may still have an entry that lists failures."""

    state: State
    entry: Entry | None = None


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
        return self._off_cache if settings.mode == "off" else self.store_cache(settings)

    def all_caches(self, settings: Settings) -> list[ResultCache]:
        return [self.store_cache(settings), self._off_cache]

    def shipped(self, settings: Settings) -> Shipped:
        """The files that the setting names, then the tuner's own."""
        if settings.shipped not in self._shipped:
            self._shipped[settings.shipped] = Shipped((*(settings.shipped or ()), *self._own_files))
        return self._shipped[settings.shipped]

    def look_up(self, request: Request, *, stale_ok: bool = False, reload: bool = True) -> Lookup:
        """Runs no candidate. With `stale_ok`, a stale result ends the search as a current one does.

        In `frozen` and `strict`, so does the result of the nearest thread count. Without `reload`
        the store is not asked.
        """
        cache = self.cache(request.settings)
        wanted = (State.FOUND, State.PROVISIONAL, *[State.STALE] * stale_ok)
        own = _classify(cache.get(request.address), request)
        # Another process may have settled a provisional result.
        if reload and (own.state not in wanted or own.state is State.PROVISIONAL):
            own = _classify(cache.reload(request.address, request.fallbacks), request)
        if own.state in wanted:
            return own
        if own.state is State.STALE and own.entry.record.toolchain == request.toolchain:  # type: ignore[union-attr]
            return own  # racing the edit against this winner is cheap, and beats a shipped result
        is_off = request.settings.mode == "off"
        shipped = None if is_off else self.shipped(request.settings).find(request)
        may_be_near = stale_ok and reload and request.settings.mode in ("frozen", "strict")
        if may_be_near and (nearest := self._look_up_nearest(request, shipped)):
            return nearest
        return Lookup(State.FOUND, shipped) if shipped else own

    def pin(self, request: Request, name: str) -> Entry:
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
        pinned = attrs.evolve(record, ranking=ranking, pinned=True, finished=True, doubt=None)
        return cache.save(pinned, "pinned")

    def _look_up_nearest(self, request: Request, shipped: Entry | None) -> Lookup | None:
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
            if found.state is not State.MISSING:
                return found
        if shipped is None:  # look again next time
            self._other_counts.pop((cache, address), None)
        return None


def _classify(entry: Entry | None, request: Request) -> Lookup:
    if entry is None or entry.winner_in(request) is None:
        return Lookup(State.MISSING, entry)
    if not entry.is_current(request):
        return Lookup(State.STALE, entry)
    return Lookup(State.PROVISIONAL if entry.record.doubt else State.FOUND, entry)
