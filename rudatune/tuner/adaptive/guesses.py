"""Which guess answers a key with no finished result, and what a check or a tuning would gain."""

from __future__ import annotations

from collections.abc import Collection

from rudatune.results.cache import Result
from rudatune.results.lookup import Results
from rudatune.results.prediction.model import Forecast
from rudatune.results.prediction.predictor import RECORDS_PER_READ, Predictor, Predictors
from rudatune.results.request import Request
from rudatune.store.record import Record
from rudatune.tuner.adaptive.budget import PRIOR_GAIN, CheckEstimate, TuningBudget
from rudatune.tuner.adaptive.own_times import by_own_times
from rudatune.tuner.adaptive.sizing import FIRST_KEYS
from rudatune.tuner.hit.answer import Answer
from rudatune.tuner.modes import Choice, Guess
from rudatune.tuning.select.catalog import untuned_choices
from rudatune.tuning.select.shortlist import Prediction, guess, without_compiles

MOST_EVIDENCE = 100  # keys; so a key that is called often enough is tuned in the end
FAR_EVIDENCE = 16  # for a key that lies far from them all
FAR_GUESS_TIME = 0.25  # at most, as a share of the reference's


class Guesses:
    """For one tuner. It runs nothing."""

    def __init__(self, results: Results, predictors: Predictors, budget: TuningBudget) -> None:
        self._results, self._predictors, self._budget = results, predictors, budget

    def guess(self, request: Request, result: Result | None) -> Guess:
        use = self._budget.peek(request.address)
        predictor = self.predictor(request, RECORDS_PER_READ if self._budget.credit >= 0 else 0)
        if result and result.winner_in(request):  # stale, or not finished
            use.first_runs |= result.first_runs
            return Guess(result.run_order(request), result)
        guessed = self._prediction(request, predictor, result.record if result else None)
        guessed = without_compiles(request, guessed, predictor, use.compiled)
        names = by_own_times(guessed.names, request.spec.reference.name, use)
        predicted = {*guessed.predicted, *use.checked}
        if request.settings.verify and names[0] not in predicted:
            names = tuple(
                dict.fromkeys([*self.heuristics(request), request.spec.reference.name, *names])
            )
        return Guess(names, predicted=predicted)

    def _prediction(
        self, request: Request, predictor: Predictor, record: Record | None
    ) -> Prediction:
        """Where no tuned key is near, only a very large gain is worth the risk of a slow check."""
        guessed = guess(request, predictor, record)
        forecast = guessed.forecast
        if guessed.predicted or not (request.settings.verify and forecast):
            return guessed
        far = guess(request, predictor, record, from_far=True)
        is_promising = _expected_times(request, forecast).get(far.names[0], 1) <= FAR_GUESS_TIME
        return far if is_promising and forecast.tuned_keys >= FIRST_KEYS else guessed

    def heuristics(self, request: Request) -> tuple[str, ...]:
        """Its choices, less those that have raised an error, which need a check from then on."""
        if request.spec.heuristic is None:
            return ()
        raised, set_name = self._budget.have_raised, request.address.set_name
        names = untuned_choices(request, self._results.own_record(request))
        names = (*(name for name in names[:-1] if (set_name, name) not in raised), names[-1])
        compiled, predictor = self._budget.peek(request.address).compiled, self.predictor(request)
        guessed = Prediction(names, (), predictor.forecast(request))
        return without_compiles(request, guessed, predictor, compiled).names

    def predictor(self, request: Request, limit: int = 0) -> Predictor:
        return self._predictors.get(request, limit=limit)

    def check_estimate(self, request: Request, choice: Choice, answer: Answer) -> CheckEstimate:
        """Of checking the first that waits, from this key's trials or else from other keys'."""
        trials = choice.result.record.trials if choice.result else ()
        times = {trial.name: trial.seconds for trial in trials if trial.seconds}
        if not times and (forecast := self.predictor(request).forecast(request)):
            times = _expected_times(request, forecast)
        answering, reference = answer.names[0], request.spec.reference.name
        unit, waiting = times.get(answering), times.get(answer.waiting[0])
        own = waiting / unit if unit and waiting else 1 - PRIOR_GAIN
        if answering == reference and request.spec.reset is None:
            references = 0.0  # its run is the call's own
        elif ratio := self._budget.peek(request.address).checked.get(answering):
            references = 1 / ratio
        else:
            references = times.get(reference, 0) / unit if unit else 1
        return CheckEstimate(1 - own, own + references, self._budget.copy_seconds(request))

    def gain(self, request: Request, choice: Choice, name: str) -> float:
        result = choice.result
        beaten = result.record.sources.keys() if result and result.is_current(request) else ()
        return _gain(self.predictor(request).forecast(request), name, beaten)


def _expected_times(request: Request, forecast: Forecast) -> dict[str, float]:
    """Over the reference's. Far from the tuned keys, the worse of their average and their trend."""
    times = forecast.slowdowns
    if not forecast.is_near:
        times = {name: max(times[name], forecast.extrapolated_slowdowns[name]) for name in times}
    unit = times.get(request.spec.reference.name, 1.0)
    return {name: each / unit for name, each in times.items()}


def _gain(forecast: Forecast | None, name: str, beaten: Collection[str]) -> float:
    """The neighbours' gain over this candidate. The prior counts as one more key."""
    if forecast is None or not forecast.tuned_keys or (gain := forecast.gain(name, beaten)) is None:
        return PRIOR_GAIN
    keys = min(forecast.tuned_keys, MOST_EVIDENCE if forecast.is_near else FAR_EVIDENCE)
    return (keys * gain + PRIOR_GAIN) / (keys + 1)
