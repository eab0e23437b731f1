"""What the miss path has decided for one kind of call, and running a call that way."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import attrs

from rudatune.errors import TuningError, Unsupported
from rudatune.tunable import function_of
from rudatune.tunable_set import SetSpec
from rudatune.tuner.schedule import Countdown
from rudatune.values.result_copies import CopyOrders, run_and_copy
from rudatune.values.signature.atoms import read
from rudatune.values.signature.constants import Places, still_constant

Function = Callable[..., Any]
Inputs = tuple[Any, ...]

MISS: Any = object()  # what a hit gives in place of a result, if the call is for the miss path


class CallTiming(Protocol):
    """How the mode `adaptive` times calls."""

    def needs_review(self) -> bool: ...

    def run(self, name: str, fn: Function, inputs: Inputs, stream: object) -> Any: ...


@attrs.frozen(eq=False, kw_only=True)
class Answer:
    """The candidates that answer a call. Each runs only if those before it refuse."""

    names: tuple[str, ...]
    copy_orders: CopyOrders = ()  # for the first one's result
    waiting: tuple[str, ...] = ()  # better ones, which have yet to pass on this signature
    has_passed: bool = False  # the first one answers because it has
    is_kept: bool = True  # it also answers later calls
    countdown: Countdown | None = None  # of those
    is_by_signature: bool = False  # it answers only those of the same signature
    free_places: frozenset[int] = frozenset()  # and among its atoms, these may differ
    constant: Places = ()  # and only while these arrays hold one value throughout
    is_prediction: bool = False  # it is dropped whenever any key of this tuner gets a new result
    is_traceable: bool = True  # `torch.compile` may build it into a graph
    timing: CallTiming | None = None


class Caller:
    """Runs calls as an `Answer` says. It holds the set's contents, but not the set."""

    def __init__(self, spec: SetSpec, answer: Answer, label: str, captured: Sequence[Any]) -> None:
        self.answer, self._spec, self._captured = answer, spec, captured
        self.runners_up = RunnersUp(spec, answer.names, label)
        first = spec.find(answer.names[0])
        assert first is not None
        try:
            self.fn = function_of(first)
        except Unsupported:  # from a space's `make`: it will refuse again when it is called
            self.fn = first.fn
        if answer.copy_orders:
            self.fn = functools.partial(run_and_copy, self.fn, answer.copy_orders)

    @property
    def is_plain(self) -> bool:
        """Whether a later call needs nothing but `fn` and the countdown."""
        return not self.answer.constant and self.answer.timing is None

    def hit(self, inputs: Inputs, stream: object) -> Any:
        """A later call's result, or `MISS`."""
        answer = self.answer
        if answer.countdown is not None:
            answer.countdown.left -= 1
            if answer.countdown.left < 0 and not answer.countdown.is_put_off():
                return MISS
        if answer.timing is not None and answer.timing.needs_review():
            return MISS
        if answer.constant:
            arrays = read([*inputs, *(get() for get in self._captured)])[1]
            if not still_constant(answer.constant, arrays, None):
                return MISS
        return self.run(inputs, stream)

    def run(self, inputs: Inputs, stream: object) -> Any:
        timing, name = self.answer.timing, self.answer.names[0]
        try:
            return timing.run(name, self.fn, inputs, stream) if timing else self.fn(*inputs)
        except Unsupported as refusal:
            reason = str(refusal)
        return self.runners_up.run(inputs, reason, timing, stream)


class RunnersUp:
    """Those that answer if the first of `names` refuses."""

    def __init__(self, spec: SetSpec, names: tuple[str, ...], label: str) -> None:
        self._spec, self._names, self._label = spec, names, label

    def run(
        self, inputs: Inputs, reason: str, timing: CallTiming | None = None, stream: object = None
    ) -> Any:
        reasons = {self._names[0]: reason}
        for tunable in filter(None, map(self._spec.find, self._names[1:])):
            try:
                if timing is not None:
                    return timing.run(tunable.name, tunable.fn, inputs, stream)
                return tunable.fn(*inputs)
            except Unsupported as refusal:
                reasons[tunable.name] = str(refusal)
        raise TuningError(f"every candidate of {self._label}:", reasons)
