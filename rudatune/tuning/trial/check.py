"""Each candidate's checked runs, and whether they agree with the reference's."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from typing import Any

from rudatune.results.request import Request
from rudatune.store.key_format import without_callers_text
from rudatune.store.record import Cause
from rudatune.tunable import AnyTunable, function_of
from rudatune.tunable_set import Outcome
from rudatune.tuning.effects.watch import Watch
from rudatune.tuning.trial.checked_run import CheckedRun, CheckedRuns
from rudatune.tuning.trial.compare import Comparison, Mismatch
from rudatune.tuning.trial.copies import Inputs, TrialCopies
from rudatune.tuning.trial.failures import (
    Disqualified,
    ReferenceRaised,
    describe_error,
    is_the_callers,
    place_of_error,
)
from rudatune.tuning.trial.nudge import nudged
from rudatune.tuning.trial.runner import Runner
from rudatune.values.contents import Contents, snapshot
from rudatune.values.kind import Incomparable
from rudatune.values.result_copies import ResultArray
from rudatune.values.trees import TooLarge

NUDGES = 3

_RETURNED_NONE = (
    "the set's check returned None: it must return True if `got` is right, and False if not"
)


class Checker:
    """Compares checked runs. The first candidate that runs to its end is the reference.

    `watch` has what the trials share with the caller, which the reference is known to leave alone.
    """

    def __init__(
        self, request: Request, runner: Runner, copies: TrialCopies, watch: Watch | None
    ) -> None:
        self._request, self._spec, self._runner, self._watch = request, request.spec, runner, watch
        self._runs = CheckedRuns(request, runner, copies)
        self._reference: AnyTunable | None = None
        self._comparison: Comparison | None = None
        self._outcome: Outcome[Any, *tuple[Any, ...]] | None = None  # for the author's check
        self._want_arrays: dict[str, ResultArray] = {}
        self._want_gradients: Any = None
        self._is_real = self._returns_an_input = self._is_nudged = False
        self._first_wrong: Comparison | None = None
        self.incomparable: str | None = None  # the part of the answer that cannot be compared
        self.agreeing_wrong: list[str] = []  # the first wrong candidate, and those that match it

    @property
    def reference(self) -> str | None:
        return self._reference.name if self._reference else None

    @property
    def needs_gradients(self) -> bool:
        return self._runs.backward is not None

    def run(self, tunable: AnyTunable) -> float:
        """How long the run took. Raises `Disqualified`, or `ReferenceRaised`."""
        if self._reference is not None:
            return self._check(tunable)
        seconds = self._keep_answer(self._run_reference(tunable))
        self._reference = tunable
        for array in self._want_arrays.values():
            array.note_dropped()
        return seconds

    def take_real_run(self, reference: AnyTunable, result: Any, inputs: Inputs) -> None:
        """Compare with the reference's run on the caller's own `inputs`, in place of another."""
        self._keep_answer(self._runs.of_real_run(result, inputs))
        self._reference, self._is_real = reference, True

    def _run_reference(self, reference: AnyTunable) -> CheckedRun:
        run, copies = self._runs.run(reference, is_reference=True), self._runs.copies
        has_shown_nothing = run.result is None and not copies.is_changed_by_runs
        if not (has_shown_nothing and self._spec.checked and len(copies.regions) > 1):
            return run
        # An output may hold the answer already, and then writing nothing would agree with it.
        if inputs := nudged(copies.originals, self._request.stream, 0, share=1 / 16):
            with contextlib.suppress(ReferenceRaised):
                runs = self._runs.on_other_inputs(inputs)
                run, self._runs = runs.run(reference, is_reference=True), runs
        return run

    def _keep_answer(self, run: CheckedRun) -> float:
        if not self._spec.checked:
            return run.seconds
        try:
            self._want_arrays, self._want_gradients = run.arrays(), run.gradients
            self._returns_an_input = run.returns_an_input
            contents = run.contents()
            for path, value in contents.items():
                if isinstance(value, Incomparable):
                    raise Incomparable(f"{path} is {value}")
            self._comparison = self._compared_with(snapshot(contents))
            if self._spec.check is not None:  # copied, since the next run overwrites the inputs
                shared = [position + 1 for position in self._spec.read_only]
                kept = TrialCopies((run.result, *run.inputs), shared, self._request.stream).fresh()
                self._outcome = Outcome(kept[0], kept[1:])
        except (Incomparable, TooLarge) as error:
            self.incomparable = str(error)
        self._runs.poison_memory_like(run)
        return run.seconds

    def _compared_with(self, want: Contents) -> Comparison:
        return Comparison(want, self._runs.inputs_before, self._spec.tolerance)

    def _check(self, tunable: AnyTunable) -> float:
        if self.incomparable:
            raise incomparable(self.incomparable)
        try:
            seconds, arrays = self._compare(tunable, self._spec.trial_run)
        except Disqualified as failure:
            if failure.status != "wrong" or self._spec.second_run is None or self._spec.check:
                raise
            seconds, arrays = self._compare_second_run(tunable, failure.without_traceback())
        # Beside a real run no trial of the reference has run, and a candidate may keep a cache.
        watch = self._watch
        if watch and watch.is_needed and (watch.has_arguments or not self._is_real):
            self._check_effects(tunable, watch)
        self._note_copies(tunable.name, arrays)
        return seconds

    def _compare(
        self, tunable: AnyTunable, through: Callable[..., Any] | None
    ) -> tuple[float, dict[str, ResultArray]]:
        """A function of its own, so that nothing here holds the result once it has returned."""
        run = self._runs.run(tunable, through=through)
        if self._comparison is None:
            return run.seconds, {}
        if cut := self._want_gradients and run.gradients.cut_from(self._want_gradients):
            raise _wrong(cut)
        if run.returns_an_input and not self._returns_an_input:
            raise _wrong("it returns one of its inputs, where the reference makes a new value")
        try:
            if self._outcome is not None:
                self._ask_the_author(run, self._outcome)
            self._runs.add_inputs_that_it_wrote(self._comparison.want)
            contents = run.contents()
            if mismatch := self._comparison.difference(contents):
                self._judge(tunable.name, self._comparison, snapshot(contents), mismatch)
        except Incomparable as error:
            self.incomparable = str(error)
            raise incomparable(self.incomparable) from None
        except Exception as error:
            if isinstance(error, Disqualified) or is_the_callers(error):
                raise
            raised = f"the check raised {place_of_error(error)}"
            raise _wrong(raised, f"the check raised {describe_error(error)}") from None
        return run.seconds, run.arrays()

    def _compare_second_run(
        self, tunable: AnyTunable, failure: Disqualified
    ) -> tuple[float, dict[str, ResultArray]]:
        assert self._spec.second_run is not None and self._reference is not None
        through = functools.partial(self._spec.second_run, function_of(self._reference))
        try:
            return self._compare(tunable, through)
        except Disqualified as second:
            if second.status != "failed" or second.cause is not None:
                raise
            failure.detail += f". {second.detail.removeprefix('ValueError: ')}"
        raise failure

    def _ask_the_author(self, run: CheckedRun, want: Outcome[Any, *tuple[Any, ...]]) -> None:
        assert self._spec.check is not None
        verdict = self._spec.check(self._request.key, Outcome(run.result, run.inputs), want)
        if verdict is None:
            raise _wrong(_RETURNED_NONE)
        if not verdict:
            raise _wrong("the set's check rejects it", f"the set's check returned {verdict!r}")

    def _judge(self, name: str, comparison: Comparison, got: Contents, mismatch: Mismatch) -> None:
        """Raises `Disqualified`, unless the reference's own rounding explains the mismatch."""
        if mismatch.is_in_values and self._spec.tolerance is None:
            self._allow_for_rounding(comparison)
            if (remaining := comparison.difference(got)) is None:
                return
            certain = comparison.difference(got, is_lenient=True)
            if certain is None or (comparison.has_ties and certain.is_in_values):
                reason = f"{remaining.path} differs, but rounding or a tie may explain that"
                raise Disqualified("unsupported", without_callers_text(reason), Cause.UNDECIDED)
            mismatch = certain
        with contextlib.suppress(Incomparable):
            if self._first_wrong is None:
                self._first_wrong = self._compared_with(got)
            if self._first_wrong.difference(got) is None:
                self.agreeing_wrong.append(name)
        raise _wrong(f"{mismatch.path} {mismatch.problem}", f"{mismatch.path} {mismatch.detail}")

    def _allow_for_rounding(self, comparison: Comparison) -> None:
        """Run the reference on inputs that differ by a rounding step, once for all candidates."""
        request, originals = self._request, self._runs.copies.originals
        assert self._reference is not None
        self._runs.copies.put_back()
        for seed in range(0 if self._is_nudged else NUDGES):
            if (inputs := nudged(originals, request.stream, seed)) is None:
                break
            runs = self._runs.on_other_inputs(inputs)
            try:
                comparison.allow_for(
                    snapshot(runs.run(self._reference, is_reference=True).contents())
                )
            except ReferenceRaised:
                break  # it may need, say, a matrix that is exactly symmetric
            except Disqualified as failure:
                if failure.cause is Cause.CONTEXT_LOST:
                    raise
        self._is_nudged = True

    def _check_effects(self, tunable: AnyTunable, watch: Watch) -> None:
        """It must not change what the reference left alone. A cache of its own settles."""
        assert self._reference is not None
        if watch.changed() is None:
            return
        self._runs.run(self._reference, is_reference=True)
        if (path := watch.changed()) is None:
            self._runs.run(tunable)
            path = watch.changed()
            if path is None or not path.startswith("inputs"):
                return
        raise _wrong(f"it changes {path}, and the reference does not")

    def _note_copies(self, name: str, arrays: dict[str, ResultArray]) -> None:
        orders = []
        for path, array in arrays.items():
            array.note_dropped()
            want = self._want_arrays.get(path)
            is_the_same = want is not None and self._is_real and array.overlaps(want)
            orders.append(None if want is None or is_the_same else array.copy_order(want))
            if orders[-1] is not None and array.library == "numba":
                raise _wrong(f"{path} is not a new array with the reference's strides")
        if any(order is not None for order in orders):
            self._runner.copy_orders[name] = tuple(orders)


def incomparable(what: str) -> Disqualified:
    reason = without_callers_text(f"it cannot be compared with the reference: {what}")
    return Disqualified("unsupported", reason, Cause.INCOMPARABLE)


def _wrong(reason: str, detail: str = "") -> Disqualified:
    return Disqualified("wrong", without_callers_text(reason), detail=detail or reason)
