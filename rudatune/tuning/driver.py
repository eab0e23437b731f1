"""One tuning, from the plan through checks and the race to a record."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable

from rudatune.decision import Trial
from rudatune.devices.cpu import ASSUMED_CACHE_BYTES
from rudatune.devices.device import Stopwatch
from rudatune.errors import TuningError
from rudatune.locking.tuning_lock import Claim
from rudatune.results.history import History
from rudatune.results.request import Request
from rudatune.store.record import Record
from rudatune.tunable import AnyTunable
from rudatune.tuning.processes.isolation import Isolation
from rudatune.tuning.processes.preparer import Preparer
from rudatune.tuning.progress import Progress
from rudatune.tuning.select.catalog import family_of, seniority
from rudatune.tuning.select.plan import Plan
from rudatune.tuning.timing.race import PRESETS, Race
from rudatune.tuning.timing.rotation import Rotation
from rudatune.tuning.timing.rounds import Rounds
from rudatune.tuning.trial.check import Checker
from rudatune.tuning.trial.copies import Inputs, TrialCopies
from rudatune.tuning.trial.runner import FIRST_RUN_PATIENCE_SECONDS, Fault, Runner

CLOSE_RATIO = 1.1  # how near an unfinished race's runner-up must be to race again
MAX_CLOSE = 4
FIRST_RUN_ONLY = "timed on its first run only"


class LostDevice(Exception):
    """A trial cost the device. `record` blames it, so that the next process can skip it."""

    def __init__(self, trial: Trial, record: Record) -> None:
        super().__init__(trial.name)
        self.trial, self.record = trial, record


class Contest:
    """`report` hears of each candidate that fails or is wrong."""

    def __init__(
        self,
        request: Request,
        history: History,
        plan: Plan,
        claim: Claim,
        stopwatch: Stopwatch,
        report: Callable[[Trial], None],
    ) -> None:
        self._request, self._history, self._plan, self._report = request, history, plan, report
        self._stopwatch, self._claim = stopwatch, claim
        self._started = stopwatch.now()
        with claim.turn.calling(FIRST_RUN_PATIENCE_SECONDS):
            inputs = trial_inputs(request)
        self._copies = TrialCopies(inputs, request.spec.read_only, request.stream)
        self._runner = Runner(stopwatch, claim, request.spec.reset)
        self._checker = Checker(request, self._runner, self._copies)
        self._timed_copies = timed_copies(request, self._copies)
        self._isolation = Isolation(request, inputs, claim.beat)
        self._race = Race(PRESETS[request.settings.preset])
        self._progress = Progress(request, stopwatch.now, len(plan) + bool(history.standing))
        self._preparer = Preparer(request, self._runner)

        self._tried: dict[str, AnyTunable] = {}
        self._first_runs: dict[str, float] = {}  # of those that passed the check
        self._faults: dict[str, Trial] = {}
        self._entered: set[str] = set()
        self._unsampled: set[str] = set()
        self._short_of_memory: set[str] = set()
        self._is_cut_short = False

    def run(self) -> Record:
        """Raises `TuningError` if no candidate works, `LostDevice` or `MemoryError`."""
        rounds = Rounds(self._stopwatch, self._sample)
        try:
            with contextlib.closing(self._preparer), contextlib.closing(self._isolation):
                self._admit_all(rounds)
            self._hold_race(rounds)
        except LostDevice:
            raise  # a reset could only fail, and hide the cause
        except BaseException:
            self._runner.finish()
            raise
        self._runner.finish()
        return self._record()

    def _admit_all(self, rounds: Rounds) -> None:
        history, plan = self._history, self._plan
        unnamed = len(plan) - len(plan.listed)
        self._preparer.expect([*history.standing[:1], *plan.listed], unnamed)
        if self._request.spec.checked:
            self._find_reference(rounds)
        for tunable in history.standing:  # the next stands in if the winner fails this time
            if self._admit(tunable, rounds) or self._is_cut_short:
                break
        for batch in plan.batches(self._seconds_of):
            if batch is not plan.listed:
                unnamed -= len(batch)
                self._preparer.expect(batch, unnamed)
            self._admit_each(batch, rounds)
            if self._is_cut_short:
                return
        if not history.is_finished and self._race.live:
            limit = CLOSE_RATIO * min(map(self._race.seconds, self._race.live))
            close = [t for t in history.standing if (history.trials[t.name].seconds or 0) <= limit]
            self._admit_each(close[:MAX_CLOSE], rounds)

    def _seconds_of(self, name: str) -> float | None:
        return self._race.best_seen(name) if name in self._entered else None

    def _find_reference(self, rounds: Rounds) -> None:
        for tunable in self._plan.references(self._history.standing):
            earlier = self._history.trials.get(tunable.name)
            if tunable.name in self._tried or (earlier and earlier.status == "failed"):
                continue
            if self._check(tunable):
                if earlier is None:  # an old loser only sets the answer
                    self._admit_reference(tunable, rounds)
                return

    def _admit_reference(self, reference: AnyTunable, rounds: Rounds) -> None:
        """Two candidates run whatever the budget, so under one they come before any sample."""
        rivals = []
        has_budget = self._request.settings.budget is not None
        if has_budget and len(self._tried) < 2 and not self._history.standing:
            rivals = [each for each in self._plan.listed if each.name != reference.name][:1]
        for rival in rivals:
            self._check(rival)
        for tunable in [reference, *rivals]:
            self._admit(tunable, rounds)

    def _admit_each(self, tunables: Iterable[AnyTunable], rounds: Rounds) -> None:
        for tunable in tunables:
            self._admit(tunable, rounds)
            if self._is_cut_short:
                return

    def _admit(self, tunable: AnyTunable, rounds: Rounds) -> bool:
        """Check it and take its first sample. Returns whether it is in the race."""
        name = tunable.name
        if name not in self._tried and not self._is_out_of_budget():
            self._check(tunable)
        if name in self._first_runs and name not in self._entered:
            first_run = self._first_runs[name]
            seconds = rounds.first(name)
            if name in self._faults:
                return False
            if seconds is None:  # the budget is spent, and the first run is an upper bound
                seconds = first_run
                self._unsampled.add(name)
            self._race.enter(name, seniority(self._request.spec, tunable), seconds, first_run)
            self._entered.add(name)
        return name in self._entered

    def _check(self, tunable: AnyTunable) -> bool:
        fault = self._preparer.ensure(tunable, self._note_prepared)
        self._tried[tunable.name] = tunable
        if fault is not None:
            self._disqualify(tunable.name, fault)
            return False
        try:
            if self._request.settings.isolate:
                self._isolation.vet(tunable)
            self._first_runs[tunable.name] = self._checker.run(tunable)
        except Fault as verdict:
            self._disqualify(tunable.name, verdict)
        self._progress.note(tried=len(self._tried))
        return tunable.name in self._first_runs

    def _note_prepared(self, count: int) -> bool:
        """Returns whether to prepare more."""
        self._claim.beat()
        self._progress.note(tried=len(self._tried), prepared=count)
        budget = self._request.settings.budget
        return budget is None or self._stopwatch.now() - self._started < budget

    def _sample(self, name: str) -> float | None:
        if self._is_out_of_budget():
            return None
        try:
            return self._runner.sample(self._tried[name], self._timed_copies)
        except Fault as fault:
            self._disqualify(name, fault)
        self._timed_copies.fresh()
        return None

    def _hold_race(self, rounds: Rounds) -> None:
        race, started = self._race, self._stopwatch.now()
        found = self._tried.keys() - self._request.spec.members - {*self._history.trials}
        race.close_entries(found if self._plan.is_searched else ())
        while not self._is_cut_short and race.wants_round(self._stopwatch.now() - started):
            if (times := rounds.next(list(race.live))) is not None:
                race.add_round(times)
            self._progress.note(tried=len(self._tried), racing=len(race.live))

    def _is_out_of_budget(self) -> bool:
        """Asked before each call. An answer of yes ends the tuning."""
        budget, earlier = self._request.settings.budget, self._history.trials
        if budget is None or len(self._tried) < 2 or not (self._entered or self._first_runs):
            return False
        if (
            self._history.standing
            and self._plan
            and self._entered | set(self._faults) <= set(earlier)
        ):
            return False  # carrying on must get somewhere, however small the budget
        self._is_cut_short |= self._stopwatch.now() - self._started >= budget
        return self._is_cut_short

    def _disqualify(self, name: str, fault: Fault) -> None:
        self._faults[name] = trial = Trial(name, fault.status, None, fault.reason)
        if fault.is_fatal:
            unfinished = self._history.extended(
                {name: trial}, [], reference=None, unsettled=(), covered=(), finished=False
            )
            raise LostDevice(trial, unfinished) from None
        self._first_runs.pop(name, None)
        if name in self._entered:
            self._entered.remove(name)
            self._race.withdraw(name)
        if fault.passing:
            self._short_of_memory.add(name)
        if fault.status != "unsupported":
            self._report(trial)

    def _record(self) -> Record:
        request, race = self._request, self._race
        if not self._entered:
            if self._short_of_memory:
                raise MemoryError("every candidate that might have run was short of memory")
            trials = {**self._history.trials, **self._faults}.values()
            reasons = {trial.name: f"{trial.status}: {trial.reason}" for trial in trials}
            raise TuningError(f"no candidate of {request} works:", reasons)
        results = {}
        for name in self._tried:
            if name in self._entered:
                note = FIRST_RUN_ONLY if name in self._unsampled else ""
                results[name] = Trial(name, "ok", float(f"{race.seconds(name):.6g}"), note)
            elif name in self._faults:
                results[name] = self._faults[name]
        # Whoever was short of memory stays uncovered, so the next process tries it again.
        families = [family_of(request.spec, self._tried[name]) for name in self._short_of_memory]
        uncovered = self._short_of_memory | {family.name for family in families if family}
        ranking = race.ranking()
        return self._history.extended(
            results,
            ranking,
            reference=self._checker.reference,
            unsettled=(self._unsampled - {ranking[0]}) | self._short_of_memory,
            covered=request.sources.members.keys() - uncovered,
            finished=not (self._is_cut_short or self._short_of_memory),
        )


def timed_copies(request: Request, copies: TrialCopies) -> TrialCopies | Rotation:
    """A GPU's stopwatch empties its cache itself."""
    if not request.settings.cold_cache or request.device.kind != "cpu":
        return copies
    cache_bytes = request.device.properties.get("last_level_cache_bytes", ASSUMED_CACHE_BYTES)
    return Rotation(copies, cache_bytes, request.stream)


def trial_inputs(request: Request) -> Inputs:
    spec, inputs = request.spec, request.inputs
    if spec.input_fn is not None:
        inputs = spec.input_fn(request.key, *inputs)
        if not isinstance(inputs, tuple):
            raise TypeError(
                f"input_fn must return a tuple of inputs, as in (x,), not {type(inputs).__name__}"
            )
    for position in spec.read_only | spec.scratch:
        if not 0 <= position < len(inputs):
            raise ValueError(
                f"read_only or scratch names input {position}, "
                f"but the inputs are numbered 0 to {len(inputs) - 1}"
            )
    return inputs
