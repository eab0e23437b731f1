"""The mode itself: when a key has earned a check or a tuning."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Iterator
from typing import Any

from rudatune.results.cache import Result
from rudatune.results.history import History
from rudatune.results.lookup import Freshness, Lookup
from rudatune.results.request import Request
from rudatune.tuner.adaptive.budget import (
    COPIES_PER_CHECK,
    TuningBudget,
)
from rudatune.tuner.adaptive.guesses import Guesses
from rudatune.tuner.adaptive.sizing import SizedTuning
from rudatune.tuner.adaptive.timed_calls import TimedCalls, note_call
from rudatune.tuner.hit.answer import Answer
from rudatune.tuner.modes import Choice, Follow, Guess, Mode, reference_of
from rudatune.tuning.effects.real_run import RealRun
from rudatune.tuning.live_check import Checked
from rudatune.tuning.plan import TuningPlan
from rudatune.tuning.select.selection import Selection


class Adaptive(Mode):
    """A stale or unfinished result is only a guess here, to be improved when calls pay for it."""

    follows_stale = predicts = pays_for_checks = True

    def __init__(self, *shared: Any) -> None:
        super().__init__(*shared)
        self.budget = TuningBudget()
        self._guesses = Guesses(self._results, self._predictors, self.budget)

    def plan(self, request: Request, choice: Choice) -> TuningPlan | None:
        """Compiles come first, each paid for alone."""
        budget, use = self.budget, self.budget.use_of(request.address)
        if isinstance(choice, Follow) or not use.seconds or self._awaits_its_guess(request, choice):
            return None
        predictor = self._guesses.predictor(request)
        use.gain = self._guesses.gain(request, choice, use.answering)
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
        return tuple(
            dict.fromkeys([*self._guesses.heuristics(request), reference_of(request, choice)])
        )

    def may_check(self, request: Request, choice: Choice, answer: Answer) -> bool:
        use = self.budget.use_of(request.address)
        return self.budget.should_check(use, self._guesses.check_estimate(request, choice, answer))

    def note_check(self, request: Request, checked: Checked, total: float) -> None:
        use, seconds = self.budget.use_of(request.address), checked.seconds
        use.checked |= dict.fromkeys(checked.refusals, math.inf)
        reference = request.spec.reference.name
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
        check = self._guesses.check_estimate(request, choice, answer) if answer.waiting else None
        if isinstance(choice, Follow):
            return TimedCalls(request, self.budget, None, check)
        use.gain = self._guesses.gain(request, choice, use.answering)
        return TimedCalls(request, self.budget, self._guesses.predictor(request), check)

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
        return self._guesses.guess(request, result)

    def _awaits_its_guess(self, request: Request, choice: Guess) -> bool:
        """A guess that has not answered yet is timed first, since it may leave nothing to gain."""
        use, name = self.budget.use_of(request.address), choice.names[0]
        if name in use.times or name in use.refused or name in use.checked:
            return name in use.checked and name not in use.times
        if not request.settings.verify or name == self.untuned(request, choice)[0]:
            return True
        estimate = self._guesses.check_estimate(
            request, choice, Answer(names=(use.answering,), waiting=(name,))
        )
        return self.budget.is_worth_checking(use, estimate)
