"""The trials that one real call may run before it is answered: a tuning, a check or a sample."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence

import attrs

from rudatune.errors import TuningError
from rudatune.log import WarnOnce
from rudatune.results.evidence import Verdict, with_verdicts
from rudatune.results.lookup import Results
from rudatune.results.request import Request
from rudatune.store.record import Cause, Record
from rudatune.tuner.locked_tuning import LockedTunings, device_lost
from rudatune.tuner.schedule import KeySchedule, Retries, budget_for
from rudatune.tuner.second_look import look_again
from rudatune.tuning.effects.real_run import RealRun
from rudatune.tuning.live_check import Checked, check_call
from rudatune.tuning.plan import TuningPlan
from rudatune.tuning.trial.failures import (
    ChangesState,
    ContextLost,
    NotTunable,
    ReferenceRaised,
    describe_error,
    is_out_of_memory,
)

CHANGES_BEFORE_A_WARNING = 3  # a cache has usually settled by then


@attrs.define(eq=False, kw_only=True)
class CallTrials:
    """Each method turns what stands in its way into `obstacle`, and a pause before the next try."""

    request: Request
    schedule: KeySchedule
    results: Results
    tunings: LockedTunings
    warn: WarnOnce
    on_change: Callable[[Request, Record], None]  # the key's routes no longer hold
    obstacle: type[BaseException] | None = None
    real_run: RealRun = attrs.field(init=False)

    def __attrs_post_init__(self) -> None:
        self.real_run = RealRun(functools.partial(self.results.broken_names, self.request))

    def tune(self, plan: TuningPlan) -> None:
        retries = self.schedule.tuning
        if retries.tries:  # nobody waits twice for one key
            plan = attrs.evolve(plan, patience=0)

        def work() -> None:
            if not self.tunings.run(plan, self.real_run):
                raise NotTunable("another tuning is in the way", "stall" if plan.patience else None)

        self._attempt(work, retries)

    def check(self, names: Sequence[str], *, answers_the_call: bool = False) -> Checked:
        """Check these in turn until one passes, and store the verdicts."""
        request, checked = self.request, Checked({}, {})
        candidates = list(filter(None, map(request.spec.find, names)))

        def work() -> None:
            check_call(request, candidates, self.real_run, self.warn, checked, answers_the_call)
            self._store(checked.verdicts)
            if any(each.cause is Cause.UNDECIDED for each in checked.verdicts.values()):
                raise NotTunable("rounding or a tie may explain a mismatch")
            self.schedule.checking.tries = 0

        self.schedule.check_seconds = self._attempt(work, self.schedule.checking)
        self.schedule.check_runs = sum(checked.seconds.values())
        return checked

    def race_again(self) -> bool:
        """Returns whether any of the race was run."""
        request, credit = self.request, budget_for(self.request.device).credit
        result = self.results.cache(request.settings).get(request.address)
        assert result is not None
        before, raced = result.record, list[Record]()

        def work() -> None:
            record = look_again(request, self.results, result, self.schedule, credit, self.real_run)
            raced.extend(filter(None, [record]))

        budget_for(request.device).spend(self._attempt(work, Retries(0)))
        if raced and raced[0].winner != before.winner:
            self.on_change(request, raced[0])
        return bool(raced)

    def amend(self, change: Callable[[Record], Record]) -> None:
        """Change the key's record in a way that its routes must follow."""
        cache = self.results.cache(self.request.settings)
        self.on_change(self.request, cache.amend(self.request, change))

    def _store(self, verdicts: Mapping[str, Verdict]) -> None:
        change = functools.partial(with_verdicts, self.request, verdicts)
        if any(each.trial.status in ("failed", "wrong") for each in verdicts.values()):
            self.amend(change)
        elif any(each.passed for each in verdicts.values()):
            self.results.cache(self.request.settings).amend(self.request, change)

    def _attempt(self, work: Callable[[], None], retries: Retries) -> float:
        """Returns the time that it added to the call."""
        request, real_run, clock = self.request, self.real_run, self.request.device._backend.now
        started, had_run = clock(), real_run.counts
        topic: object = None
        try:
            work()
            return clock() - started - real_run.seconds * (real_run.counts and not had_run)
        except ContextLost as lost:
            self._store(lost.verdicts)  # a restart skips it
            raise device_lost(request, lost) from None
        except Exception as error:
            if real_run.has_raised or isinstance(error, TuningError):
                raise
            if isinstance(error, NotTunable):
                topic, reason = error.topic, str(error)
            elif isinstance(error, ReferenceRaised):
                reason = f"its reference raises {describe_error(error.error)} in a trial"
                topic = request.spec.name, "reference raises"
            elif is_out_of_memory(error):
                topic, reason = "memory", describe_error(error)
            else:
                raise
            self.obstacle = type(error)
        seconds = clock() - started - real_run.seconds * (real_run.counts and not had_run)
        if self.obstacle is ReferenceRaised and real_run.reference is None:
            real_run.run(request)  # which raises the same error for the caller, if the call is bad
            real_run.counts = real_run.reference is not None
        retries.note_try()
        is_early = self.obstacle is ChangesState and retries.tries < CHANGES_BEFORE_A_WARNING
        if topic is not None and not is_early:
            self.warn(topic, f"{request} runs untuned: {reason}")
        return seconds
