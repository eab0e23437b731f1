"""The trials of one tuning: each candidate's compile, check and samples, and its verdict."""

from __future__ import annotations

from collections.abc import Iterable

from rudatune.log import WarnOnce
from rudatune.results.request import Request
from rudatune.store.record import Cause
from rudatune.tunable import AnyTunable
from rudatune.tuning.budget import Budget
from rudatune.tuning.effects.no_trace import leaving_no_trace
from rudatune.tuning.effects.watch import Watch
from rudatune.tuning.processes.isolation import Isolation
from rudatune.tuning.processes.preparer import Preparer
from rudatune.tuning.progress import Monitor, Progress
from rudatune.tuning.trial.check import Checker, incomparable
from rudatune.tuning.trial.copies import Inputs, TrialCopies
from rudatune.tuning.trial.failures import ContextLost, Disqualified
from rudatune.tuning.trial.rotation import timed_copies
from rudatune.tuning.trial.runner import FIRST_RUN_EXPECTED_SECONDS, Runner
from rudatune.values.signature.atoms import read
from rudatune.values.signature.constants import Places, is_constant


class Trials:
    """Runs candidates on `copies`. One that fails, refuses or is wrong is `rejected`."""

    def __init__(
        self,
        request: Request,
        copies: TrialCopies,
        watch: Watch | None,
        runner: Runner,
        budget: Budget,
        warn: WarnOnce,
    ) -> None:
        self._request, self._warn = request, warn
        self.copies, self.runner = copies, runner
        self._timed_copies = timed_copies(request, copies)
        self._isolation = Isolation(request, copies.originals, runner.monitor.heartbeat)
        self.preparer = Preparer(request, runner, budget)
        self.checker = Checker(request, runner, copies, watch)
        self.progress = Progress(request, budget)
        self.tried: dict[str, AnyTunable] = {}
        self.passed: dict[str, float] = {}  # with the time of the first run
        self.rejected: dict[str, Disqualified] = {}

    def expect(self, tunables: Iterable[AnyTunable], unnamed: int) -> None:
        """These will be checked, in this order, and then `unnamed` more that are not chosen yet."""
        self.preparer.expect(tunables, unnamed)

    def check(self, tunable: AnyTunable) -> bool:
        """Compile it, run it once and compare it with the reference. Returns whether it passed."""
        if (what := self.checker.incomparable) and self.checker.reference:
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
                self._isolation.run(tunable, with_backward=self.checker.needs_gradients)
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
                self.checker.run(self.tried[name])
        except Disqualified as failure:
            self._reject(name, failure, " (on a later run than its first)")
        return name in self.passed

    def sample(self, name: str) -> float | None:
        """The time of one call of a candidate that has passed, or `None` if it fails now."""
        try:
            return self.runner.sample(self.tried[name], self._timed_copies)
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
        self.copies.put_back()
        self.runner.finish()
        self.progress.warn_if_long()

    def _reject(self, name: str, failure: Disqualified, note: str = "") -> None:
        self.rejected[name] = failure.without_traceback(note)
        if failure.cause is Cause.CONTEXT_LOST:
            raise ContextLost(name, failure) from None
        self.passed.pop(name, None)

    def report(self) -> None:
        """Warn of the candidates that are out."""
        request, checker, reference = self._request, self.checker, self.checker.reference
        agreeing = checker.agreeing_wrong
        for name, failure in self.rejected.items():
            hint = ""
            if len(agreeing) > 1 and name in agreeing and self.passed.keys() <= {reference}:
                hint = (
                    f" But {', '.join(map(repr, agreeing))} agree with one another, and none "
                    f"agrees with the reference {reference!r}: check that it is right."
                )
            warn_of(request, name, failure, self._warn, hint)
        if checker.incomparable and len(self.tried) > 1:
            self._warn(
                (request.address.set_name, "incomparable"),
                f"the candidates of {request} cannot be compared, since {checker.incomparable}. "
                f"The reference {reference!r} answers. Use with_check or register_type.",
            )


def warn_of(
    request: Request, name: str, failure: Disqualified, warn: WarnOnce, hint: str = ""
) -> None:
    topic = request.address.set_name, name, failure.status
    if failure.status == "failed":
        warn(topic, f"candidate {name!r} failed in {request}: {failure.detail}")
    elif failure.status == "wrong":
        warn(
            topic,
            f"candidate {name!r} is wrong in {request}: {failure.detail}. It is left out, so the "
            f"answer is unaffected.{hint}",
        )


def constant_arrays(request: Request, copies: TrialCopies) -> Places:
    """Those that the trials found holding one value throughout."""
    is_own = copies.originals is request.inputs
    places = []
    for place, array in enumerate(request.arrays if is_own else read(copies.originals)[1]):
        is_output = copies.was_seen_written(array)
        # To read a GPU's output before each call would make every call wait for the device.
        if is_output and request.device.kind != "cpu":
            continue
        if is_constant(array, request.stream, is_sampled=is_output):
            places.append(~place if is_output else place)
    return tuple(places)


def trial_inputs(request: Request, monitor: Monitor) -> Inputs:
    """What `input_fn` returns, else the call's own inputs."""
    spec, inputs = request.spec, request.inputs
    if spec.input_fn is not None:
        with leaving_no_trace(request.address), monitor.in_authors_code(FIRST_RUN_EXPECTED_SECONDS):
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
