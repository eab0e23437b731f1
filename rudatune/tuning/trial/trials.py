"""The trials of one tuning: each candidate's compile, check and samples, and its verdict."""

from __future__ import annotations

from collections.abc import Iterable

from rudatune.decision import Trial
from rudatune.devices.device import Stopwatch
from rudatune.log import WarnOnce
from rudatune.results.history import Verdict
from rudatune.results.request import Request
from rudatune.store.record import Cause
from rudatune.tunable import AnyTunable
from rudatune.tuning.budget import Budget
from rudatune.tuning.processes.isolation import Isolation
from rudatune.tuning.processes.preparer import Preparer
from rudatune.tuning.progress import Monitor, Progress
from rudatune.tuning.trial.check import Checker
from rudatune.tuning.trial.copies import Inputs, TrialCopies
from rudatune.tuning.trial.rotation import timed_copies
from rudatune.tuning.trial.runner import FIRST_RUN_EXPECTED_SECONDS, Disqualified, Runner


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
        unprepared = self.preparer.ensure(tunable, self.progress, len(self.tried))
        self.tried[tunable.name] = tunable
        if unprepared is not None:
            self._reject(tunable.name, unprepared)
            return False
        try:
            if self._request.settings.isolate:
                self._isolation.run(tunable)
            self.passed[tunable.name] = self.checker.run(tunable)
        except Disqualified as failure:
            self._reject(tunable.name, failure)
        self.progress.note(tried=len(self.tried))
        return tunable.name in self.passed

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
        self._runner.finish()
        self.progress.warn_if_long()

    def _reject(self, name: str, failure: Disqualified) -> None:
        verdict = Verdict(Trial(name, failure.status, None, failure.reason), failure.cause)
        if failure.cause is Cause.CONTEXT_LOST:
            raise ContextLost({name: verdict}) from None
        self.rejected[name] = verdict
        self.passed.pop(name, None)
        if failure.status != "unsupported":
            verb = "is wrong" if failure.status == "wrong" else "failed"
            self._warn(
                (self._request.address.set_name, name, failure.status),
                f"candidate {name!r} {verb} in {self._request}: {failure.reason}",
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
