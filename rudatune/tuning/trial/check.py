"""Each candidate's checked runs, and whether they agree with the reference's."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np

from rudatune.results.request import Request
from rudatune.store.record import Cause
from rudatune.tunable import AnyTunable, function_of
from rudatune.tunable_set import Outcome
from rudatune.tuning.trial.compare import Comparison
from rudatune.tuning.trial.copies import Inputs, TrialCopies
from rudatune.tuning.trial.evidence import Evidence
from rudatune.tuning.trial.failures import Disqualified, describe_error, is_the_callers
from rudatune.tuning.trial.random_inputs import with_random_floats
from rudatune.tuning.trial.runner import Runner
from rudatune.values.contents import Contents, contents_of, snapshot
from rudatune.values.kind import Incomparable
from rudatune.values.spans import Span, span_of
from rudatune.values.trees import TooLarge, Tree, outer_parts, walk

_Answer = Comparison | Outcome[Any, *tuple[Any, ...]]  # the latter is for the author's check

_RETURNED_NONE = (
    "the set's check returned None: it must return True if `got` is right, and False if not"
)


class Checker:
    """Compares checked runs. The first candidate that runs to its end is the reference."""

    def __init__(self, request: Request, runner: Runner, copies: TrialCopies) -> None:
        self._request, self._runner = request, runner
        self.case = TestCase(request, runner, copies)
        self._random_case: TestCase | None = None
        self.reference: str | None = None

    def run(self, tunable: AnyTunable) -> float:
        """How long the run took. Raises `Disqualified` if it fails, refuses or is wrong."""
        if self.reference is None:
            seconds = self.case.run_reference(tunable)
            if self.case.proves_nothing and self._request.spec.check is None:
                self._random_case = self._make_random_case(tunable)
            self.reference = tunable.name
            return seconds
        seconds = self.case.check(tunable)
        if self._random_case is not None:
            try:
                with np.errstate(all="ignore"):
                    self._random_case.check(tunable)
            except Disqualified as failure:
                if failure.status != "unsupported":  # it may refuse values that no caller has
                    failure.reason += " (on random inputs)"
                    raise
        return seconds

    def _make_random_case(self, reference: AnyTunable) -> TestCase | None:
        request, originals = self._request, self.case.copies.originals
        if (inputs := with_random_floats(originals, request.stream, request.settings.seed)) is None:
            return None
        copies = TrialCopies(inputs, request.spec.read_only, request.stream)
        case = TestCase(request, self._runner, copies)
        try:
            with np.errstate(all="ignore"):
                case.run_reference(reference)
        except Disqualified as failure:
            if failure.cause is Cause.CONTEXT_LOST:
                raise
            return None
        return None if case.proves_nothing else case


class TestCase:
    """One set of inputs, and the reference's answer to them."""

    def __init__(self, request: Request, runner: Runner, copies: TrialCopies) -> None:
        self._spec, self._key, self._stream = request.spec, request.key, request.stream
        self._runner, self.copies = runner, copies
        self.proves_nothing = False
        self.non_finite_inputs: list[str] = []
        self.blank_inputs: list[str] = []
        self.incomparable: str | None = None  # the part of the answer that cannot be compared
        self.agreeing_wrong: list[str] = []  # the first wrong candidate, and those that match it
        self._want: _Answer | None = None
        self._first_wrong: _Answer | None = None
        self._before: Contents | None = None
        self._gradient_targets: dict[str, set[int]] = {}
        self._results: list[Span] = []  # like the arrays that a candidate will allocate

    def run_reference(self, reference: AnyTunable) -> float:
        result, inputs, seconds = self._run(reference)
        self._reference_fn = function_of(reference)
        try:
            if self._spec.checked:
                self._keep_answer(result, inputs)
        except (Incomparable, TooLarge) as error:
            self.incomparable = str(error)
        return seconds

    def check(self, tunable: AnyTunable) -> float:
        result, inputs, seconds = self._run(tunable)
        if self._want is None:
            return seconds
        problem = self._difference(self._want, result, inputs)
        if problem and self._spec.second_run and self._spec.check is None:
            inputs = self.copies.fresh()
            self._runner.finish()  # which calls the set's reset
            both = self._reference_fn, function_of(tunable)
            run = functools.partial(self._spec.second_run, *both, *inputs)
            try:
                result, _ = self._runner.stopwatch.run(run)
            except Exception as error:
                if is_the_callers(error):
                    raise
                raise Disqualified("wrong", f"{problem}: {error}") from None
            problem = self._difference(self._want, result, inputs)
        if problem:
            self._compare_with_the_wrong(tunable.name, result, inputs)
        if problem := problem or self._cut_graph(result, inputs):
            raise Disqualified("wrong", problem)
        return seconds

    def _keep_answer(self, result: Any, inputs: Inputs) -> None:
        spans = (span_of(node.value) for node in walk(result, "result", outer_parts))
        self._results = [span for span in spans if span and not self.copies.holds(span)]
        self._gradient_targets = _gradient_targets(result, inputs)
        after = self._contents(result, inputs)
        if self._spec.check is None:
            for path, value in after.items():
                if isinstance(value, Incomparable):
                    raise Incomparable(f"{path} is {value}")
        if self.copies.backups:  # the next lines put the inputs back
            after = snapshot(after)
        self._want = self._answer(result, inputs, after)
        evidence = Evidence(self._inputs_before(), after)
        self.proves_nothing = evidence.proves_nothing(self.copies.holds)
        self.non_finite_inputs = evidence.non_finite_inputs()
        self.blank_inputs = evidence.blank_inputs() if self.proves_nothing else []

    def _answer(self, result: Any, inputs: Inputs, contents: Contents) -> _Answer:
        """Copied, since the next run overwrites these inputs, and perhaps the result."""
        if self._spec.check is None:
            kept = snapshot(contents)
            return Comparison(kept, self._inputs_before(), self._spec.tolerance)
        shared = [position + 1 for position in self._spec.read_only]
        copies = TrialCopies((result, *inputs), shared, self._stream).fresh()
        return Outcome(copies[0], copies[1:])

    def _inputs_before(self) -> Contents:
        if self._before is None:
            self.copies.put_back()
            self._before = contents_of(
                self.copies.originals, "inputs", self._stream, self.copies.tree.nodes.keys()
            )
        return self._before

    def _run(self, tunable: AnyTunable) -> tuple[Any, Inputs, float]:
        outcome = self._runner.first_run(tunable, self.copies, self._poison_free_memory)
        if self._spec.checked and (stray := self.copies.stray_write()):
            raise Disqualified("wrong", stray)
        return outcome

    def _difference(self, want: _Answer, result: Any, inputs: Inputs) -> str | None:
        try:
            if isinstance(want, Comparison):
                return want.difference(self._contents(result, inputs))
            assert self._spec.check is not None
            verdict = self._spec.check(self._key, Outcome(result, inputs), want)
            if verdict is None:
                return _RETURNED_NONE
            return None if verdict else f"the set's check returned {verdict!r}"
        except Incomparable as error:
            self.incomparable = str(error)
        except Exception as error:
            if is_the_callers(error):
                raise
            return f"the check raised {describe_error(error)}"
        raise incomparable(self.incomparable)

    def _compare_with_the_wrong(self, name: str, result: Any, inputs: Inputs) -> None:
        with contextlib.suppress(TooLarge, Disqualified):
            if self._first_wrong is None:
                self._first_wrong = self._answer(result, inputs, self._contents(result, inputs))
            elif self._difference(self._first_wrong, result, inputs):
                return
            self.agreeing_wrong.append(name)

    def _cut_graph(self, result: Any, inputs: Inputs) -> str | None:
        got = _gradient_targets(result, inputs) if self._gradient_targets else {}
        for path, targets in self._gradient_targets.items():
            if path not in got:
                return f"{path} does not require gradients: it cuts the autograd graph"
            lost = targets - got[path]
            if names := lost and ", ".join(_paths_of(lost, self.copies.tree)):
                return f"{path} passes no gradient to {names}: it cuts the autograd graph"
        return None

    def _contents(self, result: Any, inputs: Inputs) -> Contents:
        known = self.copies.tree.nodes.keys()
        contents = contents_of(result, "result", self._stream, known)
        for position, argument in enumerate(inputs):
            if position not in self._spec.read_only and position not in self._spec.scratch:
                contents |= contents_of(argument, f"inputs[{position}]", self._stream, known)
        return contents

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


def incomparable(what: str) -> Disqualified:
    reason = f"it cannot be compared with the reference: {what}"
    return Disqualified("unsupported", reason, Cause.INCOMPARABLE)


def _paths_of(ids: set[int], tree: Tree) -> Iterator[str]:
    """Of the inputs, and their modules' parameters. Any other leaf may be a candidate's own."""
    for path, value, _, _ in tree.nodes.values():
        is_module = isinstance(value, sys.modules["torch"].nn.Module)
        named = [(f".{name}", each) for name, each in value.named_parameters()] if is_module else []
        yield from (path + label for label, each in [("", value), *named] if id(each) in ids)


def _gradient_targets(result: Any, inputs: Inputs) -> dict[str, set[int]]:
    """For each tensor that has an autograd graph: the ids of the leaves that it reaches."""
    if (torch := sys.modules.get("torch")) is None:
        return {}
    from rudatune.values.kinds.tensors import gradient_targets

    nodes = [*walk(result, "result", outer_parts), *walk(inputs, "inputs", outer_parts)]
    tensors = {node.path: node.value for node in nodes if isinstance(node.value, torch.Tensor)}
    return {path: gradient_targets(each) for path, each in tensors.items() if each.requires_grad}
