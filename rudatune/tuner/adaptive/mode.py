"""The mode itself: which guess answers a key, and when the key has earned a check or a tuning."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from rudatune.results.cache import Result
from rudatune.results.history import History
from rudatune.results.lookup import Freshness, Lookup
from rudatune.results.prediction.model import Forecast
from rudatune.results.prediction.predictor import RECORDS_PER_READ, Predictor
from rudatune.results.request import Request
from rudatune.tuner.adaptive.budget import (
    COPIES_PER_CHECK,
    PRIOR_GAIN,
    CheckEstimate,
    KeyUse,
    TuningBudget,
)
from rudatune.tuner.adaptive.sizing import SizedTuning
from rudatune.tuner.adaptive.timed_calls import CLEARLY_SLOWER, TimedCalls, note_call
from rudatune.tuner.hit.answer import Answer
from rudatune.tuner.modes import Choice, Follow, Guess, Mode, reference_of
from rudatune.tuning.effects.real_run import RealRun
from rudatune.tuning.plan import TuningPlan
from rudatune.tuning.select.catalog import untuned_choices
from rudatune.tuning.select.selection import Selection
from rudatune.tuning.select.shortlist import Prediction, guess, without_compiles

MOST_EVIDENCE = 100  # keys; so a key that is called often enough is tuned in the end
FAR_EVIDENCE = 16  # for a key that lies far from them all
SLOWER_IN_A_CHECK = 1.1  # both ran on the same call there


class Adaptive(Mode):
    """A stale or unfinished result is only a guess here, to be improved when calls pay for it."""

    follows_stale = predicts = pays_for_checks = True

    def __init__(self, *shared: Any) -> None:
        super().__init__(*shared)
        self.budget = TuningBudget()

    def plan(self, request: Request, choice: Choice) -> TuningPlan | None:
        """Compiles come first, each paid for alone."""
        budget, use = self.budget, self.budget.use_of(request.address)
        if isinstance(choice, Follow) or not use.seconds or self._awaits_its_guess(request, choice):
            return None
        predictor = self._predictor(request)
        use.gain = self._gain(request, choice, use.answering)
        if not budget.should_tune(use):
            return None
        if predictor.is_ready:
            sized = SizedTuning(request, predictor, use, budget)
            history = History(request, choice.result.record if choice.result else None)
            planned = sized.narrow(Selection(sized.request, history), history)
            if sized.compile(planned, functools.partial(self._predictors.note_compiles, request)):
                use.least_calls = use.calls * 3 // 2 + 1  # in case it does not finish
                return sized.plan(lambda request: self._follows(self._look_up(request)))
        use.least_calls = use.calls + 1 + use.calls // 16
        return None

    def untuned(self, request: Request, choice: Choice) -> tuple[str, ...]:
        return tuple(dict.fromkeys([*self._heuristics(request), reference_of(request, choice)]))

    def may_check(self, request: Request, choice: Choice, answer: Answer) -> bool:
        use = self.budget.use_of(request.address)
        return self.budget.should_check(use, self._estimate(request, choice, answer))

    def note_check(self, request: Request, seconds: Mapping[str, float], total: float) -> None:
        use, reference = self.budget.use_of(request.address), request.spec.reference.name
        for name in seconds.keys() - {reference} if reference in seconds else ():
            use.checked[name] = seconds[name] / max(seconds[reference], 1e-12)
            own_work = total - seconds[name] - COPIES_PER_CHECK * self.budget.copy_seconds(request)
            self.budget.note_own_work(own_work)

    def timing(self, request: Request, choice: Choice, answer: Answer) -> TimedCalls | None:
        if isinstance(choice, Follow) and not answer.waiting:
            self.budget.close(request.address)
            return None
        if not (choice.is_to_be_tuned or answer.waiting):
            return None
        use = self.budget.use_of(request.address)
        use.switch_to(next((name for name in answer.names if name not in use.refused), ""))
        check = self._estimate(request, choice, answer) if answer.waiting else None
        if isinstance(choice, Follow):
            return TimedCalls(request, self.budget, None, check)
        use.gain = self._gain(request, choice, use.answering)
        return TimedCalls(request, self.budget, self._predictor(request), check)

    @contextlib.contextmanager
    def paying_for(self, request: Request, real_run: RealRun) -> Iterator[None]:
        clock, budget = request.device._backend.now, self.budget
        started, is_new = clock(), not budget.has_calls(request.address)
        try:
            yield
        finally:
            seconds = clock() - started - real_run.seconds * real_run.counts
            budget.pay_for_a_miss(seconds, is_new=is_new and real_run.reference is None)
        if real_run.counts and real_run.reference is not None:
            use = budget.use_of(request.address)
            use.switch_to(real_run.reference.name)
            note_call(budget, use, request.settings.overhead, real_run.seconds)

    def _follows(self, found: Lookup) -> bool:
        result = found.result
        is_final = result is not None and (result.record.finished or result.source == "shipped")
        return found.state is Freshness.FOUND and is_final

    def _guess(self, request: Request, result: Result | None) -> Guess:
        use = self.budget.peek(request.address)
        predictor = self._predictor(request, RECORDS_PER_READ if self.budget.credit >= 0 else 0)
        if result and result.winner_in(request):  # stale, or not finished
            use.first_runs |= result.first_runs
            return Guess(result.run_order(request), result)
        guessed = guess(request, predictor, result.record if result else None)
        guessed = without_compiles(request, guessed, predictor, use.compiled)
        names = _by_own_times(guessed.names, use)
        if request.settings.verify and names[0] not in guessed.predicted:
            names = tuple(
                dict.fromkeys([*self._heuristics(request), request.spec.reference.name, *names])
            )
        return Guess(names, predicted=guessed.predicted)

    def _heuristics(self, request: Request) -> tuple[str, ...]:
        """Its choices, less those that have raised an error, which need a check from then on."""
        if request.spec.heuristic is None:
            return ()
        raised, set_name = self.budget.have_raised, request.address.set_name
        names = untuned_choices(request, self._results.own_record(request))
        names = (*(name for name in names[:-1] if (set_name, name) not in raised), names[-1])
        compiled, predictor = self.budget.peek(request.address).compiled, self._predictor(request)
        guessed = Prediction(names, (), predictor.forecast(request))
        return without_compiles(request, guessed, predictor, compiled).names

    def _predictor(self, request: Request, limit: int = 0) -> Predictor:
        return self._predictors.get(request, limit=limit)

    def _awaits_its_guess(self, request: Request, choice: Guess) -> bool:
        """A guess that has not answered yet is timed first, since it may leave nothing to gain."""
        use, name = self.budget.use_of(request.address), choice.names[0]
        if name in use.times or name in use.refused or name in use.checked:
            return name in use.checked and name not in use.times
        if not request.settings.verify or name == self.untuned(request, choice)[0]:
            return True
        estimate = self._estimate(request, choice, Answer(names=(use.answering,), waiting=(name,)))
        return self.budget.is_worth_checking(use, estimate)

    def _estimate(self, request: Request, choice: Choice, answer: Answer) -> CheckEstimate:
        """Of checking the first that waits, from this key's trials or else from other keys'."""
        trials = choice.result.record.trials if choice.result else ()
        times = {trial.name: trial.seconds for trial in trials if trial.seconds}
        if not times and (forecast := self._predictor(request).forecast(request)):
            times = forecast.slowdowns
        answering, reference = answer.names[0], request.spec.reference.name
        unit = times.get(answering)
        own = (
            times[answer.waiting[0]] / unit
            if unit and answer.waiting[0] in times
            else 1 - PRIOR_GAIN
        )
        references = (
            0
            if answering == reference and request.spec.reset is None
            else times.get(reference, 0) / unit
            if unit
            else 1
        )
        return CheckEstimate(1 - own, own + references, self.budget.copy_seconds(request))

    def _gain(self, request: Request, choice: Choice, name: str) -> float:
        result = choice.result
        beaten = result.record.sources.keys() if result and result.is_current(request) else ()
        return _gain(self._predictor(request).forecast(request), name, beaten)


def _by_own_times(names: tuple[str, ...], use: KeyUse) -> tuple[str, ...]:
    """Leave a guess that a check found slow, and go back to one that was clearly faster."""
    names = tuple(sorted(names, key=lambda name: use.checked.get(name, 0) > SLOWER_IN_A_CHECK))
    timed = [name for name in names if name in use.times]
    first = next((name for name in names if name not in use.refused), None)
    if first in timed:
        fastest = min(timed, key=use.times.__getitem__)
        if use.times[first] > CLEARLY_SLOWER * use.times[fastest]:
            return tuple(dict.fromkeys([fastest, *names]))
    return names


def _gain(forecast: Forecast | None, name: str, beaten: Collection[str]) -> float:
    """The neighbours' gain over this candidate. The prior counts as one more key."""
    if forecast is None or not forecast.tuned_keys or (gain := forecast.gain(name, beaten)) is None:
        return PRIOR_GAIN
    keys = min(forecast.tuned_keys, MOST_EVIDENCE if forecast.is_near else FAR_EVIDENCE)
    return (keys * gain + PRIOR_GAIN) / (keys + 1)
