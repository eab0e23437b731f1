"""The miss path: look up, ask the mode, and tune under the key's lock. Start at `answer`."""

from __future__ import annotations

from collections.abc import Collection

import attrs

from rudatune.decision import Decision, Source, printable
from rudatune.errors import DeviceLost, TuningError
from rudatune.locking.tuning_lock import STALL_SECONDS, TuningLock
from rudatune.log import WarnOnce, log
from rudatune.offline.recording.recorder import record_miss
from rudatune.results.cache import Entry
from rudatune.results.history import History
from rudatune.results.lookup import Results, State
from rudatune.results.prediction.predictor import Predictors
from rudatune.results.request import Request
from rudatune.store.record import Address, Record
from rudatune.tuner.account import Account
from rudatune.tuner.adaptive import Allowance, Review, TimedRoute
from rudatune.tuner.key_watch import KeyWatch
from rudatune.tuner.modes import MODES, Action
from rudatune.tuning.budget import Budget
from rudatune.tuning.driver import Tuning
from rudatune.tuning.select.catalog import untuned_choices
from rudatune.tuning.select.selection import Selection
from rudatune.tuning.select.shortlist import guess, narrow, without_compiles
from rudatune.tuning.trial.runner import describe_error, is_out_of_memory
from rudatune.tuning.trial.trials import ContextLost, Trials, trial_inputs


@attrs.frozen
class Answer:
    """The candidates that answer a call. Each runs only if those before it refuse."""

    names: tuple[str, ...]
    is_lasting: bool = True  # else it gets no route, and the next call asks again
    is_guess: bool = False  # it rests on other keys' results, and holds until one of them changes
    timed: TimedRoute | None = None  # in the mode "adaptive": what runs them


class MissPath:
    """Answers the calls of one tuner that have no route."""

    def __init__(self, results: Results) -> None:
        self._results = results
        self.predictors, self._account = Predictors(results), Account()
        shared = results, self.predictors, KeyWatch()
        self._modes = {name: kind(*shared) for name, kind in MODES.items()}
        self._warn = WarnOnce()
        self._stalled: set[Address] = set()  # keys for which a call has waited in vain
        self.tunings, self.loads, self.seconds = 0, 0, 0.0

    def answer(self, request: Request) -> Answer:
        mode = self._modes[request.settings.mode]
        found = mode.look_up(request)
        if found.entry and mode.follows(found):
            return Answer(self._counted(request, found.entry).run_order(request))
        record_miss(request)
        action = mode.without_result(request)
        if action is Action.TUNE_IF_EARNED:
            return self._answer_adaptively(request, found.entry)
        if action is Action.PREDICT:
            record = found.entry.record if found.entry else None
            return Answer(guess(request, self.predictors.get(request), record).names, is_guess=True)
        can_tune = action is Action.TUNE and not request.is_capturing()
        if can_tune and (entry := self._tune_for_a_call(request)):
            return Answer(entry.run_order(request))
        untuned = untuned_choices(request, found.entry.record if found.entry else None)
        return Answer(untuned, is_lasting=action is Action.RUN_UNTUNED)

    def find(self, request: Request, *, as_a_call: bool = False) -> Entry | None:
        """The current result; `as_a_call`, also a stale one that a call would follow."""
        mode = self._modes[request.settings.mode if as_a_call else "tune"]
        found = self._results.look_up(request, stale_ok=mode.follows_stale)
        is_usable = found.state is State.FOUND or (
            mode.follows_stale and found.state is State.STALE
        )
        return self._counted(request, found.entry) if found.entry and is_usable else None

    def predict(self, request: Request) -> Decision | None:
        """What a call with no result would run, if that is a prediction."""
        if request.settings.mode not in ("predict", "adaptive"):
            return None
        guessed = guess(request, predictor := self.predictors.get(request), None)
        if request.settings.mode == "adaptive":
            guessed = without_compiles(
                request, guessed, predictor, self._account.compiled(request.address)
            )
        if (winner := guessed.names[0]) not in guessed.predicted:
            return None
        return Decision(request.key, winner, (), False, "predicted")

    def tune(
        self, request: Request, *, force: bool = False, widen: bool = False, wait: bool = True
    ) -> Entry | None:
        """Tune in any mode, unless a finished result stands. `None` if the lock stays taken."""

        def finished() -> Entry | None:
            entry = None if force else self.find(request)
            if entry is None or entry.source == "shipped" or entry.record.pinned:
                return entry
            is_narrow = entry.record.shortlisted and request.settings.shortlist is None
            return entry if entry.record.finished and not (widen or is_narrow) else None

        if entry := finished():
            return entry
        if request.is_capturing():
            raise TuningError(f"cannot tune {request} while its stream is captured into a graph")
        cache = self._results.cache(request.settings)
        lock = TuningLock(request, cache.store)
        if lock.is_held_by_this_thread:
            raise TuningError(f"a candidate of {request} asked to tune the key that it runs for")

        def wait_and_tune() -> Entry | None:
            if not lock.wait(lambda: finished() is not None, 10 * STALL_SECONDS if wait else 0):
                return finished()
            earlier = cache.reload(request.address)
            if earlier and earlier.record.shortlisted and request.settings.shortlist is None:
                return finished() or self._tune_locked(request, lock, force=force, widen=True)
            return finished() or self._tune_locked(request, lock, force=force, widen=widen)

        return lock.releasing_after(wait_and_tune)

    def _answer_adaptively(self, request: Request, entry: Entry | None) -> Answer:
        review = Review(request, entry, self._account, self.predictors)
        if allowance := review.allowance():
            with review.tuning(allowance):
                entry = self._tune_for_a_call(allowance.request, allowance)
            if entry and entry.record.finished:
                self._account.close(request.address)
                return Answer(entry.run_order(request))
            if entry:
                review.note_result(entry)
        timed = review.timed_route()
        return Answer(timed.names, timed=timed)

    def _tune_for_a_call(
        self, request: Request, allowance: Allowance | None = None
    ) -> Entry | None:
        """`None` if the call has to be answered untuned. On an `allowance` it waits for nobody."""
        lock = TuningLock(request, self._results.cache(request.settings).store)
        if lock.is_held_by_this_thread:
            return None
        return lock.releasing_after(lambda: self._wait_and_tune(request, lock, allowance))

    def _wait_and_tune(
        self, request: Request, lock: TuningLock, allowance: Allowance | None
    ) -> Entry | None:
        patience = 0 if allowance or request.address in self._stalled else STALL_SECONDS
        try:
            is_held = lock.wait_for_a_call(lambda: self.find(request) is not None, patience)
            if (entry := self.find(request)) and (entry.record.finished or not allowance):
                return entry
            if is_held:
                return self._tune_locked(request, lock, allowance=allowance)
            if not allowance:
                self._stalled.add(request.address)
                self._warn("stall", f"{request} runs untuned: another tuning is in the way")
        except Exception as error:
            if isinstance(error, TuningError) or not is_out_of_memory(error):
                raise
            self._warn("memory", f"{request} runs untuned for now: {describe_error(error)}")
        return None

    def _tune_locked(
        self,
        request: Request,
        lock: TuningLock,
        *,
        force: bool = False,
        widen: bool = False,
        allowance: Allowance | None = None,
    ) -> Entry:
        cache, settings = self._results.cache(request.settings), request.settings
        earlier = None if force else cache.get(request.address)
        history = History(request, earlier.record if earlier else None)
        selection = Selection(request, history, widen=widen)
        tuned_sets = {request.sources.digest, *(earlier.tuned_sets if earlier else ())}
        if earlier and history.is_finished and not selection:  # the edit brought nothing to race
            record = history.extended({}, covered=request.sources.members, finished=True)
            source = "stored" if earlier.record.pinned else earlier.source
            return self._save(request, record, source, tuned_sets)
        if allowance:
            allowance.narrow(selection)
        elif settings.shortlist is not None or selection.is_searched:
            narrow(selection, request, self.predictors.get(request))
        backend = request.device._backend
        with backend.stopwatch(request.stream, request.inputs, settings.cold_cache) as stopwatch:
            budget = Budget(stopwatch.now, settings.budget)
            try:
                inputs = trial_inputs(request, lock)
                trials = Trials(request, inputs, budget, stopwatch, lock, self._warn)
                trials.preparer.skip(allowance.use.prepared if allowance else {})
                record = Tuning(request, history, selection, trials, budget, stopwatch).run()
            except ContextLost as lost:
                self._save(request, history.extended(lost.verdicts), "tuned")  # a restart skips it
                raise DeviceLost(
                    f"a candidate of {request} faulted, and the CUDA context is lost. Restart the "
                    "process, which will skip it, or tune with isolate=True:",
                    {name: verdict.trial.reason for name, verdict in lost.verdicts.items()},
                ) from None
            finally:
                self.seconds += (seconds := budget.elapsed)
        self.tunings += 1
        log.info("tuned %s in %.3g s: %s", str(request), seconds, printable(str(record.winner)))
        first_ran = trials.passed.keys() - history.trials.keys()
        self.predictors.note_compiles(
            request, {n: record.compile_seconds.get(n, 0) for n in first_ran}
        )
        return self._save(request, record, "tuned", tuned_sets)

    def _save(
        self, request: Request, record: Record, source: Source, tuned_sets: Collection[str] = ()
    ) -> Entry:
        self.predictors.note(request, record)
        return self._results.cache(request.settings).save(record, source, tuned_sets)

    def _counted(self, request: Request, entry: Entry) -> Entry:
        if not entry.is_counted:
            if entry.source != "shipped":  # another process may have written it only just now
                self.predictors.note(request, entry.record)
            entry.is_counted = True
            self.loads += 1
        return entry
