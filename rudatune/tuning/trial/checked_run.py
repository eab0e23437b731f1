"""Running a candidate on fresh copies, and reading all that it left behind."""

from __future__ import annotations

import contextlib
import copy
import functools
import sys
from collections.abc import Callable, Collection
from typing import TYPE_CHECKING, Any

import attrs

from rudatune.results.request import Request
from rudatune.store.key_format import without_callers_text
from rudatune.tunable import AnyTunable
from rudatune.tuning.trial.copies import Inputs, TrialCopies
from rudatune.tuning.trial.failures import Disqualified
from rudatune.tuning.trial.runner import Runner
from rudatune.values.contents import Contents, contents_of, snapshot
from rudatune.values.registry import kind_of
from rudatune.values.result_copies import ResultArray, arrays_of
from rudatune.values.spans import Span, span_of
from rudatune.values.trees import outer_parts, walk

if TYPE_CHECKING:
    from rudatune.tuning.trial.gradients import Backward

_OWN: Any = object()


@attrs.frozen(eq=False, kw_only=True)
class CheckedRun:
    """What one run returned, and the inputs as it left them."""

    result: Any
    inputs: Inputs
    gradients: Any  # `Gradients`, if any tensor needs them
    seconds: float
    is_an_input: Callable[[Span], bool]
    compared: Collection[int]  # the positions of the inputs that it may have written
    has_own_check: bool
    known: Collection[int]  # the ids of objects that all runs share
    stream: int | None

    def contents(self) -> Contents:
        """For the built-in comparison. Beside an author's check, that has only the gradients."""
        found: Contents = {}
        if not self.has_own_check:
            found = contents_of(self.result, "result", self.stream, self.known)
            for at in self.compared:
                found |= contents_of(self.inputs[at], f"inputs[{at}]", self.stream, self.known)
        for path, gradient in self.gradients.values.items() if self.gradients else ():
            found |= contents_of(gradient, f"the gradient of {path}", self.stream)
        return found

    def arrays(self) -> dict[str, ResultArray]:
        return arrays_of(self.result, self.inputs, self.is_an_input)

    @property
    def returns_an_input(self) -> bool:
        """Of a type that can be changed. An array is left to `arrays`, since it can be copied."""
        kind = kind_of(self.result)
        is_mutable = kind is not None and not kind.is_array and kind.is_mutable(self.result)
        return is_mutable and any(self.result is each for each in self.inputs)


class CheckedRuns:
    """Runs on one set of inputs, with a backward pass where some tensor needs gradients."""

    def __init__(
        self, request: Request, runner: Runner, copies: TrialCopies, *, only_to_time: bool = False
    ) -> None:
        self._is_checked = request.spec.checked and not only_to_time
        self._spec, self._stream = request.spec, request.stream
        self._runner, self.copies = runner, copies
        self._compared: set[int] = set()  # of the positions, those that some run may have written
        self._result_sizes: list[tuple[Any, Any, int]] = []
        self.backward = self._find_backward()
        if self.backward is not None and request.spec.times_backward:
            runner.around_timed_calls = functools.partial(_both_passes, self.backward)

    def on_other_inputs(self, inputs: Inputs) -> CheckedRuns:
        """The same paths are compared."""
        other = copy.copy(self)
        other.copies = TrialCopies(inputs, self._spec.read_only, self._stream)
        other._compared, other.backward = set(self._compared), other._find_backward()
        return other

    def run(
        self, tunable: AnyTunable, *, is_reference: bool = False, through: Any = _OWN
    ) -> CheckedRun:
        """`through` takes the place of the set's `trial_run`. Raises as `Runner.first_run` does."""
        through = self._spec.trial_run if through is _OWN else through
        backward, copies = self.backward, self.copies

        def around(fn: Callable[..., Any]) -> Callable[..., Any]:
            self._poison_free_memory()
            fn = fn if through is None else functools.partial(through, fn)
            return fn if backward is None else _both_passes(backward, copies, fn)

        result, inputs, seconds = self._runner.first_run(tunable, copies, around, is_reference)
        if self._is_checked and (stray := copies.stray_write()):
            raise Disqualified("wrong", without_callers_text(stray), detail=stray)
        result, gradients = (result, None) if backward is None else result
        written = (at for at, each in enumerate(copies.originals) if copies.is_written(each))
        self._compared.update(filter(self._is_compared, written))
        return self._describe(result, inputs, gradients, seconds, copies.holds)

    def of_real_run(self, result: Any, inputs: Inputs) -> CheckedRun:
        """`inputs` are the caller's, which held what the copies do before that run."""
        self._compared.update(filter(self._is_compared, range(len(inputs))))
        nodes = walk(inputs, "inputs", outer_parts)
        spans = [span for node in nodes if (span := span_of(node.value))]

        def is_an_input(span: Span) -> bool:
            return any(each.low <= span.low < each.high for each in spans)

        return self._describe(result, inputs, None, 0.0, is_an_input)

    def inputs_before(self) -> Contents:
        known = self.copies.tree.nodes.keys()
        self.copies.put_back()
        contents = contents_of(self.copies.originals, "inputs", self._stream, known)
        return snapshot(contents) if self.copies.backups else contents

    def add_inputs_that_it_wrote(self, want: Contents) -> None:
        """An array that the reference left alone is read only once some candidate writes to it."""
        for at in () if self._spec.check else self._compared:
            if (path := f"inputs[{at}]") not in want and span_of(self.copies.originals[at]):
                want |= contents_of(self.copies.originals[at], path, self._stream)

    def poison_memory_like(self, run: CheckedRun) -> None:
        """From now on, fill with NaN the memory that the allocator will hand out for such results.

        It may hold an earlier candidate's right answer, and would hide one left unwritten.
        """
        for node in walk(run.result, "result", outer_parts):
            if (span := span_of(node.value)) and span.low < span.high and not run.is_an_input(span):
                like = span.adapter.allocate(span.array, 1, self._stream)
                self._result_sizes.append((span.adapter, like, span.high - span.low))

    def _poison_free_memory(self) -> None:
        taken = []
        with contextlib.suppress(MemoryError):
            for adapter, like, size in self._result_sizes:
                memory = adapter.memory(like, self._stream)
                # Allocators keep several small blocks at hand, and few large ones.
                for _ in range(16 if size < 1 << 10 else 8 if size < 1 << 16 else 2):
                    taken.append(adapter.allocate(like, size, self._stream))
                    memory.fill(adapter.address(taken[-1]), 0xFF, size)

    def _is_compared(self, position: int) -> bool:
        is_exempt = position in self._spec.read_only or position in self._spec.scratch
        return not (is_exempt or isinstance(self.copies.originals[position], int | float | str))

    def _describe(
        self, result: Any, inputs: Inputs, gradients: Any, seconds: float, is_an_input: Any
    ) -> CheckedRun:
        return CheckedRun(
            result=result,
            inputs=inputs,
            gradients=gradients,
            seconds=seconds,
            is_an_input=is_an_input,
            compared=sorted(self._compared),
            has_own_check=self._spec.check is not None,
            known=self.copies.tree.nodes.keys(),
            stream=self._stream,
        )

    def _find_backward(self) -> Backward | None:
        torch, spec = sys.modules.get("torch"), self._spec
        if torch is None or not (
            spec.times_backward or (self._is_checked and torch.is_grad_enabled())
        ):
            return None
        from rudatune.tuning.trial.gradients import Backward, tensors_needing_gradients

        targets = tensors_needing_gradients(spec.reference.fn, self.copies.originals)
        return Backward(targets) if targets else None


def _both_passes(
    backward: Backward, copies: TrialCopies, fn: Callable[..., Any]
) -> Callable[..., Any]:
    return functools.partial(backward.run, copies.tree.latest, fn)
