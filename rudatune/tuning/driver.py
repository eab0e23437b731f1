"""The order of one tuning: run the reference, check the others, race them, write the record."""

from __future__ import annotations

import math
from collections.abc import Iterable

import attrs

from rudatune.decision import Trial
from rudatune.devices.device import Stopwatch
from rudatune.errors import TuningError
from rudatune.results.history import History, Verdict
from rudatune.results.request import Request
from rudatune.store.record import LONG_COMPILE_SECONDS, Cause, Record
from rudatune.tunable import AnyTunable
from rudatune.tuning.budget import Budget
from rudatune.tuning.select.catalog import family_of, guesses, registration_order
from rudatune.tuning.select.selection import Selection
from rudatune.tuning.timing.race import Policy, Race
from rudatune.tuning.timing.rounds import Rounds
from rudatune.tuning.trial.trials import ContextLost, Trials

CLOSE_RATIO = 1.1  # how near an unfinished race's runner-up must be to race again
MAX_CLOSE = 4
FIRST_RUN_ONLY = "timed on its first run only"


class Tuning:
    """Takes the selected candidates through their trials and the race, as far as the budget goes.

    Candidates that `history` has a verdict on are not tried again, except for its winner, which
    new ones must beat.
    """

    def __init__(
        self,
        request: Request,
        history: History,
        selection: Selection,
        trials: Trials,
        budget: Budget,
        stopwatch: Stopwatch,
        policy: Policy,
    ) -> None:
        self._request, self._history, self._selection = request, history, selection
        self._trials, self._budget = trials, budget
        self._race = Race(policy)
        self._rounds = Rounds(stopwatch)
        self._entered: set[str] = set()  # in the race
        self._unsampled: set[str] = set()  # entered with the time of their first run
        self._is_cut_short = False

    def run(self) -> Record:
        """Raises `TuningError` if no candidate works, `ContextLost` or `MemoryError`."""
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
        return bool(named) and named.isdisjoint(working) and not trials.checker.case.incomparable

    def _run_reference(self) -> None:
        """The first candidate that runs sets the right answer."""
        for tunable in self._selection.references():
            earlier = self._history.trials.get(tunable.name)
            if tunable.name in self._trials.tried or (earlier and earlier.status == "failed"):
                continue
            if self._trials.check(tunable):
                if earlier is None:  # one that has lost before need not race again
                    self._enter_reference(tunable)
                return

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

    def _sample(self, name: str) -> float | None:
        return None if self._is_out_of_budget() else self._trials.sample(name)

    def _run_race(self) -> None:
        race, trials, started = self._race, self._trials, self._budget.elapsed
        found = trials.tried.keys() - self._request.spec.members - {*self._history.trials}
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

        In the mode `adaptive` that may never come, and a run too many is paid back later.
        """
        if winner in self._unsampled or winner == self._trials.checker.reference:
            return True
        is_put_off = self._request.settings.mode != "adaptive" and self._is_out_of_budget()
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
        transient = {n for n, verdict in trials.rejected.items() if verdict.cause is Cause.MEMORY}
        if not self._entered:
            if transient:
                raise MemoryError("every candidate that might have run was short of memory")
            failed = self._history.trials | {n: each.trial for n, each in trials.rejected.items()}
            reasons = {name: f"{trial.status}: {trial.reason}" for name, trial in failed.items()}
            raise TuningError(f"no candidate of {request} works:", reasons)
        verdicts = {}
        for name in trials.tried:
            if name in self._entered:
                note = FIRST_RUN_ONLY if name in self._unsampled else ""
                seconds = float(f"{race.seconds(name):.6g}")
                verdicts[name] = Verdict(
                    Trial(name, "ok", seconds, note), None, self._compile_seconds(name)
                )
            elif name in trials.rejected:
                verdicts[name] = trials.rejected[name]
        # These stay uncovered, so the next process, which may have more memory or a registered
        # type, tries them again.
        again = transient | {n for n, v in verdicts.items() if v.cause is Cause.INCOMPARABLE}
        families = [family_of(request.spec, trials.tried[name]) for name in again]
        uncovered = again | {family.name for family in families if family}
        ranking = race.ranking()
        return self._history.extended(
            verdicts,
            ranking,
            reference=trials.checker.reference,
            retry=(self._unsampled - {ranking[0]}) | again,
            doubt=trials.doubt(),
            covered=request.sources.members.keys() - uncovered,
            finished=not (self._is_cut_short or transient or self._selection.is_partial),
            shortlisted=self._selection.is_shortlisted,
        )

    def _compile_seconds(self, name: str) -> float:
        """Its `prepare`, and its first run if that was far longer than the later ones."""
        first_run, usual = self._trials.passed[name], self._race.seconds(name)
        seconds = self._trials.preparer.seconds.get(name, 0) + first_run * (first_run > 4 * usual)
        return float(f"{seconds:.2g}") if seconds >= LONG_COMPILE_SECONDS else 0.0
