"""Answering a miss: from memory, the store or a shipped file, by a tuning, or untuned."""

from __future__ import annotations

import functools
import itertools
import logging

import attrs

from rudatune.decision import Trial, printable
from rudatune.errors import DeviceLost, NotTuned, TuningError
from rudatune.locking.tuning_lock import STALL_SECONDS, Claim
from rudatune.offline.recording.recorder import record_miss
from rudatune.results.cache import Known, Results
from rudatune.results.history import IN_ISOLATION, LOST_THE_DEVICE, History
from rudatune.results.request import Request
from rudatune.results.shipped import Shipped
from rudatune.settings import Settings
from rudatune.store.choose import open_store
from rudatune.store.key_format import describe_key
from rudatune.store.memory import MemoryStore
from rudatune.store.record import Address, Record
from rudatune.tuner.key_watch import KeyWatch
from rudatune.tuning.driver import Contest, LostDevice
from rudatune.tuning.select.catalog import guesses
from rudatune.tuning.select.plan import Plan
from rudatune.tuning.trial.runner import describe_error, is_out_of_memory

log = logging.getLogger("rudatune")

MAX_UNTUNED_CHOICES = 100


@attrs.frozen
class Answer:
    names: tuple[str, ...]  # to run, each only if those before it refuse
    is_lasting: bool = True  # else the next call must ask again


class Resolver:
    """The state of one tuner, off its hit path."""

    def __init__(self, shipped: Shipped | None) -> None:
        self._shipped = shipped
        self._results: dict[object, Results] = {}
        self._storeless = Results(MemoryStore())
        self._shipped_known: dict[Address, Known] = {}
        self._key_watch = KeyWatch()
        self._warned: set[object] = set()
        self._stalled: set[Address] = set()
        self.tunings, self.loads, self.seconds = 0, 0, 0.0

    def results(self, settings: Settings) -> Results:
        """For the store that the settings name, whatever the mode."""
        place = "memory" if settings.store == "memory" else (settings.store, settings.cache_folder)
        if place not in self._results:
            self._results.setdefault(place, Results(open_store(settings)))
        return self._results[place]

    def all_results(self, settings: Settings) -> list[Results]:
        return [self.results(settings), self._storeless]

    def answer(self, request: Request) -> Answer:
        mode = request.settings.mode
        if mode == "off":
            record_miss(request)
            return Answer(untuned_choices(request, None))
        results = self._results_for(request)
        is_missed = mode == "frozen" and request.address in results.missed
        known = self.find(request, reload=not is_missed)
        if known is None:
            record_miss(request)
            if mode == "strict":
                raise NotTuned(f"{request} is not tuned, and the mode is 'strict'. {_HOW_TO_TUNE}")
            if not is_missed:
                self._key_watch.note_miss(request)
            if mode == "frozen":
                results.missed.add(request.address)
                self._warn_once(request.address, f"{request} runs untuned. {_HOW_TO_TUNE}")
            elif not request.device._backend.is_capturing(request.stream, request.inputs):
                known = self._tune_for_a_call(request)
        if known is None:
            stale = results.recall(request.address)
            return Answer(
                untuned_choices(request, stale.record if stale else None), mode == "frozen"
            )
        names = [*known.record.ranking, known.record.reference, request.spec.reference.name]
        unsafe = _unsafe_names(known.record) - {known.winner_in(request)}
        return Answer(tuple(name for name in dict.fromkeys(names) if name not in unsafe))

    def find(self, request: Request, *, reload: bool = True) -> Known | None:
        """The result that a call in this mode would follow. Runs nothing."""
        results = self._results_for(request)
        known = results.recall(request.address)
        if reload and not self._is_usable(known, request):
            known = results.reload(request.address)
        if known is None or not self._is_usable(known, request):
            needs_a_race = self._history_of(known, request) and known and known.winner_in(request)
            known = None if needs_a_race else self._find_shipped(request)
        if known is not None and not known.is_counted:
            known.is_counted = True
            self.loads += 1
        return known

    def tune(
        self, request: Request, *, force: bool = False, widen: bool = False, wait: bool = True
    ) -> Known | None:
        """Tune unless a finished result stands. `None` if another tuning is in the way."""
        # Judged as in the mode "tune", in which a stale result does not stand.
        judged = attrs.evolve(request, follows_stale=False)

        def finished() -> Known | None:
            known = None if force else self.find(judged)
            if known is None or known.source == "shipped" or known.record.pinned:
                return known
            return known if known.record.finished and not widen else None

        if known := finished():
            return known
        if request.device._backend.is_capturing(request.stream, request.inputs):
            raise TuningError(f"cannot tune {request} while its stream is captured into a graph")
        claim = Claim(request, self._results_for(request).store)
        if claim.is_nested_in_itself:
            raise TuningError(f"a candidate of {request} asked to tune the key that it runs for")
        try:
            if claim.wait(lambda: finished() is not None, 10 * STALL_SECONDS if wait else 0):
                self._results_for(request).reload(request.address)
                return finished() or self._tune_claimed(request, claim, force=force, widen=widen)
        finally:
            claim.release()
        return finished()

    def pin(self, request: Request, name: str) -> Known:
        if request.spec.find(name) is None:
            known_names = ", ".join(request.spec.members)
            raise ValueError(f"cannot pin {name!r}: the set has only {known_names}")
        results = self.results(request.settings)
        earlier = results.reload(request.address)
        record = earlier.record if earlier else _blank_record(request)
        for trial in record.trials:
            if trial.name == name and trial.status == "wrong":
                message = f"pinning {name!r}, which was wrong in {request}: {trial.reason}"
                log.warning("%s", printable(message))
        checked = {trial.name for trial in record.trials if trial.status == "ok"}
        ranking = (name, *(other for other in record.ranking if other in checked - {name}))
        pinned = attrs.evolve(record, ranking=ranking, pinned=True, finished=True)
        return results.keep(pinned, "pinned", set())

    def _results_for(self, request: Request) -> Results:
        return self._storeless if request.settings.mode == "off" else self.results(request.settings)

    def _is_usable(self, known: Known | None, request: Request) -> bool:
        if known is None or known.winner_in(request) is None:
            return False
        return request.follows_stale or known.is_current(request)

    def _history_of(self, known: Known | None, request: Request) -> Record | None:
        """The record, if its times can be set beside new ones."""
        if known is None or known.record.toolchain != request.device._backend.toolchain:
            return None
        return known.record

    def _find_shipped(self, request: Request) -> Known | None:
        if self._shipped is None or request.settings.mode == "off":
            return None
        for record in self._shipped.matches(request):
            known = self._shipped_known.setdefault(record.address, Known(record, "shipped"))
            if known.winner_in(request):
                return known
        return None

    def _tune_for_a_call(self, request: Request) -> Known | None:
        """`None` if the call has to be answered untuned."""
        claim = Claim(request, self._results_for(request).store)
        if claim.is_nested_in_itself:
            return None
        patience = 0 if request.address in self._stalled else STALL_SECONDS
        try:
            is_held = claim.wait_for_a_call(lambda: self.find(request) is not None, patience)
            if known := self.find(request):
                return known
            if is_held:
                return self._tune_claimed(request, claim)
            self._stalled.add(request.address)  # one long wait is enough
            self._warn_once("stall", f"{request} runs untuned: another tuning is in the way")
        except Exception as error:
            if isinstance(error, TuningError) or not is_out_of_memory(error):
                raise
            self._warn_once("memory", f"{request} runs untuned for now: {describe_error(error)}")
        finally:
            claim.release()
        return None

    def _tune_claimed(
        self, request: Request, claim: Claim, *, force: bool = False, widen: bool = False
    ) -> Known:
        results = self._results_for(request)
        earlier = None if force else results.recall(request.address)
        history = History(request, self._history_of(earlier, request))
        plan = Plan(request, history, widen=widen)
        raced = {request.sources.digest, *(earlier.raced if earlier else ())}
        if earlier and history.is_finished and not plan:  # the edit brought nothing to race
            record = history.extended(
                {}, [], reference=None, unsettled=(), covered=request.sources.members, finished=True
            )
            return results.keep(
                record, "stored" if earlier.record.pinned else earlier.source, raced
            )
        backend, report = request.device._backend, functools.partial(self._report, request)
        with backend.stopwatch(
            request.stream, request.inputs, request.settings.cold_cache
        ) as watch:
            started = watch.now()
            try:
                record = Contest(request, history, plan, claim, watch, report).run()
            except LostDevice as lost:
                results.keep(lost.record, "tuned", set())
                raise DeviceLost(
                    f"a candidate of {request} cost the device; a new process will skip it:",
                    {lost.trial.name: lost.trial.reason},
                ) from None
            finally:
                seconds = watch.now() - started
                self.seconds += seconds
        self.tunings += 1
        known = results.keep(record, "tuned", raced)
        log.info("tuned %s in %.3g s: %s", str(request), seconds, printable(str(record.winner)))
        return known

    def _report(self, request: Request, trial: Trial) -> None:
        verb = "is wrong" if trial.status == "wrong" else "failed"
        self._warn_once(
            (request.address.set_name, trial.name, trial.status),
            f"candidate {trial.name!r} {verb} in {request}: {trial.reason}",
        )

    def _warn_once(self, topic: object, message: str) -> None:
        level = logging.DEBUG if topic in self._warned else logging.WARNING
        self._warned.add(topic)
        log.log(level, "%s", printable(message))


_HOW_TO_TUNE = (
    "To tune it, run once with RUDATUNE_MODE=tune or call the tuner's tune(); or set "
    "RUDATUNE_RECORD=FILE, and later run `rudatune tune FILE`."
)


def untuned_choices(request: Request, record: Record | None) -> tuple[str, ...]:
    """The heuristic's choices, else the reference. Those known to be broken are left out."""
    broken = {t.name for t in (record.trials if record else ()) if t.status in ("failed", "wrong")}
    chosen = itertools.islice(guesses(request.spec, request.key), MAX_UNTUNED_CHOICES)
    names = [tunable.name for tunable in chosen if tunable.name not in broken]
    return tuple(dict.fromkeys([*names, request.spec.reference.name]))


def _unsafe_names(record: Record) -> set[str]:
    return {t.name for t in record.trials if t.reason.startswith((LOST_THE_DEVICE, IN_ISOLATION))}


def _blank_record(request: Request) -> Record:
    return Record(
        address=request.address,
        key_text=describe_key(request.key),
        arch=request.device.arch,
        toolchain=request.device._backend.toolchain,
        ranking=(),
    )
