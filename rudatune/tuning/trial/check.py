"""Each candidate's first run, and whether it agrees with the reference."""

from __future__ import annotations

import contextlib
from typing import Any

import numpy as np

from rudatune.results.request import Request
from rudatune.store.record import Cause
from rudatune.tunable import AnyTunable
from rudatune.tunable_set import Outcome
from rudatune.tuning.trial.compare import (
    TOLERANCES,
    ArrayValue,
    Values,
    difference,
    flatten,
    is_number,
    scalar_tolerance_for,
    snapshot,
)
from rudatune.tuning.trial.copies import Inputs, TrialCopies
from rudatune.tuning.trial.random_inputs import with_random_floats
from rudatune.tuning.trial.runner import Disqualified, Runner, describe_error, is_out_of_memory
from rudatune.values.spans import Span, span_of
from rudatune.values.trees import walk


class Checker:
    """Compares first runs. The first candidate that runs to its end is the reference."""

    def __init__(self, request: Request, runner: Runner, copies: TrialCopies) -> None:
        self._request = request
        self._runner = runner
        self._case = _TestCase(request, runner, copies)
        self._random_case: _TestCase | None = None
        self.reference: str | None = None

    def run(self, tunable: AnyTunable) -> float:
        """How long its first run took. Raises `Disqualified` if it fails, refuses or is wrong."""
        if self.reference is None:
            seconds = self._case.run_reference(tunable)
            if self._case.proves_nothing:
                self._random_case = self._make_random_case(tunable)
            self.reference = tunable.name
            return seconds
        seconds = self._case.check(tunable)
        if self._random_case is not None:
            try:
                with np.errstate(all="ignore"):
                    self._random_case.check(tunable)
            except Disqualified as failure:
                if failure.status != "unsupported":  # it may refuse values that no caller has
                    failure.reason += " (on random inputs)"
                    raise
        return seconds

    def _make_random_case(self, reference: AnyTunable) -> _TestCase | None:
        request = self._request
        for positive in (False, True):  # a logarithm or a root may need the second
            inputs = with_random_floats(
                self._case.copies.originals,
                request.stream,
                request.settings.seed,
                positive=positive,
            )
            if inputs is None:
                return None
            copies = TrialCopies(inputs, request.spec.read_only, request.stream)
            case = _TestCase(request, self._runner, copies)
            try:
                with np.errstate(all="ignore"):
                    case.run_reference(reference)
            except Disqualified as failure:
                if failure.cause is Cause.CONTEXT_LOST:
                    raise
                continue
            if not case.proves_nothing:
                return case
        return None


class _TestCase:
    """One set of inputs, and the reference's answer to them."""

    def __init__(self, request: Request, runner: Runner, copies: TrialCopies) -> None:
        self._spec, self._key, self._stream = request.spec, request.key, request.stream
        self._runner = runner
        self.copies = copies
        self.proves_nothing = False
        self._want: Any = None  # an Outcome for the author's check, else Values
        self._scalar_tolerance = 0.0
        self._results: list[Span] = []  # like the arrays that a candidate will allocate

    def run_reference(self, reference: AnyTunable) -> float:
        result, inputs, seconds = self._run(reference)
        if not self._spec.checked:
            return seconds
        spans = (span_of(value) for _, value, _ in walk(result, "result"))
        self._results = [span for span in spans if span and not self.copies.holds(span)]
        if self._spec.check is not None:
            # Copied, since the next run overwrites these inputs, and perhaps the result.
            shared = [position + 1 for position in self._spec.read_only]
            kept = TrialCopies((result, *inputs), shared, self._stream).fresh()
            self._want = Outcome(kept[0], kept[1:])
            return seconds
        values = self._values(result, inputs)
        before = flatten(self.copies.originals, "inputs", self._stream)
        self._scalar_tolerance = scalar_tolerance_for(before)
        self.proves_nothing = self._is_uninformative(values, before)
        self._want = snapshot(values)
        return seconds

    def check(self, tunable: AnyTunable) -> float:
        result, inputs, seconds = self._run(tunable)
        if self._spec.checked and (problem := self._judge(result, inputs)):
            raise Disqualified("wrong", problem)
        return seconds

    def _run(self, tunable: AnyTunable) -> tuple[Any, Inputs, float]:
        outcome = self._runner.first_run(tunable, self.copies, self._poison_free_memory)
        if self._spec.checked and (stray := self.copies.stray_write()):
            raise Disqualified("wrong", stray)
        return outcome

    def _judge(self, result: Any, inputs: Inputs) -> str | None:
        check = self._spec.check
        try:
            if check is None:
                got = self._values(result, inputs)
                return difference(got, self._want, self._spec.tolerance, self._scalar_tolerance)
            verdict = check(self._key, Outcome(result, inputs), self._want)
            return None if verdict else f"the set's check returned {verdict!r}"
        except Exception as error:
            if is_out_of_memory(error):
                raise
            return f"the check raised {describe_error(error)}"

    def _values(self, result: Any, inputs: Inputs) -> Values:
        values = flatten(result, "result", self._stream)
        for position, argument in enumerate(inputs):
            if position not in self._spec.read_only and position not in self._spec.scratch:
                values |= flatten(argument, f"inputs[{position}]", self._stream)
        return values

    def _is_uninformative(self, after: Values, before: Values) -> bool:
        """Whether a candidate that computes nothing could give the same answer."""
        written = {
            path
            for path, value in after.items()
            if path in before and difference({path: value}, {path: before[path]}, 0, 0)
        }
        read = [
            value
            for path, value in before.items()
            if isinstance(value, ArrayValue)
            and value.dtype_name in TOLERANCES
            and path not in written
        ]
        if read and all(value.is_blank() for value in read):
            return True  # a warm-up on zeros, whatever it gives
        for path, value in after.items():
            if path in before and path not in written:
                continue
            if isinstance(value, ArrayValue):
                is_an_input = path not in before and value.span and self.copies.holds(value.span)
                if not is_an_input and not value.is_blank():
                    return False
            elif is_number(value) and value == value and value != 0:
                return False
        return True

    def _poison_free_memory(self) -> None:
        """Fill with NaN the memory that the allocator will hand out next.

        It may hold an earlier candidate's right answer, and would hide one left unwritten.
        """
        taken = []
        with contextlib.suppress(MemoryError):
            for span in self._results:
                size, adapter = span.high - span.low, span.adapter
                # Allocators keep several small blocks at hand, and few large ones.
                for _ in range(0 if size == 0 else 16 if size < 1 << 16 else 2):
                    taken.append(adapter.allocate(span.array, size, self._stream))
                    memory = adapter.memory(span.array, self._stream)
                    memory.fill(adapter.address(taken[-1]), 0xFF, size)
