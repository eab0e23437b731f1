"""The mode `adaptive`: answer with a guess, time the calls, and tune a key once it has earned it.

A key without a finished result gets a `TimedRoute` in place of a route. That runs the guess until
something has changed, and then sends one call down the miss path, where `Adaptive` reviews the key.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Collection, Iterator
from typing import Any

from rudatune.errors import TuningError, Unsupported
from rudatune.results.cache import Entry
from rudatune.results.history import History
from rudatune.results.prediction.model import Forecast
from rudatune.results.prediction.predictor import RECORDS_PER_READ, Predictor, Predictors
from rudatune.results.request import Request
from rudatune.tunable import AnyTunable
from rudatune.tuner.account import Account, KeyUse
from rudatune.tuner.allowance import Allowance
from rudatune.tuning.driver import FIRST_RUN_ONLY
from rudatune.tuning.select.selection import Selection
from rudatune.tuning.select.shortlist import Guess, guess, without_compiles

PRIOR_GAIN = 0.3  # the share of a guess's time that tuning saves, until keys have shown better
MOST_EVIDENCE = 100  # keys; so a key that is called often enough is tuned in the end
FAR_EVIDENCE = 16  # for a key that lies far from them all
UNKNOWN_COMPILE_SECONDS = 0.2
CLEARLY_SLOWER = 2.0  # the calls of one key differ too, so a smaller ratio shows nothing
REVIEW_GROWTH = 1.2  # of the number of results, from one guess for a key to the next
REVIEW_SHARE = 0.02  # of a key's time, that guessing anew may take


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
        self._is_new_guess = bool(self._use.times) and not self._use.seconds
        self._found: dict[str, AnyTunable | None] = {}  # finding a space's configuration is slow

    def needs_review(self) -> bool:
        """Whether the key may be tuned now, or other keys' results may give a better guess."""
        predictor = self._predictor
        if not predictor.is_ready:
            return self._account.credit >= 0  # to read more of the store
        if predictor.bans != self._bans:
            return True
        if predictor.changes > REVIEW_GROWTH * self._changes and self._seconds_to_review <= 0:
            return True
        if self._is_new_guess and self._use.seconds:  # the new guess has now been timed
            self._is_new_guess = False
            if self._use.seconds > CLEARLY_SLOWER * min(self._use.times.values()):
                return True
        return self._account.should_tune(self._use)

    def route(self, stream: object) -> tuple[Callable[..., Any], tuple[str, ...]]:
        return functools.partial(self._run, stream), self.names

    def _run(self, stream: object, *inputs: Any) -> Any:
        use, reasons = self._use, {}
        for name in self.names:
            if name not in self._found:
                self._found[name] = self._spec.find(name)
            if (tunable := self._found[name]) is None:
                continue
            try:
                result, seconds = self._timer.run(tunable.fn, inputs, stream)
            except Unsupported as refusal:
                reasons[name] = str(refusal)
                use.refused.add(name)
                continue
            use.calls += 1
            if name != use.answering:
                use.switch_to(name)
                use.gain = max(use.gain, PRIOR_GAIN)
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
        if self._predictor.is_ready and not request.is_capturing():
            allowance = Allowance(request, self._predictor, use, account)
            history = History(request, self._entry.record if self._entry else None)
            planned = allowance.narrow(Selection(allowance.request, history), history)
            if self._compile(planned):
                return allowance
        use.least_calls = use.calls + 1 + use.calls // 16
        return None

    @contextlib.contextmanager
    def tuning(self, allowance: Allowance) -> Iterator[None]:
        """The budget is taken from the credit meanwhile, so that no other thread spends it too."""
        account, budget = self._account, allowance.fix_budget()
        self._use.least_calls = self._use.calls * 3 // 2 + 1  # in case it does not finish
        account.credit -= budget
        try:
            yield
        finally:
            account.credit += budget
            self._charge()

    def note_result(self, entry: Entry) -> None:
        self._entry, self._started = entry, self._clock()
        for trial in entry.record.trials:
            if trial.seconds and trial.reason == FIRST_RUN_ONLY:
                self._use.first_runs[trial.name] = trial.seconds
        self._predictors.get(self._request, limit=0)
        self._guess = self._choose()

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
            guessed = _by_own_times(guessed, use)
        use.switch_to(next((name for name in guessed.names if name not in use.refused), ""))
        beaten = entry.record.sources.keys() if entry and entry.is_current(request) else ()
        use.gain = _gain(guessed.forecast, use.answering, beaten)
        return guessed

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


def _by_own_times(guessed: Guess, use: KeyUse) -> Guess:
    """Go back to an earlier guess that was clearly faster on this key's own calls."""
    timed = [name for name in guessed.names if name in use.times]
    first = next((name for name in guessed.names if name not in use.refused), None)
    if first in timed:
        fastest = min(timed, key=use.times.__getitem__)
        if use.times[first] > CLEARLY_SLOWER * use.times[fastest]:
            return guessed._replace(names=tuple(dict.fromkeys([fastest, *guessed.names])))
    return guessed


def _gain(forecast: Forecast | None, name: str, beaten: Collection[str]) -> float:
    """The neighbours' gain over this candidate. The prior counts as one more key."""
    if forecast is None or not forecast.tuned_keys or (gain := forecast.gain(name, beaten)) is None:
        return PRIOR_GAIN
    keys = min(forecast.tuned_keys, MOST_EVIDENCE if forecast.is_near else FAR_EVIDENCE)
    return (keys * gain + PRIOR_GAIN) / (keys + 1)
