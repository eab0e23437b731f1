"""The trials of one tuning: each candidate's compile, check and samples, and its verdict."""

from __future__ import annotations

from collections.abc import Iterable

from rudatune.decision import Trial
from rudatune.devices.device import Stopwatch
from rudatune.log import WarnOnce
from rudatune.results.history import Verdict
from rudatune.results.request import Request
from rudatune.store.record import Cause, Doubt, DoubtKind
from rudatune.tunable import AnyTunable
from rudatune.tuning.budget import Budget
from rudatune.tuning.processes.isolation import Isolation
from rudatune.tuning.processes.preparer import Preparer
from rudatune.tuning.progress import Monitor, Progress
from rudatune.tuning.trial.check import Checker, incomparable
from rudatune.tuning.trial.copies import Inputs, TrialCopies
from rudatune.tuning.trial.evidence import inputs_where, is_non_finite
from rudatune.tuning.trial.failures import Disqualified
from rudatune.tuning.trial.obstacles import check_inputs
from rudatune.tuning.trial.rotation import timed_copies
from rudatune.tuning.trial.runner import FIRST_RUN_EXPECTED_SECONDS, Runner
from rudatune.tuning.trial.shared_objects import SharedObjects
from rudatune.values.contents import ArrayValue

MAX_DOUBTED_INPUTS = 16


class ContextLost(Exception):
    """A trial faulted, and the device cannot be used again. `verdicts` names the candidate."""

    def __init__(self, verdicts: dict[str, Verdict]) -> None:
        self.verdicts = verdicts


class Trials:
    """Runs candidates on copies of `inputs`. One that fails, refuses or is wrong is `rejected`."""

    def __init__(
        self,
        request: Request,
        inputs: Inputs,
        budget: Budget,
        stopwatch: Stopwatch,
        monitor: Monitor,
        warn: WarnOnce,
    ) -> None:
        self._request, self._warn = request, warn
        copies = TrialCopies(inputs, request.spec.read_only, request.stream)
        check_inputs(copies.tree, request.spec)
        self._copies, self._shared_objects = copies, SharedObjects(copies.tree)
        self._timed_copies = timed_copies(request, copies)
        self._runner = Runner(stopwatch, monitor, request.spec)
        self._isolation = Isolation(request, inputs, monitor.heartbeat)
        self.preparer = Preparer(request, self._runner, budget)
        self.checker = Checker(request, self._runner, copies)
        self.progress = Progress(request, budget)
        self.tried: dict[str, AnyTunable] = {}
        self.passed: dict[str, float] = {}  # with the time of the first run
        self.rejected: dict[str, Verdict] = {}

    def expect(self, tunables: Iterable[AnyTunable], unnamed: int) -> None:
        """These will be checked, in this order, and then `unnamed` more that are not chosen yet."""
        self.preparer.expect(tunables, unnamed)

    def check(self, tunable: AnyTunable) -> bool:
        """Compile it, run it once and compare it with the reference. Returns whether it passed."""
        if (what := self.checker.case.incomparable) and self.checker.reference:
            self.tried[tunable.name] = tunable
            self._reject(tunable.name, incomparable(what))
            return False
        unprepared = self.preparer.ensure(tunable, self.progress, len(self.tried))
        self.tried[tunable.name] = tunable
        if unprepared is not None:
            self._reject(tunable.name, unprepared)
            return False
        try:
            if self._request.settings.isolate:
                self._isolation.run(tunable)
            self.passed[tunable.name] = self.checker.run(tunable)
            if not (spec := self._request.spec).reference_races and tunable == spec.reference:
                raise Disqualified("unsupported", "it is there to check the others")
        except Disqualified as failure:
            self._reject(tunable.name, failure)
        self.progress.note(tried=len(self.tried))
        return tunable.name in self.passed

    def check_again(self, name: str) -> bool:
        """One that keeps state, such as a workspace, may be right only on its first run."""
        try:
            if self._request.spec.checked:
                self.checker.case.check(self.tried[name])
        except Disqualified as failure:
            failure.reason += " (on a later run than its first)"
            self._reject(name, failure)
        return name in self.passed

    def sample(self, name: str) -> float | None:
        """The time of one call of a candidate that has passed, or `None` if it fails now."""
        try:
            return self._runner.sample(self.tried[name], self._timed_copies)
        except Disqualified as failure:
            self._reject(name, failure)
        self._timed_copies.fresh()
        return None

    def end_child_processes(self) -> None:
        try:
            self._isolation.close()
        finally:
            self.preparer.close()

    def finish(self) -> None:
        self._copies.put_back()
        self._runner.finish()
        self.progress.warn_if_long()

    def _reject(self, name: str, failure: Disqualified) -> None:
        verdict = Verdict(Trial(name, failure.status, None, failure.reason), failure.cause)
        if failure.cause is Cause.CONTEXT_LOST:
            raise ContextLost({name: verdict}) from None
        self.rejected[name] = verdict
        self.passed.pop(name, None)

    def doubt(self) -> Doubt | None:
        """What makes these verdicts provisional, if anything."""
        request, case = self._request, self.checker.case
        if not request.spec.checked or len(self.tried) < 2:
            return None
        broken = tuple(n for n, each in self.rejected.items() if each.trial.status != "unsupported")
        # One that crashed a child process will not be run again.
        first = request.spec.reference.name
        has_no_reference = first in broken and self.rejected[first].cause is not Cause.ISOLATED_RUN
        blank, non_finite = case.blank_inputs, case.non_finite_inputs if broken else []
        if request.spec.input_fn is not None:
            # A later call is judged by its own inputs, so the paths must be theirs.
            blank = inputs_where(request, ArrayValue.is_blank) if blank else []
            non_finite = inputs_where(request, is_non_finite) if non_finite else []
        everyone = tuple(self.tried)
        if blank:
            return Doubt(DoubtKind.BLANK_INPUTS, everyone, tuple(blank[:MAX_DOUBTED_INPUTS]))
        if non_finite:
            doubted = everyone if has_no_reference else broken
            return Doubt(
                DoubtKind.NON_FINITE_INPUTS, doubted, tuple(non_finite[:MAX_DOUBTED_INPUTS])
            )
        return Doubt(DoubtKind.REFERENCE_RAISED, everyone) if has_no_reference else None

    def report(self) -> None:
        """Warn of the candidates that are out, and of what trials have done to the inputs."""
        request, case, reference = self._request, self.checker.case, self.checker.reference
        set_name = request.address.set_name
        for name, verdict in self.rejected.items():
            status, reason = verdict.trial.status, verdict.trial.reason
            if status == "failed":
                self._warn(
                    (set_name, name, status), f"candidate {name!r} failed in {request}: {reason}"
                )
            elif status == "wrong":
                message = (
                    f"candidate {name!r} is wrong in {request}: {reason}. It is left out, so the "
                    "answer is unaffected."
                )
                agreeing = case.agreeing_wrong
                if len(agreeing) > 1 and name in agreeing and self.passed.keys() <= {reference}:
                    message += (
                        f" But {', '.join(map(repr, agreeing))} agree with one another, and none "
                        f"agrees with the reference {reference!r}: check that it is right."
                    )
                self._warn((set_name, name, status), message)
        if case.incomparable and len(self.tried) > 1:
            self._warn(
                (set_name, "incomparable"),
                f"the candidates of {request} cannot be compared, since {case.incomparable}. The "
                f"reference {reference!r} answers. Use with_check or register_type.",
            )
        if request.spec.reset is None and (path := self._shared_objects.changed()):
            self._warn(
                (set_name, "shared object"),
                f"the trials of {request} changed {path}, which is not copied. Undo that in "
                "with_reset, or describe the input's type with register_type.",
            )


def trial_inputs(request: Request, monitor: Monitor) -> Inputs:
    """What `input_fn` returns, else the call's own inputs."""
    spec, inputs = request.spec, request.inputs
    if spec.input_fn is not None:
        with monitor.in_authors_code(FIRST_RUN_EXPECTED_SECONDS):
            inputs = spec.input_fn(request.key, *inputs)
        if not isinstance(inputs, tuple):
            raise TypeError(
                f"input_fn must return a tuple of inputs, as in (x,), not {type(inputs).__name__}"
            )
    for position in spec.read_only | spec.scratch:
        if not 0 <= position < len(inputs):
            raise ValueError(
                f"read_only or scratch names input {position}, "
                f"but the inputs are numbered 0 to {len(inputs) - 1}"
            )
    return inputs
