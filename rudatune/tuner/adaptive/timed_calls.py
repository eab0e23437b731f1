"""Timing the calls that earn the credit, and noticing when their key is worth another look."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from rudatune.devices.arrays import is_stream
from rudatune.errors import Unsupported
from rudatune.interrupts import is_from_a_signal_handler
from rudatune.results.prediction.predictor import Predictor
from rudatune.results.request import Request
from rudatune.tuner.adaptive.budget import PRIOR_GAIN, CheckEstimate, KeyUse, TuningBudget
from rudatune.tuner.adaptive.own_times import CLEARLY_SLOWER

REVIEW_GROWTH = 1.2  # of the number of results, from one guess for a key to the next
REVIEW_SHARE = 0.02  # of a key's time, that guessing anew may take
# Estimating whether a check or a tuning is due would slow a very short call. So it is repeated only
# after the calls have taken this many times as long as the tuner's shortest miss.
ESTIMATE_GAP = 8


class TimedCalls:
    """For the calls of one answer. A *review* sends one of them down the miss path.

    `predictor` is `None` if the key has a finished result, and only waits for a `check`.
    """

    def __init__(
        self,
        request: Request,
        budget: TuningBudget,
        predictor: Predictor | None,
        check: CheckEstimate | None,
    ) -> None:
        self._budget, self._use = budget, budget.use_of(request.address)
        self._predictor, self._check = predictor, check
        self._changes, self._bans = (predictor.changes, predictor.bans) if predictor else (0, 0)
        self._overhead, self._timer = request.settings.overhead, request.device._backend.timer()
        self._seconds_to_review = budget.latest_review_seconds / REVIEW_SHARE
        self._seconds_to_estimate = 0.0
        self._is_new_guess = bool(self._use.times) and not self._use.seconds
        self._set_name, self._raised = request.address.set_name, len(budget.have_raised)
        self._is_on_a_gpu = request.device.kind != "cpu"

    def needs_review(self) -> bool:
        """Whether the key may be checked or tuned now, or other keys may give a better guess."""
        budget, use, predictor = self._budget, self._use, self._predictor
        if len(budget.have_raised) != self._raised:
            return True
        if predictor is not None and predictor.is_ready and predictor.bans != self._bans:
            return True
        if self._seconds_to_estimate > 0:
            return False
        self._seconds_to_estimate = ESTIMATE_GAP * budget.shortest_miss_seconds
        if self._check is not None and budget.should_check(use, self._check):
            return True
        if predictor is None:
            return False
        if not predictor.is_ready:
            return budget.credit >= 0  # to read more of the store
        if predictor.changes > REVIEW_GROWTH * self._changes and self._seconds_to_review <= 0:
            return True
        if self._is_new_guess and use.seconds:  # the new guess has now been timed
            self._is_new_guess = False
            if use.seconds > CLEARLY_SLOWER * min(use.times.values()):
                return True
        is_check_first = self._check is not None and budget.is_worth_checking(use, self._check)
        return not is_check_first and budget.should_tune(use)

    def run(
        self, name: str, fn: Callable[..., Any], inputs: tuple[Any, ...], stream: object
    ) -> Any:
        use = self._use
        if stream is None and self._is_on_a_gpu:
            stream = next(filter(is_stream, inputs), None)
        try:
            result, seconds = self._timer.run(fn, inputs, stream)
        except Unsupported:
            use.refused.add(name)
            raise
        except Exception as error:
            if not is_from_a_signal_handler(error):
                self._budget.have_raised.add((self._set_name, name))
            raise
        if name != use.answering:
            use.switch_to(name)
            use.gain = max(use.gain, PRIOR_GAIN)
        note_call(self._budget, use, self._overhead, seconds)
        self._seconds_to_review -= seconds or 0
        self._seconds_to_estimate -= seconds or 0
        return result


def note_call(budget: TuningBudget, use: KeyUse, overhead: float, seconds: float | None) -> None:
    use.calls += 1
    if seconds is not None:
        use.note_time(seconds)
        budget.add(overhead * seconds)
