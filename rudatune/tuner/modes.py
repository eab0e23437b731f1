"""What each value of the setting `mode` does with a call that has no route.

To add a mode, subclass `Mode`, and list it in `MODES` and in `rudatune.settings`.
"""

from __future__ import annotations

import enum

from rudatune.decision import printable
from rudatune.errors import NotTuned
from rudatune.log import WarnOnce
from rudatune.results.lookup import Lookup, Results, State
from rudatune.results.prediction.predictor import RECORDS_PER_READ, Predictors
from rudatune.results.request import Request
from rudatune.tuner.key_watch import KeyWatch

_HOW_TO_TUNE = (
    "To tune it, run once with RUDATUNE_MODE=tune or call the tuner's tune(); or set "
    "RUDATUNE_RECORD=FILE, and later run `rudatune tune FILE`."
)


class Action(enum.Enum):
    """What to do about a key that has no result to follow."""

    TUNE = enum.auto()
    TUNE_IF_EARNED = enum.auto()
    PREDICT = enum.auto()
    RUN_UNTUNED = enum.auto()


class Mode:
    """The mode `tune`, which the others vary. Each tuner has its own instance of each."""

    follows_stale = False
    retries_doubts = True  # it tunes a provisional result again, given better evidence

    def __init__(self, results: Results, predictors: Predictors, key_watch: KeyWatch) -> None:
        self._results, self._predictors, self._key_watch = results, predictors, key_watch
        self._warn = WarnOnce()

    def look_up(self, request: Request) -> Lookup:
        return self._results.look_up(request, stale_ok=self.follows_stale)

    def follows(self, found: Lookup) -> bool:
        is_current = found.state in (State.FOUND, State.PROVISIONAL)
        return is_current or (found.state is State.STALE and self.follows_stale)

    def without_result(self, request: Request) -> Action:
        self._key_watch.note_miss(request)
        return Action.TUNE


class Adaptive(Mode):
    """A stale or unfinished result is only a guess here, to be improved when calls pay for it."""

    follows_stale = True

    def follows(self, found: Lookup) -> bool:
        entry = found.entry
        is_final = entry is not None and (entry.record.finished or entry.source == "shipped")
        return found.state in (State.FOUND, State.PROVISIONAL) and is_final

    def without_result(self, request: Request) -> Action:
        return Action.TUNE_IF_EARNED


class Predict(Mode):
    follows_stale, retries_doubts = True, False

    def without_result(self, request: Request) -> Action:
        return Action.PREDICT


class Frozen(Mode):
    follows_stale, retries_doubts = True, False

    def look_up(self, request: Request) -> Lookup:
        """A key is looked for in the store once, since nothing here will add it."""
        is_new = self._topic(request) not in self._warn
        return self._results.look_up(request, stale_ok=True, reload=is_new)

    def without_result(self, request: Request) -> Action:
        self._key_watch.note_miss(request)
        self._warn(self._topic(request), f"{request} runs untuned. {_HOW_TO_TUNE}")
        return Action.RUN_UNTUNED

    def _topic(self, request: Request) -> object:
        return self._results.cache(request.settings), request.address


class Strict(Mode):
    follows_stale, retries_doubts = True, False

    def without_result(self, request: Request) -> Action:
        predictor, hint = self._predictors.get(request, limit=RECORDS_PER_READ), ""
        if place := predictor.elsewhere(request):
            hint = f"The same key is tuned {place}. "
        elif forecast := predictor.forecast(request):
            hint = f"The nearest tuned keys, with their winners: {'; '.join(forecast.nearest(3))}. "
        raise NotTuned(
            f"{request} is not tuned, and the mode is 'strict'. {printable(hint)}{_HOW_TO_TUNE}"
        )


class Off(Mode):
    def look_up(self, request: Request) -> Lookup:
        return Lookup(State.MISSING)

    def without_result(self, request: Request) -> Action:
        return Action.RUN_UNTUNED


MODES = {
    "tune": Mode,
    "adaptive": Adaptive,
    "predict": Predict,
    "frozen": Frozen,
    "strict": Strict,
    "off": Off,
}
