"""The miss path: look up, ask the mode, and tune under the key's lock. Start at `answer`."""

from __future__ import annotations

import attrs

from rudatune.decision import printable
from rudatune.errors import DeviceLost, TuningError
from rudatune.locking.tuning_lock import STALL_SECONDS, TuningLock
from rudatune.log import WarnOnce, log
from rudatune.offline.recording.recorder import record_miss
from rudatune.results.cache import Entry
from rudatune.results.history import History
from rudatune.results.lookup import Results
from rudatune.results.request import Request
from rudatune.store.record import Address
from rudatune.tuner.key_watch import KeyWatch
from rudatune.tuner.modes import MODES, Action
from rudatune.tuning.budget import Budget
from rudatune.tuning.driver import Tuning
from rudatune.tuning.select.catalog import untuned_choices
from rudatune.tuning.select.selection import Selection
from rudatune.tuning.trial.runner import describe_error, is_out_of_memory
from rudatune.tuning.trial.trials import ContextLost, Trials, trial_inputs


@attrs.frozen
class Answer:
    """The candidates that answer a call. Each runs only if those before it refuse."""

    names: tuple[str, ...]
    is_lasting: bool = True  # else it gets no route, and the next call asks again


class MissPath:
    """Answers the calls of one tuner that have no route."""

    def __init__(self, results: Results) -> None:
        self._results = results
        key_watch = KeyWatch()
        self._modes = {name: kind(results, key_watch) for name, kind in MODES.items()}
        self._warn = WarnOnce()
        self._stalled: set[Address] = set()  # keys for which a call has waited in vain
        self.tunings, self.loads, self.seconds = 0, 0, 0.0

    def answer(self, request: Request) -> Answer:
        mode = self._modes[request.settings.mode]
        found = mode.look_up(request)
        if found.entry and mode.follows(found):
            return Answer(self._counted(found.entry).run_order(request))
        record_miss(request)
        action = mode.without_result(request)
        can_tune = action is Action.TUNE and not request.is_capturing()
        if can_tune and (entry := self._tune_for_a_call(request)):
            return Answer(entry.run_order(request))
        untuned = untuned_choices(request, found.entry.record if found.entry else None)
        return Answer(untuned, is_lasting=action is Action.RUN_UNTUNED)

    def find(self, request: Request, *, as_a_call: bool = False) -> Entry | None:
        """The current result; `as_a_call`, also a stale one that a call would follow."""
        mode = self._modes[request.settings.mode if as_a_call else "tune"]
        found = self._results.look_up(request, stale_ok=mode.follows_stale)
        return self._counted(found.entry) if found.entry and mode.follows(found) else None

    def tune(
        self, request: Request, *, force: bool = False, widen: bool = False, wait: bool = True
    ) -> Entry | None:
        """Tune in any mode, unless a finished result stands. `None` if the lock stays taken."""

        def finished() -> Entry | None:
            entry = None if force else self.find(request)
            if entry is None or entry.source == "shipped" or entry.record.pinned:
                return entry
            return entry if entry.record.finished and not widen else None

        if entry := finished():
            return entry
        if request.is_capturing():
            raise TuningError(f"cannot tune {request} while its stream is captured into a graph")
        cache = self._results.cache(request.settings)
        lock = TuningLock(request, cache.store)
        if lock.is_held_by_this_thread:
            raise TuningError(f"a candidate of {request} asked to tune the key that it runs for")
        try:
            if lock.wait(lambda: finished() is not None, 10 * STALL_SECONDS if wait else 0):
                cache.reload(request.address)
                return finished() or self._tune_locked(request, lock, force=force, widen=widen)
        finally:
            lock.release()
        return finished()

    def _tune_for_a_call(self, request: Request) -> Entry | None:
        """`None` if the call has to be answered untuned."""
        lock = TuningLock(request, self._results.cache(request.settings).store)
        if lock.is_held_by_this_thread:
            return None
        patience = 0 if request.address in self._stalled else STALL_SECONDS
        try:
            is_held = lock.wait_for_a_call(lambda: self.find(request) is not None, patience)
            if entry := self.find(request):
                return entry
            if is_held:
                return self._tune_locked(request, lock)
            self._stalled.add(request.address)
            self._warn("stall", f"{request} runs untuned: another tuning is in the way")
        except Exception as error:
            if isinstance(error, TuningError) or not is_out_of_memory(error):
                raise
            self._warn("memory", f"{request} runs untuned for now: {describe_error(error)}")
        finally:
            lock.release()
        return None

    def _tune_locked(
        self, request: Request, lock: TuningLock, *, force: bool = False, widen: bool = False
    ) -> Entry:
        cache, settings = self._results.cache(request.settings), request.settings
        earlier = None if force else cache.get(request.address)
        history = History(request, earlier.record if earlier else None)
        selection = Selection(request, history, widen=widen)
        tuned_sets = {request.sources.digest, *(earlier.tuned_sets if earlier else ())}
        if earlier and history.is_finished and not selection:  # the edit brought nothing to race
            record = history.extended({}, covered=request.sources.members, finished=True)
            source = "stored" if earlier.record.pinned else earlier.source
            return cache.save(record, source, tuned_sets)
        backend = request.device._backend
        with backend.stopwatch(request.stream, request.inputs, settings.cold_cache) as stopwatch:
            budget = Budget(stopwatch.now, settings.budget)
            try:
                inputs = trial_inputs(request, lock)
                trials = Trials(request, inputs, budget, stopwatch, lock, self._warn)
                record = Tuning(request, history, selection, trials, budget, stopwatch).run()
            except ContextLost as lost:
                cache.save(history.extended(lost.verdicts), "tuned")  # so that a restart skips it
                raise DeviceLost(
                    f"a candidate of {request} faulted, and the CUDA context is lost. Restart the "
                    "process, which will skip it, or tune with isolate=True:",
                    {name: verdict.trial.reason for name, verdict in lost.verdicts.items()},
                ) from None
            finally:
                self.seconds += (seconds := budget.elapsed)
        self.tunings += 1
        log.info("tuned %s in %.3g s: %s", str(request), seconds, printable(str(record.winner)))
        return cache.save(record, "tuned", tuned_sets)

    def _counted(self, entry: Entry) -> Entry:
        if not entry.is_counted:
            entry.is_counted = True
            self.loads += 1
        return entry
