"""The order of one tuning: run the reference, check the others, race them, write the record."""

from __future__ import annotations

import math
from collections.abc import Iterable

import attrs

from rudatune.decision import Trial
from rudatune.errors import TuningError
from rudatune.log import WarnOnce
from rudatune.results.evidence import Verdict, pass_of
from rudatune.results.history import History
from rudatune.store.record import FIRST_RUN_ONLY, LONG_COMPILE_SECONDS, Cause, Record
from rudatune.tunable import AnyTunable
from rudatune.tuning.budget import Budget
from rudatune.tuning.effects.no_trace import leaving_no_trace
from rudatune.tuning.effects.real_run import RealRun, set_up
from rudatune.tuning.plan import TuningPlan
from rudatune.tuning.progress import Monitor
from rudatune.tuning.select.catalog import family_of, guesses, registration_order
from rudatune.tuning.select.selection import Selection
from rudatune.tuning.timing.race import PRESETS, Race
from rudatune.tuning.timing.rounds import Rounds
from rudatune.tuning.trial.failures import ContextLost
from rudatune.tuning.trial.obstacles import check_device
from rudatune.tuning.trial.runner import Runner
from rudatune.tuning.trial.trials import Trials, constant_arrays, trial_inputs

CLOSE_RATIO = 1.1  # how near an unfinished race's runner-up must be to race again
MAX_CLOSE = 4
MOST_PASSES_STORED = 8  # of the best candidates; any other is checked if it comes to answer
WARM_UP_RUNS = 3  # at most, before a candidate runs at its own speed


def run_tuning(
    plan: TuningPlan,
    history: History,
    selection: Selection,
    real_run: RealRun | None,
    monitor: Monitor,
    warn: WarnOnce,
) -> Record:
    """The caller holds the key's lock. `real_run` is a call's, and `None` for an explicit tuning.

    Raises:
        TuningError: No candidate works.
        NotTunable, MemoryError: The inputs cannot be used for trials.
        ReferenceRaised, ContextLost: As their names say.
    """
    request, settings = plan.request, plan.request.settings
    check_device(request)
    backend = request.device._backend
    with backend.stopwatch(request.stream, request.inputs, settings.cold_cache) as stopwatch:
        budget = Budget(stopwatch.now, settings.budget, is_strict=plan.has_strict_budget)
        request.signature  # noqa: B018 - a real run may change the inputs
        copies, watch = set_up(request, trial_inputs(request, monitor), real_run)
        with leaving_no_trace(
            request.address, real_run.generators if real_run else ()
        ) as generators:
            runner = Runner(stopwatch, monitor, request, generators)
            trials = Trials(request, copies, watch, runner, budget, warn)
            trials.preparer.skip(plan.prepared)
            return Tuning(plan, history, selection, trials, budget).run()


class Tuning:
    """Takes the selected candidates through their trials and the race, as far as the budget goes.

    Candidates that `history` has a verdict on are not tried again, except for its winner, which
    new ones must beat.
    """

    def __init__(
        self,
        plan: TuningPlan,
        history: History,
        selection: Selection,
        trials: Trials,
        budget: Budget,
    ) -> None:
        self._request, self._history, self._selection = plan.request, history, selection
        self._trials, self._budget = trials, budget
        self._is_made_up = plan.is_made_up or plan.request.spec.input_fn is not None
        self._race = Race(plan.policy or PRESETS[plan.request.settings.preset])
        self._rounds = Rounds(trials.runner.stopwatch)
        self._entered: set[str] = set()  # in the race
        self._unsampled: set[str] = set()  # entered with the time of their first run
        self._is_cut_short = False

    def run(self) -> Record:
        try:
            try:
                self._enter_all()
            finally:
                self._trials.end_child_processes()
            self._run_race()
        except ContextLost:
            raise  # a reset could only fail, and hide the cause
        except BaseException:
            self._trials.finish()
            raise
        finally:
            self._trials.report()
        self._trials.finish()
        return self._record()

    def _enter_all(self) -> None:
        history, selection, race = self._history, self._selection, self._race
        unnamed = len(selection) - len(selection.listed)
        self._trials.progress.planned = len(selection) + bool(history.passed)
        self._trials.expect([*history.passed[:1], *selection.listed], unnamed)
        if self._request.spec.checked:
            self._run_reference()
        for tunable in history.passed:  # the next stands in if the winner fails this time
            if self._enter(tunable) or self._is_cut_short:
                break
        self._enter_selected(selection)
        if history.passed and not self._is_cut_short:  # else the selection has started afresh
            self._enter_each(history.voided)
        if not self._is_cut_short and self._is_every_guess_out():
            unguided = attrs.evolve(
                self._request, tunables=self._request.tunables._with(heuristic=None)
            )
            self._selection = Selection(unguided, history, widen=True)
            self._trials.expect(self._selection.listed, 0)
            self._enter_selected(self._selection)
        if not (self._is_cut_short or history.is_finished) and race.live:
            limit = CLOSE_RATIO * min(map(race.seconds, race.live))
            close = [t for t in history.passed if (history.trials[t.name].seconds or 0) <= limit]
            self._enter_each(close[:MAX_CLOSE])

    def _enter_selected(self, selection: Selection) -> None:
        batch, unnamed = selection.listed, len(selection) - len(selection.listed)
        while self._enter_each(batch):
            race, entered = self._race, self._entered
            times = [race.best_seen(each.name) if each.name in entered else None for each in batch]
            if not (batch := selection.next_batch(zip(batch, times, strict=True))):
                break
            unnamed -= len(batch)
            self._trials.expect(batch, unnamed)

    def _is_every_guess_out(self) -> bool:
        """Whether the heuristic names some candidates, and none of them works."""
        spec, trials = self._request.spec, self._trials
        working = {*trials.passed, *(tunable.name for tunable in self._history.passed)}
        if spec.heuristic is None or not trials.rejected or working - {spec.reference.name}:
            return False
        named = {tunable.name for tunable in guesses(spec, self._request.key)}
        return bool(named) and named.isdisjoint(working) and not trials.checker.incomparable

    def _run_reference(self) -> None:
        """The first candidate that runs sets the right answer."""
        for tunable in self._selection.references():
            earlier = self._history.trials.get(tunable.name)
            has_failed = earlier is not None and earlier.status == "failed"
            if tunable.name in self._trials.tried or (has_failed and self._may_skip(tunable)):
                continue
            if self._trials.check(tunable):
                if earlier is None:  # one that has lost before need not race again
                    self._enter_reference(tunable)
                return

    def _may_skip(self, failed: AnyTunable) -> bool:
        """The reference's error is the answer to its call, so it says nothing about a later one."""
        spec, record = self._request.spec, self._history.record
        is_unsafe = record is not None and failed.name in record.unsafe_names
        return is_unsafe or spec.reference_may_fail or failed.name != spec.reference.name

    def _enter_reference(self, reference: AnyTunable) -> None:
        """Two candidates run whatever the budget, so under one they come before any sample."""
        rivals = []
        has_budget = self._budget.seconds is not None
        if has_budget and len(self._trials.tried) < 2 and not self._history.passed:
            rivals = [each for each in self._selection.listed if each.name != reference.name][:1]
        for rival in rivals:
            self._trials.check(rival)
        for tunable in [reference, *rivals]:
            self._enter(tunable)

    def _enter_each(self, tunables: Iterable[AnyTunable]) -> bool:
        """Returns whether the budget lasted."""
        for tunable in tunables:
            self._enter(tunable)
            if self._is_cut_short:
                break
        return not self._is_cut_short

    def _enter(self, tunable: AnyTunable) -> bool:
        """Check it and take its first sample. Returns whether it is in the race."""
        name, trials = tunable.name, self._trials
        if name not in trials.tried and not self._is_out_of_budget():
            trials.check(tunable)
        if name in trials.passed and name not in self._entered:
            counts = trials.passed[name] > self._selection.first_run_counts_from.get(name, math.inf)
            seconds = self._rounds.first(name, trials.passed.get if counts else self._sample)
            if name in trials.rejected:
                return False
            if seconds is None:  # the budget is spent, and the first run is an upper bound
                seconds = trials.passed[name]
                self._unsampled.add(name)
            order = registration_order(self._request.spec, tunable)
            self._race.enter(name, order, seconds, trials.passed[name])
            self._entered.add(name)
        return name in self._entered

    def _finish_warm_ups(self) -> None:
        """A JIT may profile in one run and compile in the next, so a long loser runs a few more."""
        for _ in range(WARM_UP_RUNS - 1):
            for name in self._race.may_be_warming_up(self._trials.checker.reference):
                if name in self._trials.passed and (seconds := self._sample(name)) is not None:
                    self._race.replace_first_sample(name, seconds)

    def _sample(self, name: str) -> float | None:
        return None if self._is_out_of_budget() else self._trials.sample(name)

    def _run_race(self) -> None:
        race, trials, started = self._race, self._trials, self._budget.elapsed
        found = trials.tried.keys() - self._request.spec.members - {*self._history.trials}
        if self._budget.seconds is None:
            self._finish_warm_ups()
        race.close_entries(found if self._selection.is_searched else ())
        while self._entered:
            if not self._is_cut_short and race.wants_round(self._budget.elapsed - started):
                if (times := self._rounds.next(list(race.live), self._sample)) is not None:
                    race.add_round(times)
                trials.progress.note(tried=len(trials.tried), racing=len(race.live))
            elif self._holds_up(race.ranking()[0]):
                return
            for name in self._entered & trials.rejected.keys():
                self._entered.remove(name)
                race.withdraw(name)

    def _holds_up(self, winner: str) -> bool:
        """Check the winner again, unless the budget is spent: the tuning that carries on will.

        After a strict budget that may never come, and a run too many is paid back later.
        """
        if winner in self._unsampled or winner == self._trials.checker.reference:
            return True
        is_put_off = not self._budget.is_strict and self._is_out_of_budget()
        return is_put_off or self._trials.check_again(winner)

    def _is_out_of_budget(self) -> bool:
        """Asked before each call. An answer of yes ends the tuning."""
        trials, history = self._trials, self._history
        if self._budget.seconds is None or len(trials.tried) < 2 or not trials.passed:
            return False
        done = trials.tried.keys() if self._budget.is_strict else {*self._entered, *trials.rejected}
        has_news = not done <= history.trials.keys()
        if history.passed and self._selection and not has_news:
            return False  # carrying on must get somewhere, however small the budget
        self._is_cut_short |= self._budget.is_spent
        return self._is_cut_short

    def _record(self) -> Record:
        request, race, trials = self._request, self._race, self._trials
        causes = {name: failure.cause for name, failure in trials.rejected.items()}
        transient = {n for n, cause in causes.items() if cause in (Cause.MEMORY, Cause.UNDECIDED)}
        if not self._entered:
            if Cause.MEMORY in causes.values():
                raise MemoryError("every candidate that might have run was short of memory")
            reasons = {n: f"{t.status}: {t.reason}" for n, t in self._history.trials.items()}
            reasons |= {n: f"{each.status}: {each.detail}" for n, each in trials.rejected.items()}
            raise TuningError(f"no candidate of {request} works:", reasons)
        ranking, verdicts = race.ranking(), {}
        constant = None if self._is_made_up else constant_arrays(request, trials.copies)
        for name, tunable in trials.tried.items():
            if name in self._entered:
                note = FIRST_RUN_ONLY if name in self._unsampled else ""
                trial = Trial(name, "ok", float(f"{race.seconds(name):.6g}"), note)
                orders = trials.runner.copy_orders.get(name, ())
                is_stored = orders or name in ranking[:MOST_PASSES_STORED]
                is_stored = is_stored and name != request.spec.reference.name
                passed = pass_of(request, tunable, constant, orders) if is_stored else None
                verdicts[name] = Verdict(trial, None, self._compile_seconds(name), passed)
            elif name in trials.rejected:
                verdicts[name] = trials.rejected[name].verdict(name)
        # These stay uncovered, so the next process, which may have more memory or a registered
        # type, tries them again.
        again = transient | {n for n, cause in causes.items() if cause is Cause.INCOMPARABLE}
        families = [family_of(request.spec, trials.tried[name]) for name in again]
        uncovered = again | {family.name for family in families if family}
        return self._history.extended(
            verdicts,
            ranking,
            reference=trials.checker.reference,
            retry=(self._unsampled - {ranking[0]}) | again,
            constant=[place for place in constant or () if place >= 0],
            disturbed=trials.runner.was_disturbed,
            covered=request.sources.members.keys() - uncovered,
            finished=not (self._is_cut_short or transient or self._selection.is_partial),
            shortlisted=self._selection.is_shortlisted,
        )

    def _compile_seconds(self, name: str) -> float:
        """Its `prepare`, and its first run if that was far longer than the later ones."""
        first_run, usual = self._trials.passed[name], self._race.seconds(name)
        seconds = self._trials.preparer.seconds.get(name, 0) + first_run * (first_run > 4 * usual)
        return float(f"{seconds:.2g}") if seconds >= LONG_COMPILE_SECONDS else 0.0
