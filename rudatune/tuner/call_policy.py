"""Which trials a real call runs, and who answers it afterwards."""

from __future__ import annotations

import sys
from collections.abc import Callable

import attrs

from rudatune.offline.recording.recorder import record_miss
from rudatune.results.request import Request
from rudatune.store.record import Record
from rudatune.tuner.call_trials import CallTrials
from rudatune.tuner.hit.answer import Answer
from rudatune.tuner.modes import Choice, Follow, Guess, Mode, reference_of
from rudatune.tuner.passes import answer_for, answer_while_tracing, trusting
from rudatune.tuner.schedule import Countdown, budget_for
from rudatune.tuner.second_look import is_unsettled
from rudatune.tuning.effects.no_trace import on_trial
from rudatune.tuning.trial.failures import ChangesState, NotRepeatable
from rudatune.tuning.trial.obstacles import holds_no_data
from rudatune.values.signature.constants import still_constant

# Of one key in one process. Further signatures are checked only out of the sampling budget, so that
# signatures which never repeat cannot make a program slower.
FREE_CHECKS = 64


class CallPolicy:
    """For one call. `choose` asks the mode again, since each trial may change its choice."""

    def __init__(self, mode: Mode, choose: Callable[[Request], Choice], trials: CallTrials) -> None:
        self._mode, self._choose, self._trials = mode, choose, trials
        self._request, self._schedule = trials.request, trials.schedule
        self._refused: set[str] = set()
        self._has_run_trials = False
        self._clock = self._request.device._backend.now
        self._started = self._clock()
        self.choice = choose(self._request)

    def tune_and_check(self) -> Answer:
        request, choice, mode = self._request, self.choice, self._mode
        is_traced = holds_no_data(request)
        if isinstance(choice, Guess) and choice.is_to_be_tuned and not is_traced:
            record_miss(request)
        mode.refuse(request, choice)
        if is_traced or (mode.runs_trials and request.is_capturing()):
            return answer_while_tracing(request, choice, self._trials.results)
        if request.address in on_trial.get():  # a candidate is calling the function itself
            return attrs.evolve(self._answer(), is_kept=False)
        self._tune()
        answer = self._answer()
        if answer.waiting and self._may_check(answer):
            answer = self._check(answer)
        return answer

    def sample(self, answer: Answer) -> Answer:
        """Check the answer again, and race it again, if that is due and the budget allows."""
        sampling = self._schedule.sampling
        if not (self._is_sampled(answer) and sampling.is_due()):
            return answer
        has_sampled = False
        if not (self._has_run_trials or on_trial.get() or _is_under_torch_hooks()):
            has_sampled = answer.has_passed and self._check_again(answer)
            if not self._trials.obstacle and self._is_unsettled():
                has_sampled |= self._trials.race_again()
            self.choice = self._choose(self._request)
            answer, real_run = self._answer(), self._trials.real_run
            seconds = self._clock() - self._started - real_run.seconds * real_run.counts
            sampling.pause.start(seconds)
        sampling.start_gap(after_a_sample=has_sampled)
        if self._trials.obstacle and answer.has_passed:  # nothing speaks for it on this call
            return Answer(names=self._mode.untuned(self._request, self.choice), is_kept=False)
        return answer

    def for_later_calls(self, answer: Answer) -> Answer:
        """Say until when the answer holds."""
        request, choice, schedule, mode = self._request, self.choice, self._schedule, self._mode
        is_guess = isinstance(choice, Guess)
        timing = mode.timing(request, choice, answer)
        countdown: Countdown | None = schedule.sampling if self._is_sampled(answer) else None
        if answer.waiting and (timing is None or schedule.checking.left > 0):
            countdown = schedule.checking
        elif timing is None and mode.runs_trials and choice.is_to_be_tuned:
            countdown = schedule.tuning
        schedule.sampling.is_urgent = isinstance(choice, Follow) and choice.result.record.disturbed
        constant = answer.constant
        if isinstance(choice, Follow) and self._reads_constants():
            constant = tuple(dict.fromkeys([*constant, *choice.result.record.constant]))
        if constant and request.device.kind != "cpu":  # a scan would make every call wait
            schedule.scanning.note_try()
            constant, countdown = (), schedule.scanning
        return attrs.evolve(
            answer,
            countdown=countdown,
            timing=timing,
            constant=constant,
            is_by_signature=answer.is_by_signature or bool(constant),
            is_prediction=is_guess and mode.predicts and timing is None,
            is_traceable=not (
                answer.waiting or answer.copy_orders or (is_guess and mode.runs_trials)
            ),
        )

    def _answer(self) -> Answer:
        answer = answer_for(self._request, self.choice, self._mode, self._trials.results)
        waiting = tuple(name for name in answer.waiting if name not in self._refused)
        return answer if waiting == answer.waiting else attrs.evolve(answer, waiting=waiting)

    def _tune(self) -> None:
        request, choice, trials = self._request, self.choice, self._trials
        if isinstance(choice, Follow) and self._reads_constants():
            constant = choice.result.record.constant
            if constant and not still_constant(constant, request.arrays, request.stream):
                choice.result.tuned_sets = ()  # it was raced on a warm-up's zeros or ones
                trials.amend(lambda record: record.to_be_tried_again(record.ranking))
                choice = self.choice = self._choose(request)
        if not choice.is_to_be_tuned:
            return
        if not self._schedule.tuning.is_paused() and (plan := self._mode.plan(request, choice)):
            trials.tune(plan)
            self._has_run_trials, self.choice = True, self._choose(request)
            if isinstance(self.choice, Follow) and self.choice.is_to_be_tuned:
                self._schedule.tuning.note_try()

    def _reads_constants(self) -> bool:
        result, settings = self.choice.result, self._request.settings
        is_own = result is not None and result.source not in ("shipped", "pinned")
        return is_own and self._mode.runs_trials and settings.verify

    def _may_check(self, answer: Answer) -> bool:
        request, schedule, trials = self._request, self._schedule, self._trials
        if request.is_capturing():
            return False
        if trials.real_run.counts or trials.obstacle or schedule.checking.is_paused():
            return False
        is_free = schedule.checks < FREE_CHECKS
        if not (is_free or budget_for(request.device).credit >= schedule.check_seconds):
            schedule.checking.note_try()
            return False
        return self._mode.may_check(request, self.choice, answer)

    def _check(self, answer: Answer) -> Answer:
        request, trials, mode, result = self._request, self._trials, self._mode, self.choice.result
        # Release 0.1 stored no passes, and its digests do not tell an edit from an upgrade.
        is_surely_edited = mode.runs_trials or (result is not None and bool(result.record.passed))
        trials.real_run.is_allowed = is_surely_edited
        is_untuned = mode.untuned(request, self.choice)[0] == reference_of(request, self.choice)
        checked = trials.check(answer.waiting, answers_the_call=mode.pays_for_checks and is_untuned)
        self._schedule.checks += 1
        if mode.pays_for_checks:
            mode.note_check(request, checked, self._schedule.check_seconds)
        else:
            budget_for(request.device).spend(self._schedule.check_seconds)
        self._refused = checked.refusals
        self._has_run_trials, self.choice = True, self._choose(request)
        # With an `input_fn`, the author has said that the call's own inputs are unfit for trials.
        if trials.obstacle is NotRepeatable and (request.spec.input_fn or not is_surely_edited):
            self._schedule.checking.left = 0
            return trusting(request, self.choice, trials.results)
        return self._answer()

    def _check_again(self, answer: Answer) -> bool:
        request, trials, result = self._request, self._trials, self.choice.result
        budget, both = budget_for(request.device), (answer.names[0], request.spec.reference.name)
        runs = sum(t.seconds or 0 for t in result.record.trials if t.name in both) if result else 0
        if budget.credit < max(runs, self._schedule.check_runs, self._schedule.check_seconds):
            return False
        names = self.choice.names
        names = names[: names.index(answer.names[0]) + 1]
        checked = trials.check(names, answers_the_call=self._mode.pays_for_checks)
        budget.spend(self._schedule.check_seconds)
        self._refused = checked.refusals
        if trials.obstacle is ChangesState:  # which it did not do on the calls that were passed
            trials.amend(_without_passes)
        return True

    def _is_sampled(self, answer: Answer) -> bool:
        is_live = self._mode.runs_trials and not answer.waiting and answer.is_kept
        return is_live and (
            (answer.has_passed and self._request.settings.verify) or self._is_unsettled()
        )

    def _is_unsettled(self) -> bool:
        return isinstance(self.choice, Follow) and is_unsettled(self._request, self.choice.result)


def _without_passes(record: Record) -> Record:
    return attrs.evolve(record, passed={})


def _is_under_torch_hooks() -> bool:
    """Checkpointing runs a call twice, and needs the same candidate to answer both."""
    if "torch" not in sys.modules:
        return False
    from rudatune.torch_internals import has_dispatch_mode, saved_tensor_hooks

    return has_dispatch_mode() or saved_tensor_hooks() is not None
