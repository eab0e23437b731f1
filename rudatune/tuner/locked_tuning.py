"""Running a `TuningPlan`: take the key's lock, look again, tune, and store the record."""

from __future__ import annotations

import functools
from collections.abc import Collection

from rudatune.decision import Source, printable
from rudatune.errors import DeviceLost, TuningError
from rudatune.locking.tuning_lock import STALL_SECONDS, TuningLock
from rudatune.log import WarnOnce, log
from rudatune.results.cache import Result
from rudatune.results.history import History
from rudatune.results.lookup import Freshness, Results
from rudatune.results.prediction.predictor import Predictors
from rudatune.results.request import Request
from rudatune.store.record import Record
from rudatune.tuning.driver import run_tuning
from rudatune.tuning.effects.real_run import RealRun
from rudatune.tuning.plan import TuningPlan
from rudatune.tuning.select.selection import Selection
from rudatune.tuning.select.shortlist import narrow_by_other_keys
from rudatune.tuning.trial.failures import ContextLost, NotTunable, ReferenceRaised


class LockedTunings:
    """Runs one tuner's tunings, and counts them."""

    def __init__(self, results: Results, predictors: Predictors, warn: WarnOnce) -> None:
        self._results, self._predictors, self._warn = results, predictors, warn
        self.count, self.seconds = 0, 0.0

    def tune_now(
        self,
        request: Request,
        *,
        force: bool = False,
        widen: bool = False,
        wait: bool = True,
        is_made_up: bool = False,
    ) -> Result | None:
        """For `LocalTuner.tune`, whose errors it raises. `None` if the lock stays taken."""

        def is_enough(request: Request) -> bool:
            found = self._results.look_up(request)
            if force or found.state is not Freshness.FOUND or found.result is None:
                return False
            record = found.result.record
            is_narrow = record.shortlisted and request.settings.shortlist is None
            is_given = found.result.source == "shipped" or record.pinned
            return is_given or (record.finished and not (widen or is_narrow))

        if not is_enough(request):
            if request.is_capturing():
                raise TuningError(
                    f"cannot tune {request} while its stream is captured into a graph"
                )
            plan = TuningPlan(
                request=request,
                is_enough=is_enough,
                narrow=functools.partial(narrow_by_other_keys, request, self._predictors),
                patience=10 * STALL_SECONDS * wait,
                force=force,
                widen=widen,
                is_made_up=is_made_up,
            )
            try:
                is_done = self.run(plan, None)
                return self._results.look_up(request, reload=False).result if is_done else None
            except NotTunable as obstacle:
                raise TuningError(f"cannot tune {request}: {obstacle}") from None
            except ReferenceRaised as raised:
                error = raised.error
            raise error  # outside the handler, so that the reference's own error is not chained
        return self._results.look_up(request, reload=False).result

    def run(self, plan: TuningPlan, real_run: RealRun | None) -> bool:
        """Returns false if another tuning was in the way. Raises as `run_tuning` does.

        `real_run` is that of the call which is waiting, and `None` for an explicit tuning.
        """
        request = plan.request
        lock = TuningLock(request, self._results.cache(request.settings).store)
        if lock.is_held_by_this_thread:
            raise TuningError(f"a candidate of {request} asked to tune the key that it runs for")
        is_enough = functools.partial(plan.is_enough, request)

        def wait_and_tune() -> bool:
            is_held = (lock.wait if real_run is None else lock.wait_for_a_call)(
                is_enough, plan.patience
            )
            if is_held:
                self._results.cache(request.settings).reload(request.address, request.fallbacks)
            if is_enough():
                return True
            if is_held:
                self._tune(plan, real_run, lock)
            return is_held

        return lock.releasing_after(wait_and_tune)

    def _tune(self, plan: TuningPlan, real_run: RealRun | None, lock: TuningLock) -> None:
        request, clock = plan.request, plan.request.device._backend.now
        earlier = None if plan.force else self._results.cache(request.settings).get(request.address)
        history = History(request, earlier.record if earlier else None)
        is_narrow = bool(earlier and earlier.record.shortlisted) and real_run is None
        widen = plan.widen or (is_narrow and request.settings.shortlist is None)
        selection = Selection(request, history, widen=widen)
        tuned_sets = {request.sources.digest, *(earlier.tuned_sets if earlier else ())}
        if earlier and history.is_finished and not (selection or history.voided):  # nothing is new
            source = "stored" if earlier.record.pinned else earlier.source
            self._save(request, history.brought_up_to_date(), source, tuned_sets)
            return
        plan.narrow(selection, history)
        started = clock()
        try:
            record = run_tuning(plan, history, selection, real_run, lock, self._warn)
        except ContextLost as lost:
            self._save(request, history.extended(lost.verdicts), "tuned")  # a restart skips it
            raise device_lost(request, lost) from None
        finally:
            self.seconds += (seconds := clock() - started)
        self.count += 1
        log.info("tuned %s in %.3g s: %s", str(request), seconds, printable(str(record.winner)))
        first_ran = {t.name for t in record.trials if t.status == "ok"} - history.trials.keys()
        compiles = {name: record.compile_seconds.get(name, 0) for name in first_ran}
        self._predictors.note_compiles(request, compiles)
        self._save(request, record, "tuned", tuned_sets).raced_at = clock()

    def _save(
        self, request: Request, record: Record, source: Source, tuned_sets: Collection[str] = ()
    ) -> Result:
        result = self._results.cache(request.settings).save(record, source, tuned_sets)
        self._predictors.note(request, result.record)
        return result


def device_lost(request: Request, lost: ContextLost) -> DeviceLost:
    return DeviceLost(
        f"a candidate of {request} faulted, and the CUDA context is lost. Restart the process, "
        "which will skip it, or tune with isolate=True:",
        {name: verdict.trial.reason for name, verdict in lost.verdicts.items()},
    )
