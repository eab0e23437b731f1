"""From a set's stored and shipped records to predictions that are safe to run."""

from __future__ import annotations

import itertools
import math
import os
import threading
from collections.abc import Callable, Iterator, Mapping

from rudatune.results.lookup import Results
from rudatune.results.prediction.model import Forecast, Model
from rudatune.results.request import Request
from rudatune.store.record import LONG_COMPILE_SECONDS, Record
from rudatune.tunable import AnyTunable

RECORDS_PER_READ = 1000  # a few tenths of a second
LATER_RECORDS_PER_READ = 32
ENOUGH_KEYS = 256  # of one set, in a sample of a large store

Records = Iterator[tuple[Record, bool]]  # each, and whether it is shipped

_lock = threading.RLock()


class Predictor:
    """What one set's records on one hardware say about its other keys.

    It reads the records that ban a candidate, and then a sample of the others, whose order in the
    store is that of their digests. After that it learns only of the records that this process
    writes or looks up. A trial of a candidate that has been edited since counts for nothing.
    """

    def __init__(self, needed: Records, sample: Records, latest: dict[str, float]) -> None:
        self._unread: Records | None = needed
        self._sample: Records | None = sample
        self._is_ready = False
        self._reader = os.getpid()
        self._model = Model()
        self._digests: dict[str, str | None] = {}  # of today's candidates; `None` if it is absent
        self._elsewhere: dict[str, str] = {}
        self._compiles: dict[str, float] = {}  # the longest in any record
        self._latest_compiles = latest  # in this process
        self._first_runs: dict[str, tuple[float, float]] = {}  # with the best time on that key
        self._new: list[Record] = []
        self._verdicts: dict[str, int] = {}  # by key: a hash of what was learnt from its record
        self._broken: dict[str, set[str]] = {}  # by key
        self.changes = 0  # rises whenever a prediction may have changed
        self.bans = 0  # and whenever a candidate may have been banned

    @property
    def banned(self) -> set[str]:
        """Those that were wrong or failed on some key: until a later tuning of it clears them."""
        return set().union(*self._broken.copy().values())

    @property
    def is_ready(self) -> bool:
        """Whether it has read all the records that may ban a candidate, and a first sample."""
        return self._is_ready

    @property
    def was_interrupted(self) -> bool:
        """Whether a fork came in the middle of reading, which this process cannot finish."""
        return self._sample is not None and self._reader != os.getpid()

    def note(self, record: Record) -> bool:
        """Returns whether the record says anything new. The next `read` then takes it in."""
        if self._verdicts.get(record.address.key) == hash((record.ranking, record.trials)):
            return False
        self._new.append(record)
        self.changes += 1
        self.bans += bool(record.broken_names)
        return True

    def read(self, request: Request, limit: int | None) -> bool:
        """Read up to `limit` more of the store's records, and after those the new ones.

        Returns whether the store has added to what earlier predictions rested on.
        """
        with _lock:
            known = len(self._verdicts) if self._is_ready else math.inf
            if self._unread is not None and self._read_from(request, self._unread, limit):
                self._unread = None
            if self._unread is None and self._sample is not None and limit != 0:
                count = LATER_RECORDS_PER_READ if self._is_ready else RECORDS_PER_READ
                if (
                    self._read_from(request, self._sample, count)
                    or len(self._verdicts) >= ENOUGH_KEYS
                ):
                    self._sample = None
                self._is_ready, self.changes = True, self.changes + (len(self._verdicts) != known)
            has_news = len(self._verdicts) > known
            while self._is_ready and self._new:
                self._learn(request, self._new.pop(0), is_shipped=False)
            return has_news

    def _read_from(self, request: Request, records: Records, limit: int | None) -> bool:
        """Returns whether they have come to an end."""
        count = 0
        for record, is_shipped in itertools.islice(records, limit):
            self._learn(request, record, is_shipped=is_shipped)
            count += 1
        return count != limit

    def _learn(self, request: Request, record: Record, *, is_shipped: bool) -> None:
        address, own = record.address, request.address
        if address.set_name != own.set_name:
            return
        if address.version != own.version:
            self._elsewhere.setdefault(address.key, f"for version {address.version!r}")
            return
        if address.hardware != own.hardware and not is_shipped:
            self._elsewhere[address.key] = f"on {address.hardware}"
            return
        seconds: dict[str, float] = {}
        first_runs: dict[str, float] = {}  # of those whose tuning ended before their first sample
        refused, broken = [], record.broken_names
        is_proof = is_shipped or record.check == request.sources.check
        self._verdicts[address.key] = hash((record.ranking, record.trials))
        self._broken.pop(address.key, None)
        for trial in record.trials:
            name, digest = trial.name, record.sources.get(trial.name)
            today = self._digest_of(request, name)
            if today is None or (digest not in (None, today) and not is_shipped):
                continue
            if name in broken:
                self._broken.setdefault(address.key, set()).add(name)
            elif trial.status == "unsupported":
                refused.append(name)
            elif trial.seconds is not None and is_proof:
                (first_runs if digest is None else seconds)[name] = trial.seconds
        for name, first_run in first_runs.items():
            self._first_runs[name] = first_run, min(seconds.values(), default=first_run)
        covers_the_set = is_shipped or request.sources.members.items() <= record.members.items()
        for name, compile_seconds in record.compile_seconds.items():
            self._compiles[name] = max(compile_seconds, self._compiles.get(name, 0))
        self._model.add(
            address.key,
            seconds,
            refused,
            is_complete=record.finished and covers_the_set and not record.shortlisted,
            label=f"{record.key_text:.200} ({record.winner})",
        )

    def forecast(self, request: Request) -> Forecast | None:
        with _lock:
            return self._model.forecast(request.address.key)

    def elsewhere(self, request: Request) -> str | None:
        """Where this very key was tuned, if on other hardware or for another version."""
        return self._elsewhere.get(request.address.key)

    def compile_seconds(self, tunable: AnyTunable) -> float | None:
        """How long it may take to get ready for another key. `None` if it has never been seen to.

        One compile may serve every key or only its own, so the latest one is taken to repeat.
        """
        if tunable.name in self._latest_compiles:
            return self._latest_compiles[tunable.name]
        return self._compiles.get(tunable.name, None if tunable.prepare else 0.0)

    def first_run_seconds(self, name: str, call_seconds: float) -> float | None:
        """For one that ran but was never timed: its first run on a key with calls this long."""
        if name not in self._first_runs:
            return None
        first_run, best = self._first_runs[name]
        return first_run * min(1, call_seconds / max(best, 1e-12))

    def needs_compile(self, tunable: AnyTunable) -> bool:
        """Whether its first call for another key may well stall."""
        if tunable.prepare and tunable.name not in self._latest_compiles:
            return True
        return (self.compile_seconds(tunable) or 0) >= LONG_COMPILE_SECONDS

    def _digest_of(self, request: Request, name: str) -> str | None:
        if name not in self._digests:
            tunable = request.spec.find(name)
            self._digests[name] = request.sources.of(tunable) if tunable else None
        return self._digests[name]


class Predictors:
    """One tuner's predictors. Each is made when its set first needs a prediction."""

    def __init__(self, results: Results, on_news: Callable[[], None]) -> None:
        """`on_news` is called whenever a prediction may have changed."""
        self._results, self._on_news = results, on_news
        self._by_set: dict[object, dict[object, Predictor]] = {}
        self._compiles: dict[object, dict[str, float]] = {}

    def get(self, request: Request, *, limit: int | None = None) -> Predictor:
        """`limit` is the most records to read now, of a store that has not been read through."""
        variants = self._by_set.setdefault(self._set_of(request), {})
        variant = request.sources.digest, request.settings.shipped
        predictor = variants.get(variant)
        if predictor is None or predictor.was_interrupted:
            predictor = Predictor(*self._records(request), self._compiles_of(request))
            variants[variant] = predictor
        if predictor.read(request, limit):
            self._on_news()
        return predictor

    def note_compiles(self, request: Request, seconds: Mapping[str, float]) -> None:
        """How long these candidates just took to get ready for a key, in this process."""
        self._compiles_of(request).update(seconds)

    def note(self, request: Request, record: Record) -> None:
        """A record that this process has read or written."""
        predictors = list(self._by_set.get(self._set_of(request), {}).values())
        if [predictor for predictor in predictors if predictor.note(record)]:
            self._on_news()

    def clear(self) -> None:
        self._by_set.clear()

    def _compiles_of(self, request: Request) -> dict[str, float]:
        return self._compiles.setdefault((request.address.set_name, request.device.kind), {})

    def _set_of(self, request: Request) -> object:
        address = request.address
        return self._results.cache(request.settings), address.set_name, address.hardware

    def _records(self, request: Request) -> tuple[Records, Records]:
        """The shipped ones first, so that a stored one for the same key replaces it."""
        tuner, cache = request.address.tuner, self._results.cache(request.settings)
        shipped = self._results.shipped(request.settings).of_tuner(request)
        failures = ((each.with_hashed_strings(), False) for each in cache.store.failures(tuner))
        sample = ((each, False) for each in cache.records(tuner, None))
        return itertools.chain(shipped, failures), sample


def _forget_after_fork() -> None:
    global _lock
    _lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_after_fork)
