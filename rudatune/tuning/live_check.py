"""Checking candidates on one call of a key that has a winner or a guess. It takes no lock."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from rudatune.decision import Trial
from rudatune.log import WarnOnce
from rudatune.results.evidence import Verdict, pass_of
from rudatune.results.request import Request
from rudatune.store.record import Cause
from rudatune.tunable import AnyTunable
from rudatune.tuning.effects.no_trace import leaving_no_trace
from rudatune.tuning.effects.real_run import RealRun, set_up
from rudatune.tuning.progress import NoMonitor
from rudatune.tuning.trial.check import Checker
from rudatune.tuning.trial.failures import ContextLost, Disqualified, NotRepeatable, NotTunable
from rudatune.tuning.trial.runner import Runner
from rudatune.tuning.trial.trials import constant_arrays, warn_of
from rudatune.values.trees import TooLarge


class Checked(NamedTuple):
    verdicts: dict[str, Verdict]
    seconds: dict[str, float]  # of the one run of the reference, and of the candidate that passed

    @property
    def refusals(self) -> set[str]:
        return {name for name, verdict in self.verdicts.items() if verdict.is_a_refusal}


def check_call(
    request: Request,
    candidates: Sequence[AnyTunable],
    real_run: RealRun,
    warn: WarnOnce,
    checked: Checked,
    answers_the_call: bool,
) -> None:
    """Check `candidates` in turn until one passes, on copies of the inputs, and fill in `checked`.

    With `answers_the_call`, the reference's run is the call's own, which saves one.

    Raises:
        NotTunable, MemoryError: The call cannot be checked.
        ReferenceRaised, ContextLost: As in a tuning.
    """
    spec, is_first = request.spec, real_run.reference is None
    try:
        copies, watch = set_up(request, request.inputs, real_run, is_wanted=answers_the_call)
    except TooLarge as error:
        if real_run.has_raised:
            raise
        raise NotRepeatable(str(error), (spec.name, "too large")) from None
    stopwatch = request.device._backend.stopwatch(request.stream, request.inputs, False)
    with (
        leaving_no_trace(request.address, real_run.generators) as generators,
        stopwatch as watch_for_runs,
    ):
        runner = Runner(watch_for_runs, NoMonitor(), request, generators)
        checker = Checker(request, runner, copies, watch)
        is_plain = is_first and spec.trial_run is None and not checker.needs_gradients
        if real_run.reference is not None and is_plain and not real_run.has_drawn:
            checker.take_real_run(real_run.reference, real_run.result, request.inputs)
            checked.seconds[real_run.reference.name] = real_run.seconds
        references = real_run.references(spec)
        try:
            while checker.reference is None and (tunable := next(references, None)):
                _try(request, checker, tunable, checked, warn)
            for tunable in candidates if checker.reference else ():
                if tunable.name == checker.reference or _try(
                    request, checker, tunable, checked, warn
                ):
                    orders = runner.copy_orders.get(tunable.name, ())
                    group = pass_of(request, tunable, constant_arrays(request, copies), orders)
                    checked.verdicts[tunable.name] = Verdict(
                        Trial(tunable.name, "ok"), passed=group
                    )
                    break
                if checked.verdicts[tunable.name].cause is Cause.UNDECIDED:
                    break
        except ContextLost:
            raise  # a reset could only fail, and hide the cause
        except BaseException:
            copies.put_back()
            runner.finish()
            raise
        copies.put_back()
        runner.finish()


def _try(
    request: Request, checker: Checker, tunable: AnyTunable, checked: Checked, warn: WarnOnce
) -> bool:
    try:
        checked.seconds[tunable.name] = checker.run(tunable)
        return True
    except Disqualified as error:
        is_broken = error.status != "unsupported"
        failure = error.without_traceback(f" (on {request.signature})" * is_broken)
    if failure.cause is Cause.CONTEXT_LOST:
        raise ContextLost(tunable.name, failure)
    if failure.cause is Cause.MEMORY:
        raise MemoryError(failure.detail)
    if failure.cause is Cause.INCOMPARABLE:
        raise NotTunable(failure.detail, (request.spec.name, "incomparable"))
    warn_of(request, tunable.name, failure, warn)
    checked.verdicts[tunable.name] = failure.verdict(tunable.name)
    return False
