"""What each value of the setting `mode` makes of a look-up.

To add a mode, subclass `Mode`, and list it in `tuner/miss.py` and in `settings.ModeName`.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Collection, Iterator

import attrs

from rudatune.decision import printable
from rudatune.errors import NotTuned
from rudatune.locking.tuning_lock import STALL_SECONDS
from rudatune.log import WarnOnce
from rudatune.results.cache import Result as Result
from rudatune.results.lookup import Freshness, Lookup, Results
from rudatune.results.prediction.predictor import RECORDS_PER_READ, Predictors
from rudatune.results.request import Request
from rudatune.tuner.hit.answer import Answer, CallTiming
from rudatune.tuner.key_watch import KeyWatch
from rudatune.tuning.effects.real_run import RealRun
from rudatune.tuning.live_check import Checked
from rudatune.tuning.plan import TuningPlan
from rudatune.tuning.select.catalog import untuned_choices
from rudatune.tuning.select.shortlist import guess, narrow_by_other_keys

_HOW_TO_TUNE = (
    "To tune it, run once with RUDATUNE_MODE=tune or call the tuner's tune(); or set "
    "RUDATUNE_RECORD=FILE, and later run `rudatune tune FILE`."
)


@attrs.frozen(eq=False)
class Follow:
    """The key has a result. Each of `names` runs only if those before it refuse."""

    names: tuple[str, ...]
    result: Result

    @property
    def is_to_be_tuned(self) -> bool:
        """Some of its trials lacked memory, or proved nothing."""
        return self.result.has_trials_to_repeat


@attrs.frozen(eq=False)
class Guess:
    """The key has no result to follow. It may have one that is stale or unfinished."""

    given: tuple[str, ...] | Callable[[], tuple[str, ...]]  # a tuning may make them needless
    result: Result | None = None
    predicted: Collection[str] = ()  # those that come from other keys, not the untuned choice
    is_to_be_tuned: bool = True

    @functools.cached_property
    def names(self) -> tuple[str, ...]:
        return self.given() if callable(self.given) else self.given

    @property
    def is_predicted(self) -> bool:
        return bool(self.predicted) and self.names[0] in self.predicted


Choice = Follow | Guess


def reference_of(request: Request, choice: Choice) -> str:
    """The set's, unless that cannot run for this key, and another has taken its role."""
    others = [choice.result.record.reference] if choice.result else []
    in_turn = [request.spec.reference.name, *others, *choice.names]
    return next(name for name in in_turn if name in choice.names)


class Mode:
    """The mode `tune`, which the others vary. Each tuner has its own instance of each."""

    follows_stale = False
    runs_trials = True  # within calls: it tunes, checks and races again
    predicts = False
    pays_for_checks = False  # out of its own credit, so the reference's run answers a checked call

    def __init__(self, results: Results, predictors: Predictors, key_watch: KeyWatch) -> None:
        self._results, self._predictors, self._key_watch = results, predictors, key_watch
        self._warn = WarnOnce()

    def choose(self, request: Request) -> Choice:
        """Who answers if nothing is tuned first. It runs nothing, and `lookup` asks it too."""
        found = self._look_up(request)
        result = found.result if self._follows(found) else None
        if request.must_be_deterministic:  # so no race may decide the bits of the result
            is_given = result is not None and (result.record.pinned or result.source == "shipped")
            if (result := result if is_given else self._results.find_shipped(request)) is None:
                return Guess((request.spec.reference.name,), is_to_be_tuned=False)
        if result is None:
            return self._guess(request, found.result)
        return Follow(self._run_order(request, result), result)

    def refuse(self, request: Request, choice: Choice) -> None:
        """Raise, if a key without a result is an error even where nothing could be tuned."""

    def plan(self, request: Request, choice: Choice) -> TuningPlan | None:
        """For a real call of a key that is to be tuned: the tuning to run first, if any."""
        if isinstance(choice, Guess):
            self._key_watch.note_miss(request)
        known = choice.result.record if isinstance(choice, Follow) else None
        return TuningPlan(
            request=request,
            is_enough=functools.partial(self._has_other_result, known),
            narrow=functools.partial(narrow_by_other_keys, request, self._predictors),
            patience=0 if known else STALL_SECONDS,
        )

    def untuned(self, request: Request, choice: Choice) -> tuple[str, ...]:
        """Those that may answer a call with no check. The last is the reference."""
        return (reference_of(request, choice),)

    def may_check(self, request: Request, choice: Choice, answer: Answer) -> bool:
        """Whether a candidate that has not passed on this signature is checked in this call."""
        return True

    def note_check(self, request: Request, checked: Checked, total: float) -> None:
        """A check has timed the reference and a candidate on one call."""

    def timing(self, request: Request, choice: Choice, answer: Answer) -> CallTiming | None:
        """How to time the calls of this answer, if they are timed."""
        return None

    @contextlib.contextmanager
    def paying_for(self, request: Request, real_run: RealRun) -> Iterator[None]:
        """Around all that a miss does before its candidate runs."""
        yield

    def _look_up(self, request: Request) -> Lookup:
        return self._results.look_up(request, stale_ok=self.follows_stale)

    def _follows(self, found: Lookup) -> bool:
        is_stale = found.state is Freshness.STALE
        return found.state is Freshness.FOUND or (is_stale and self.follows_stale)

    def _guess(self, request: Request, result: Result | None) -> Guess:
        return Guess(functools.partial(untuned_choices, request, result.record if result else None))

    def _run_order(self, request: Request, result: Result) -> tuple[str, ...]:
        names = result.run_order(request)
        if result.source != "shipped":
            return names
        broken = self._results.broken_names(request) - {request.spec.reference.name}
        return tuple(name for name in names if name not in broken)

    def _has_other_result(self, known: object, request: Request) -> bool:
        found = self._results.look_up(request)
        return self._follows(found) and found.result is not None and found.result.record != known


class _WithoutTrials(Mode):
    follows_stale, runs_trials = True, False

    def plan(self, request: Request, choice: Choice) -> TuningPlan | None:
        return None


class Predict(_WithoutTrials):
    predicts = True

    def _guess(self, request: Request, result: Result | None) -> Guess:
        guessed = guess(request, self._predictors.get(request), result.record if result else None)
        return Guess(guessed.names, predicted=guessed.predicted)


class Frozen(_WithoutTrials):
    def plan(self, request: Request, choice: Choice) -> TuningPlan | None:
        if isinstance(choice, Guess):
            self._key_watch.note_miss(request)
            self._warn(self._topic(request), f"{request} runs untuned. {_HOW_TO_TUNE}")
        return None

    def _look_up(self, request: Request) -> Lookup:
        """A key is looked for in the store once, since nothing here will add it."""
        is_new = self._topic(request) not in self._warn
        return self._results.look_up(
            request, stale_ok=True, other_thread_counts=True, reload=is_new
        )

    def _topic(self, request: Request) -> object:
        return self._results.cache(request.settings), request.address


class Strict(_WithoutTrials):
    def refuse(self, request: Request, choice: Choice) -> None:
        if not (isinstance(choice, Guess) and choice.is_to_be_tuned):
            return
        predictor, hint = self._predictors.get(request, limit=RECORDS_PER_READ), ""
        if place := predictor.elsewhere(request):
            hint = f"The same key is tuned {place}. "
        elif forecast := predictor.forecast(request):
            hint = f"The nearest tuned keys, with their winners: {'; '.join(forecast.nearest(3))}. "
        raise NotTuned(
            f"{request} is not tuned, and the mode is 'strict'. {printable(hint)}{_HOW_TO_TUNE}"
        )

    def _look_up(self, request: Request) -> Lookup:
        return self._results.look_up(request, stale_ok=True, other_thread_counts=True)


class Off(_WithoutTrials):
    def choose(self, request: Request) -> Choice:
        return self._guess(request, None)
