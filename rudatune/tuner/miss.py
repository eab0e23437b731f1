"""The miss path. A call, `lookup` and a tracer all start from the mode's choice."""

from __future__ import annotations

from typing import Any

import attrs

from rudatune.decision import Decision
from rudatune.log import WarnOnce
from rudatune.results.lookup import Results
from rudatune.results.prediction.predictor import Predictors
from rudatune.results.request import Request
from rudatune.store.record import Address, Record
from rudatune.tuner import modes
from rudatune.tuner.adaptive.mode import Adaptive
from rudatune.tuner.call_policy import CallPolicy
from rudatune.tuner.call_trials import CallTrials
from rudatune.tuner.hit.routes import Routes
from rudatune.tuner.key_watch import KeyWatch
from rudatune.tuner.locked_tuning import LockedTunings
from rudatune.tuner.passes import answer_for, answer_while_tracing
from rudatune.tuner.schedule import MAX_KEYS, KeySchedule, Sampling, SamplingPause, put_within

MODES: dict[str, type[modes.Mode]] = {
    "tune": modes.Mode,
    "adaptive": Adaptive,
    "predict": modes.Predict,
    "frozen": modes.Frozen,
    "strict": modes.Strict,
    "off": modes.Off,
}


class MissPath:
    """Answers the calls of one tuner that its routes do not."""

    def __init__(self, results: Results, routes: Routes) -> None:
        self._results, self._routes = results, routes
        self.predictors = Predictors(results, routes.drop_predictions)
        self._warn, self._key_watch = WarnOnce(), KeyWatch()
        self.tunings = LockedTunings(results, self.predictors, self._warn)
        shared = results, self.predictors, self._key_watch
        self._modes = {name: kind(*shared) for name, kind in MODES.items()}
        self._schedules: dict[Address, KeySchedule] = {}
        self._pauses: dict[object, SamplingPause] = {}  # by device
        self.loads = 0

    def run(self, request: Request, device: object, stream: object, generation: int) -> Any:
        """The call's result. `device` and `stream` are as the caller gave them."""
        mode = self._modes[request.settings.mode]
        if request.settings.uses_store:
            self._key_watch.note_set(request)
        trials = self._trials_for(request)
        with mode.paying_for(request, trials.real_run):
            policy = CallPolicy(mode, self._choose, trials)
            answer = policy.tune_and_check()
        if answer.is_kept:
            answer = policy.for_later_calls(policy.sample(answer))
        caller = self._routes.caller_for(request, answer)
        if answer.is_kept:
            basis = request.address, type(policy.choice), policy.choice.names[0]
            self._routes.add(request, device, caller, basis, generation)
        return trials.real_run.result_or(caller.run, request.inputs, stream)

    def names_while_tracing(
        self, request: Request, *, only_a_result: bool = False
    ) -> tuple[str, ...]:
        """For `torch.compile`. With `only_a_result`, none if the key has no result."""
        choice = self._choose(request)
        if only_a_result and choice.result is None:
            return ()
        self._modes[request.settings.mode].refuse(request, choice)
        return answer_while_tracing(request, choice, self._results).names

    def decision(self, request: Request) -> Decision | None:
        """What a call would follow."""
        choice, mode = self._choose(request), self._modes[request.settings.mode]
        if choice.result is not None:
            return attrs.evolve(choice.result.decision(request), winner=choice.names[0])
        if not (isinstance(choice, modes.Guess) and choice.is_predicted):
            return None
        if answer_for(request, choice, mode, self._results).waiting:
            return None
        return Decision(request.key, choice.names[0], (), False, "predicted")

    def tune(self, request: Request, **options: bool) -> Decision | None:
        """Tune in any mode, unless a finished result stands. `None` if the lock stays taken."""
        try:
            result = self.tunings.tune_now(request, **options)
        finally:
            self.forget_routes(request)
        return self._counted(request, result).decision(request) if result else None

    def forget_routes(self, request: Request) -> None:
        self._routes.drop(request.key, request.device, request.address.set_name)

    def forget_schedules(self) -> None:
        self._schedules.clear()
        self._pauses.clear()

    def _choose(self, request: Request) -> modes.Choice:
        choice = self._modes[request.settings.mode].choose(request)
        if choice.result is not None:
            self._counted(request, choice.result)
        return choice

    def _trials_for(self, request: Request) -> CallTrials:
        if (schedule := self._schedules.get(request.address)) is None:
            pause = SamplingPause(request.device._backend.now)
            pause = self._pauses.setdefault(request.device, pause)
            schedule = KeySchedule(Sampling(pause))
            put_within(self._schedules, request.address, schedule, MAX_KEYS)
        return CallTrials(
            request=request,
            schedule=schedule,
            results=self._results,
            tunings=self.tunings,
            warn=self._warn,
            on_change=self._note_change,
        )

    def _note_change(self, request: Request, record: Record) -> None:
        self.predictors.note(request, record)
        self.forget_routes(request)

    def _counted(self, request: Request, result: modes.Result) -> modes.Result:
        if not result.is_counted:
            if result.source != "shipped":  # another process may have written it only just now
                self.predictors.note(request, result.record)
            result.is_counted = True
            self.loads += 1
        return result
