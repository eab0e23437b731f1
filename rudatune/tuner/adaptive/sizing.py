"""One tuning in the mode `adaptive`: which candidates it takes on, and what they should cost."""

from __future__ import annotations

from collections.abc import Callable

import attrs

from rudatune.results.history import History
from rudatune.results.prediction.predictor import Predictor
from rudatune.results.request import Request
from rudatune.tunable import AnyTunable
from rudatune.tuner.adaptive.budget import KeyUse, Runs, TuningBudget
from rudatune.tuning.plan import TuningPlan
from rudatune.tuning.select.selection import Selection
from rudatune.tuning.select.shortlist import narrow
from rudatune.tuning.timing.race import PRESETS

SHORTLIST = 3
RUNS_PER_CANDIDATE = 3
MOST_COUNTED = 16  # candidates, in a cost; a larger tuning is done in parts
FIRST_KEYS = 3
SLOW = 4.0  # a candidate with this slowdown leaves a race after two runs
UNKNOWN_SLOWDOWN = 1.5  # of a candidate that has never run, against the guess
COMPILED_AHEAD = 8  # candidates; any more are compiled within the tuning's budget
REFINE_SHARE = 0.01  # of the key's calls to come: about what settling a close race can save
PREDICTED_SLOW = 2.0  # beyond this predicted slowdown, a slow first run is not taken for a compile
UNKNOWN_COMPILE_SECONDS = 0.2
LONG_RUN = 2  # as a multiple of the shortest miss: so long that the host's delays do not count


class SizedTuning:
    """Fits a tuning to what the key has earned and the credit covers.

    Slow candidates that do not fit are postponed, and the budget may cut off others. The record is
    then unfinished, its winner becomes the guess, and a later tuning carries on. `request` has the
    settings for the tuning, and `policy` those for its race.
    """

    def __init__(
        self, request: Request, predictor: Predictor, use: KeyUse, budget: TuningBudget
    ) -> None:
        own = request.settings
        settings = attrs.evolve(
            own,
            shortlist=own.shortlist or SHORTLIST,
            preset="fast" if own.preset == "default" else own.preset,
            workers=1,  # so that the budget is checked after each compile
        )
        self.request, self.use = attrs.evolve(request, settings=settings), use
        self._predictor, self._budget = predictor, budget
        self._clock = request.device._backend.now
        self._started, use.copy_seconds = self._clock(), budget.copy_seconds(request)
        self._forecast = predictor.forecast(request)
        self._limit = min(budget.credit, use.expected_saving)
        self.policy = PRESETS[settings.preset]
        if settings.preset == "fast":
            seconds = min(REFINE_SHARE * use.expected_seconds, self.policy.refine_seconds)
            self.policy = attrs.evolve(self.policy, refine_seconds=seconds, overtime=1)
            if seconds < RUNS_PER_CANDIDATE * use.seconds:  # the second look will settle it
                self.policy = attrs.evolve(self.policy, max_rounds=self.policy.min_rounds)

    def plan(self, is_enough: Callable[[Request], bool]) -> TuningPlan:
        """Its budget is the credit that is left, or the setting `budget` if that is less."""
        own, credit = self.request.settings, self._budget.credit - self._spent
        budget = credit if own.budget is None else min(credit, own.budget)
        return TuningPlan(
            request=attrs.evolve(self.request, settings=attrs.evolve(own, budget=budget)),
            is_enough=is_enough,
            narrow=self.narrow,
            patience=0,
            policy=self.policy,
            has_strict_budget=True,
            prepared=dict(self.use.prepared),
        )

    def compile(self, planned: list[AnyTunable], note: Callable[[dict[str, float]], None]) -> bool:
        """Prepare them while the key can pay. Returns whether it can pay for the trials too."""
        budget, use, predictor = self._budget, self.use, self._predictor
        for tunable in planned:
            if tunable.prepare is None or tunable.name in use.prepared:
                continue
            expected = predictor.compile_seconds(tunable)
            use.compile_seconds = UNKNOWN_COMPILE_SECONDS if expected is None else expected
            if not budget.should_tune(use, started := self._spent):
                return False
            try:
                tunable.prepare(self.request.key)
            except Exception:
                break  # the tuning will meet the error again, and record it
            use.prepared[tunable.name] = self._spent - started
            note({tunable.name: use.prepared[tunable.name]})
        lazy = [each for each in planned if not each.prepare and each.name not in use.compiled]
        use.compile_seconds = max((predictor.compile_seconds(t) or 0 for t in lazy), default=0)
        return budget.should_tune(use, self._spent)

    @property
    def _spent(self) -> float:
        """In this call, which the credit does not show yet."""
        return self._clock() - self._started

    def narrow(self, selection: Selection, history: History) -> list[AnyTunable]:
        """Returns the first candidates that will run, and notes their cost in the key's use."""
        use, reference = self.use, self.request.spec.reference
        narrow(selection, self.request, self._predictor, guessed=use.answering)
        # A compile did not hold up one that is known to need none, or is as slow as predicted.
        long_run = LONG_RUN * self._budget.shortest_miss_seconds
        predicted = self._forecast.slowdowns if self._forecast else {}
        slow = [name for name in predicted if self._slowdown_of(name) > PREDICTED_SLOW]
        known = filter(None, map(self.request.spec.find, predicted))
        ready = [each.name for each in known if not self._predictor.needs_compile(each)]
        selection.first_run_counts_from = {
            **dict.fromkeys(slow, long_run + PREDICTED_SLOW * use.seconds),
            **dict.fromkeys([*use.times, *use.first_runs, *ready], long_run),
        }

        rivals = {each.name: each for each in selection.listed}
        needed = {reference.name: reference} | {each.name: each for each in history.passed[:1]}
        if use.answering in rivals:
            needed[use.answering] = rivals[use.answering]
        costs = {name: self._runs_of(name) for name in rivals if name not in needed}
        too_costly = {
            name
            for name, cost in costs.items()
            if cost > 2 * SLOW and cost * use.seconds > self._limit
        }
        if too_costly and len(too_costly) == len(costs):
            too_costly.remove(min(costs, key=costs.__getitem__))
        selection.postpone(too_costly)
        chosen = {name: cost for name, cost in costs.items() if name not in too_costly}
        self._estimate(sum(map(self._slowdown_of, needed)), sorted(chosen.values()), history)
        return [*needed.values(), *(rivals[name] for name in chosen)][:COMPILED_AHEAD]

    def _estimate(self, first_runs: float, rivals: list[float], history: History) -> None:
        """`first_runs` is the cost of the reference and the guess; `rivals`, of each other one."""
        use, cheapest = self.use, sum(rivals[:1])
        others = sum(min(cost, 2 * SLOW) for cost in rivals[1:MOST_COUNTED])
        whole = least = first_runs + RUNS_PER_CANDIDATE - 1 + cheapest + others
        # A poor guess may cost far more than a tuning, so one begins with the credit for a part of
        # it. But the first ones wait for all, which sends them to the keys with the shortest
        # calls: there it costs the least to find out that a candidate is a hundred times slower.
        if self._forecast and self._forecast.tuned_keys >= FIRST_KEYS:
            least = first_runs + 1 + cheapest * bool(history.passed)
            self._budget.usual_runs = Runs(8, 2)
        use.runs = Runs(whole, least)

    def _runs_of(self, name: str) -> float:
        """The time of a candidate's trials, in calls of the guess. Slow ones are soon dropped."""
        slowdown = self._slowdown_of(name)
        return slowdown * (RUNS_PER_CANDIDATE if slowdown < SLOW else 2)

    def _slowdown_of(self, name: str) -> float:
        """Against the guess: as on this key's own calls, else as on other keys."""
        use, forecast, seconds = self.use, self._forecast, max(self.use.seconds, 1e-12)
        if name in use.times:
            return use.times[name] / seconds
        if name in use.first_runs:
            return use.first_runs[name] / seconds
        if forecast and name in forecast.slowdowns:
            # The larger estimate, since one run of a candidate that is far too slow stalls a call.
            slowdown = max(forecast.slowdowns[name], forecast.extrapolated_slowdowns[name])
            return slowdown / forecast.slowdowns.get(use.answering, 1.0)
        first_run = self._predictor.first_run_seconds(name, seconds)
        return first_run / seconds if first_run else UNKNOWN_SLOWDOWN
