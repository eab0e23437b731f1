"""The miss path: look up, ask the mode, and tune under the key's lock. Start at `answer`."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection

import attrs

from rudatune.decision import Decision, Source, printable
from rudatune.errors import DeviceLost, TuningError
from rudatune.locking.tuning_lock import STALL_SECONDS, TuningLock
from rudatune.log import WarnOnce, log
from rudatune.offline.recording.recorder import record_miss
from rudatune.results.cache import Entry
from rudatune.results.history import History
from rudatune.results.lookup import Lookup, Results, State
from rudatune.results.prediction.predictor import Predictors
from rudatune.results.request import Request
from rudatune.store.record import Address, Record
from rudatune.tuner.account import Account
from rudatune.tuner.adaptive import Review, TimedRoute
from rudatune.tuner.allowance import Allowance
from rudatune.tuner.key_watch import KeyWatch
from rudatune.tuner.modes import MODES, Action, Mode
from rudatune.tuning.budget import Budget
from rudatune.tuning.driver import Tuning
from rudatune.tuning.select.catalog import untuned_choices
from rudatune.tuning.select.selection import Selection
from rudatune.tuning.select.shortlist import guess, narrow, without_compiles
from rudatune.tuning.timing.race import PRESETS
from rudatune.tuning.trial.evidence import has_better_evidence
from rudatune.tuning.trial.failures import describe_error, is_out_of_memory
from rudatune.tuning.trial.global_state import leaving_no_trace
from rudatune.tuning.trial.obstacles import NotTunable, check_call, holds_no_data
from rudatune.tuning.trial.trials import ContextLost, Trials, trial_inputs

LOOKS_AT_EVERY_CALL = 32
RAREST_LOOK = 1024  # calls


@attrs.frozen
class Answer:
    """The candidates that answer a call. Each runs only if those before it refuse."""

    names: tuple[str, ...]
    calls: int | None = None  # how many later calls it answers before one is a miss; None is all
    is_guess: bool = False  # it rests on other keys' results, and holds until one of them changes
    timed: TimedRoute | None = None  # in the mode "adaptive": what runs them


class MissPath:
    """Answers the calls of one tuner that have no route."""

    def __init__(self, results: Results) -> None:
        self._results = results
        self.predictors, self._account = Predictors(results), Account()
        self._key_watch = KeyWatch()
        shared = results, self.predictors, self._key_watch
        self._modes = {name: kind(*shared) for name, kind in MODES.items()}
        self._warn = WarnOnce()
        self._stalled: set[Address] = set()  # keys for which a call has waited in vain
        self._looks: Counter[Address] = Counter()  # at keys that wait for better inputs
        self.tunings, self.loads, self.seconds = 0, 0, 0.0

    def answer(self, request: Request, *, is_traced: bool = False) -> Answer:
        self._key_watch.note_set(request)
        mode = self._modes[request.settings.mode]
        found = mode.look_up(request)
        entry, record = found.entry, found.entry.record if found.entry else None
        if entry and mode.follows(found) and (is_traced or not _is_retry(request, found, mode)):
            return self._follow(request, self._counted(request, entry), mode)
        if request.settings.mode != "strict" and (is_traced or holds_no_data(request)):
            if entry and found.state is State.FOUND:  # unfinished, in the mode "adaptive"
                return Answer(entry.run_order(request), calls=0)
            return Answer(untuned_choices(request, record), calls=0)
        if not is_traced:
            record_miss(request)
        action = mode.without_result(request)
        if action is Action.PREDICT:
            return Answer(guess(request, self.predictors.get(request), record).names, is_guess=True)
        if action is Action.RUN_UNTUNED:
            return Answer(untuned_choices(request, record))
        calls = 0
        try:
            # A stand-in for the reference may be wrong, so its retry does not wait to be earned.
            if action is Action.TUNE_IF_EARNED and not _has_a_stand_in(request, found):
                return self._answer_adaptively(request, entry)
            if not request.is_capturing() and (tuned := self._tune_for_a_call(request)):
                return self._follow(request, tuned, mode)
        except NotTunable as obstacle:
            if obstacle.topic is not None:
                self._warn(obstacle.topic, f"{request} runs untuned: {obstacle}")
                calls = self._calls_until_next_look(request)
        except TuningError as error:  # a retry that finds nothing leaves the result as it was
            if found.state is not State.PROVISIONAL or isinstance(error, DeviceLost):
                raise
        if entry and found.state is State.PROVISIONAL:
            return self._follow(request, entry, mode)
        return Answer(untuned_choices(request, record), calls)

    def find(self, request: Request, *, as_a_call: bool = False) -> Entry | None:
        """The result that needs no tuning; `as_a_call`, any that would answer a call for now."""
        mode = self._modes[request.settings.mode if as_a_call else "tune"]
        found = self._results.look_up(request, stale_ok=mode.follows_stale)
        if found.state is State.STALE:
            is_usable = mode.follows_stale
        else:
            is_usable = found.state is not State.MISSING
            is_usable &= as_a_call or not _is_retry(request, found, mode)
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
            earlier = cache.reload(request.address, request.fallbacks)
            if earlier and earlier.record.shortlisted and request.settings.shortlist is None:
                return finished() or self._tune_locked(request, lock, force=force, widen=True)
            return finished() or self._tune_locked(request, lock, force=force, widen=widen)

        try:
            return lock.releasing_after(wait_and_tune)
        except NotTunable as obstacle:
            raise TuningError(f"cannot tune {request}: {obstacle}") from None

    def _answer_adaptively(self, request: Request, entry: Entry | None) -> Answer:
        review = Review(request, entry, self._account, self.predictors)
        if allowance := review.allowance():
            with review.tuning(allowance):
                entry = self._tune_for_a_call(allowance.request, allowance)
            if entry and entry.record.finished:
                self._account.close(request.address)
                return self._follow(request, entry, self._modes["adaptive"])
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
        check_call(request)
        record = earlier.record if earlier else None
        is_retry = bool(record and record.doubt and has_better_evidence(request, record.doubt))
        history = History(request, record, is_retry)
        selection = Selection(request, history, widen=widen)
        tuned_sets = {request.sources.digest, *(earlier.tuned_sets if earlier else ())}
        if earlier and history.is_finished and not (selection or history.voided):  # nothing is new
            record = history.extended({}, covered=request.sources.members, finished=True)
            source = "stored" if earlier.record.pinned else earlier.source
            return self._save(request, record, source, tuned_sets)
        if allowance:
            allowance.narrow(selection, history)
        elif settings.shortlist is not None or selection.is_searched:
            narrow(selection, request, self.predictors.get(request))
        backend = request.device._backend
        policy = allowance.policy if allowance else PRESETS[settings.preset]
        with (
            leaving_no_trace(),
            backend.stopwatch(request.stream, request.inputs, settings.cold_cache) as stopwatch,
        ):
            budget = Budget(stopwatch.now, settings.budget, is_strict=allowance is not None)
            try:
                inputs = trial_inputs(request, lock)
                trials = Trials(request, inputs, budget, stopwatch, lock, self._warn)
                trials.preparer.skip(allowance.use.prepared if allowance else {})
                tuning = Tuning(request, history, selection, trials, budget, stopwatch, policy)
                record = tuning.run()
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

    def _follow(self, request: Request, entry: Entry, mode: Mode) -> Answer:
        is_final = not (entry.record.doubt and mode.retries_doubts) or entry.source == "shipped"
        calls = None if is_final else self._calls_until_next_look(request)
        return Answer(entry.run_order(request), calls)

    def _calls_until_next_look(self, request: Request) -> int:
        """A look reads all the inputs. So if better ones do not come soon, few calls get one."""
        self._looks[request.address] += 1
        return min(max(self._looks[request.address] - LOOKS_AT_EVERY_CALL, 0) ** 2, RAREST_LOOK)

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


def _is_retry(request: Request, found: Lookup, mode: Mode) -> bool:
    """Whether this call is to repeat the verdicts that are in doubt."""
    doubt = found.entry.record.doubt if found.entry else None
    if doubt is None or found.state is not State.PROVISIONAL or not mode.retries_doubts:
        return False
    can_run = not (holds_no_data(request) or request.is_capturing())
    return can_run and has_better_evidence(request, doubt)


def _has_a_stand_in(request: Request, found: Lookup) -> bool:
    """Whether a provisional result rests on another candidate than the reference."""
    reference = found.entry.record.reference if found.entry else None
    return found.state is State.PROVISIONAL and reference != request.spec.reference.name
