"""The mode `adaptive`: answer with a guess, time the calls, and tune a key once it has earned it.

A key without a finished result gets a `TimedRoute` in place of a route. That runs the guess until
something has changed, and then sends one call down the miss path, where `Adaptive` reviews the key.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import attrs

from rudatune.errors import TuningError, Unsupported
from rudatune.results.cache import Entry
from rudatune.results.history import History
from rudatune.results.prediction.model import NEIGHBOURS, Forecast
from rudatune.results.prediction.predictor import RECORDS_PER_READ, Predictor, Predictors
from rudatune.results.request import Request
from rudatune.tunable import AnyTunable
from rudatune.tuner.account import LEAST_RUNS, Account, KeyUse
from rudatune.tuning.select.selection import Selection
from rudatune.tuning.select.shortlist import Guess, guess, narrow, without_compiles

SHORTLIST = 3
PRIOR_GAIN = 0.3  # the share of a guess's time that tuning saves, until keys have shown better
UNKNOWN_SLOWDOWN = 2.0  # of a candidate that no neighbour timed, against the guess
UNKNOWN_COMPILE_SECONDS = 0.2
RUNS_PER_CANDIDATE = 3
FIRST_CANDIDATES = 8  # that must be paid for ahead; a larger tuning may stop and go on later
REVIEW_GROWTH = 1.2  # of the number of results, from one guess for a key to the next
REVIEW_SHARE = 0.02  # of a key's time, that guessing anew may take


@attrs.define(eq=False)
class Allowance:
    """What `adaptive` grants one tuning: `request` has its budget and its shortlist."""

    request: Request
    predictor: Predictor
    use: KeyUse
    credit: float

    def narrow(self, selection: Selection) -> None:
        narrow(selection, self.request, self.predictor, omit_hopeless=True)
        forecast, reference = self.predictor.forecast(self.request), self.request.spec.reference
        if forecast and reference.name in forecast.hopeless:  # it runs only for the check
            selection.hopeless_seconds[reference.name] = 2 * self.use.seconds
        timed = forecast.slowdowns if forecast else {}
        untimed = [each.name for each in selection.listed if each.name not in timed]
        first_runs = {n: self.predictor.first_run_seconds(n, self.use.seconds) for n in untimed}
        selection.postpone([n for n, run in first_runs.items() if 2 * (run or 0) > self.credit])


class TimedRoute:
    """Runs a key's guess, and credits its time to the key and to the tuner's account."""

    def __init__(
        self,
        request: Request,
        names: tuple[str, ...],
        account: Account,
        predictor: Predictor,
        review_seconds: float,
    ) -> None:
        self.names, self._spec, self._where = names, request.spec, (request.address, request.key)
        self._account, self._use = account, account.use_of(request.address)
        self._predictor, self._changes, self._bans = predictor, predictor.changes, predictor.bans
        self._overhead, self._timer = request.settings.overhead, request.device._backend.timer()
        self._seconds_to_review = review_seconds / REVIEW_SHARE
        self._find = functools.cache(request.spec.find)

    def needs_review(self) -> bool:
        """Whether the key may be tuned now, or other keys' results may give a better guess."""
        predictor = self._predictor
        if not predictor.is_ready:
            return self._account.credit >= 0  # to read more of the store
        if predictor.bans != self._bans:
            return True
        if predictor.changes > REVIEW_GROWTH * self._changes and self._seconds_to_review <= 0:
            return True
        return self._account.should_tune(self._use)

    def route(self, stream: object) -> tuple[Callable[..., Any], tuple[str, ...]]:
        return functools.partial(self._run, stream), self.names

    def _run(self, stream: object, *inputs: Any) -> Any:
        use, reasons = self._use, {}
        for name in self.names:
            if (tunable := self._find(name)) is None:
                continue
            try:
                result, seconds = self._timer.run(tunable.fn, inputs, stream)
            except Unsupported as refusal:
                reasons[name] = str(refusal)
                continue
            use.calls += 1
            if name != use.answered_by:
                use.answered_by, use.gain = name, 1.0  # so that the gain is estimated anew
            if seconds is not None:
                use.note_time(seconds)
                self._account.credit += self._overhead * seconds
                self._seconds_to_review -= seconds
            return result
        address, key = self._where
        message = f"every candidate of {address.tuner} refuses these inputs of {key!r}:"
        raise TuningError(message, reasons)


class Review:
    """One call's look at a key that has no finished result. Its time is charged to the account."""

    def __init__(
        self, request: Request, entry: Entry | None, account: Account, predictors: Predictors
    ) -> None:
        self._request, self._entry, self._account = request, entry, account
        self._clock = request.device._backend.now
        self._started = self._charged = self._clock()
        limit = RECORDS_PER_READ if account.credit >= 0 else 0
        self._predictors, self._predictor = predictors, predictors.get(request, limit=limit)
        self._use = account.use_of(request.address)
        self._guess = self._choose()

    def allowance(self) -> Allowance | None:
        """Leave to tune, if the key has earned it. Compiles come first, each paid for alone."""
        request, account, use = self._request, self._account, self._use
        if not account.should_tune(use):
            return None
        use.least_calls = use.calls + 1 + use.calls // 16
        if not self._predictor.is_ready or request.is_capturing():
            return None
        own = request.settings
        settings = attrs.evolve(
            own,
            shortlist=own.shortlist or SHORTLIST,
            preset="fast" if own.preset == "default" else own.preset,
            workers=1,  # so that the budget is checked after each compile
        )
        allowance = Allowance(
            attrs.evolve(request, settings=settings), self._predictor, use, account.credit
        )
        history = History(request, self._entry.record if self._entry else None)
        selection = Selection(allowance.request, history)
        allowance.narrow(selection)
        planned = [request.spec.reference, *history.passed[:1], *selection.listed]
        planned = list({each.name: each for each in planned}.values())[:FIRST_CANDIDATES]
        use.runs, use.least_calls = self._runs(planned), use.calls
        if not self._compile(planned):
            use.least_calls = use.calls + 1
            return None
        budget = account.credit if own.budget is None else min(account.credit, own.budget)
        allowance.request = attrs.evolve(request, settings=attrs.evolve(settings, budget=budget))
        return allowance

    @contextlib.contextmanager
    def tuning(self, allowance: Allowance) -> Iterator[None]:
        """The budget is taken from the credit meanwhile, so that no other thread spends it too."""
        account, budget = self._account, allowance.request.settings.budget or 0.0
        self._use.least_calls = self._use.calls * 3 // 2 + 1  # in case it does not finish
        account.credit -= budget
        try:
            yield
        finally:
            account.credit += budget
            self._charge()

    def note_result(self, entry: Entry) -> None:
        self._entry, self._started = entry, self._clock()
        self._predictors.get(self._request, limit=0)
        self._use.runs, self._guess = LEAST_RUNS, self._choose()

    def timed_route(self) -> TimedRoute:
        credit = self._account.credit
        self._charge()
        if self._predictor.is_ready and not self._use.calls:
            # A stream of new keys must not build up a debt that keeps the others from being tuned.
            self._account.credit = max(self._account.credit, min(credit, 0))
        seconds = self._charged - self._started
        self._account.review_seconds = min(self._account.review_seconds, seconds)
        return TimedRoute(self._request, self._guess.names, self._account, self._predictor, seconds)

    def _charge(self) -> None:
        before, self._charged = self._charged, self._clock()
        self._account.credit -= self._charged - before

    def _choose(self) -> Guess:
        request, entry, use = self._request, self._entry, self._use
        if entry and entry.winner_in(request):  # stale, or not finished
            guessed = Guess(entry.run_order(request), (), self._predictor.forecast(request))
        else:
            guessed = guess(request, self._predictor, entry.record if entry else None)
            guessed = without_compiles(request, guessed, self._predictor, use.compiled)
        if guessed.names[0] != use.guess:
            use.guess = use.answered_by = guessed.names[0]
            use.seconds, use.runs, use.compile_seconds = 0.0, LEAST_RUNS, 0.0
        use.gain = _gain(guessed.forecast, use.answered_by) if use.calls else 1.0
        return guessed

    def _runs(self, planned: list[AnyTunable]) -> float:
        """The time of these candidates' trials, as a multiple of one call of the guess."""
        forecast, answering = self._guess.forecast, self._use.answered_by
        slowdowns = forecast.slowdowns if forecast else {}
        own = slowdowns.get(answering, 1.0)
        runs, seconds = 0.0, self._use.seconds
        for name in (tunable.name for tunable in planned):
            count, ratio = RUNS_PER_CANDIDATE, UNKNOWN_SLOWDOWN
            if name == answering:
                ratio = 1
            elif forecast and name in slowdowns:
                count, ratio = 1 if name in forecast.hopeless else count, slowdowns[name] / own
            elif first_run := self._predictor.first_run_seconds(name, seconds):
                count, ratio = 2, first_run / seconds
            runs += count * ratio
        return max(runs, LEAST_RUNS)

    def _compile(self, planned: list[AnyTunable]) -> bool:
        """Prepare them while the key can pay. Returns whether it can pay for the trials too."""
        account, use, predictor = self._account, self._use, self._predictor
        for tunable in planned:
            if tunable.prepare is None or tunable.name in use.prepared:
                continue
            expected = predictor.compile_seconds(tunable)
            use.compile_seconds = UNKNOWN_COMPILE_SECONDS if expected is None else expected
            self._charge()
            if not account.should_tune(use):
                return False
            started = self._charged
            try:
                tunable.prepare(self._request.key)
            except Exception:
                break  # the tuning will meet the error again, and record it
            finally:
                self._charge()
            use.prepared[tunable.name] = self._charged - started
            self._predictors.note_compiles(self._request, {tunable.name: self._charged - started})
        lazy = [each for each in planned if not each.prepare and each.name not in use.compiled]
        use.compile_seconds = max((predictor.compile_seconds(t) or 0 for t in lazy), default=0)
        self._charge()
        return account.should_tune(use)


def _gain(forecast: Forecast | None, name: str) -> float:
    """The neighbours' gain over this candidate. The prior counts as one fully raced key."""
    if forecast is None or (gain := forecast.gain(name)) is None:
        return PRIOR_GAIN
    keys = min(forecast.complete_keys, NEIGHBOURS)
    return (keys * gain + PRIOR_GAIN) / (keys + 1)
