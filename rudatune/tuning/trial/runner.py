"""Running candidates on trial copies: first runs, timed samples, and what an error means."""

from __future__ import annotations

import functools
import gc
import operator
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any, TypeVar

from rudatune.devices.device import Stopwatch
from rudatune.errors import Unsupported
from rudatune.interrupts import is_from_a_signal_handler
from rudatune.results.request import Request
from rudatune.store.record import Cause
from rudatune.tunable import AnyTunable, function_of
from rudatune.tuning.effects.generators import SharedGenerators
from rudatune.tuning.progress import Monitor
from rudatune.tuning.trial.copies import Inputs, TrialCopies
from rudatune.tuning.trial.failures import (
    Disqualified,
    ReferenceRaised,
    describe_error,
    is_out_of_memory,
    place_of_error,
    written_words,
)
from rudatune.tuning.trial.rotation import Rotation
from rudatune.values.result_copies import CopyOrders, run_and_copy

T = TypeVar("T")
Function = Callable[..., Any]

FIRST_RUN_EXPECTED_SECONDS = 0.5
DISTURBING_SHARE = 0.1
LONGEST_SAMPLE_SECONDS = 0.05  # with the copies, which may take far longer than the calls
WARM_UP_SECONDS, WARM_UP_CALLS = 0.002, 3
_MAX_RETAKES = 3


class Runner:
    """Calls the author's code for one tuning or check, and turns its errors into `Disqualified`."""

    def __init__(
        self, stopwatch: Stopwatch, monitor: Monitor, request: Request, generators: SharedGenerators
    ) -> None:
        self.stopwatch, self.monitor, self._spec = stopwatch, monitor, request.spec
        self._key = request.key
        self.copy_orders: dict[str, CopyOrders] = {}  # of those whose results have to be copied
        self.around_timed_calls: Callable[[TrialCopies, Function], Function] | None = None
        self._has_run = False
        self._generators = generators
        self._draws = False  # from a global generator, in some candidate's first run
        self._is_asynchronous = False  # some candidate returns before its result is computed
        self._calls: dict[str, int] = {}  # per sample
        self._longest: dict[str, float] = {}  # on the wall clock
        self._sampled = self._waited = 0.0

    @property
    def was_disturbed(self) -> bool:
        """Whether the process had to wait for a core while it took its samples."""
        return self._waited > DISTURBING_SHARE * self._sampled

    def prepare(self, job: Callable[[], object]) -> Disqualified | None:
        try:
            with self.monitor.in_authors_code(FIRST_RUN_EXPECTED_SECONDS):
                self._twice_if_short_of_memory(lambda: self._guard(operator.call, job))
        except Disqualified as failure:
            return failure.without_traceback()
        return None

    def first_run(
        self,
        tunable: AnyTunable,
        copies: TrialCopies,
        around: Callable[[Function], Function],
        is_reference: bool = False,
    ) -> tuple[Any, Inputs, float]:
        """An untimed run of `around(fn)` on fresh copies: its result, its inputs, and its time.

        Raises `Disqualified`; or `ReferenceRaised`, if the error is the answer to the call.
        """
        spec = self._spec
        is_answer = is_reference and spec.checked and not spec.reference_may_fail

        def attempt() -> tuple[Any, Inputs, float]:
            inputs = copies.fresh()
            if self._draws or spec.check or tunable.prepare:  # those may draw too
                self._generators.rewind()
            self._reset_outside()
            with self.monitor.in_authors_code(FIRST_RUN_EXPECTED_SECONDS):
                fn = around(self._guard(function_of, tunable))
                call = functools.partial(self._run_to_the_end, fn, *inputs)
                result, seconds = self._guard(self.stopwatch.run, call, is_answer)
            self._draws |= self._generators.rewind()
            return result, inputs, seconds

        self._has_run, started = True, time.monotonic()
        try:
            outcome = self._twice_if_short_of_memory(attempt)
        except Disqualified as failure:
            if failure.cause is not Cause.CONTEXT_LOST:
                copies.fresh()  # it may have written or drawn anything before it raised
                self._draws |= self._generators.rewind()
            raise
        finally:
            self.monitor.heartbeat()
        self._longest[tunable.name] = time.monotonic() - started
        copies.note_writes()
        return outcome

    def sample(self, tunable: AnyTunable, copies: TrialCopies | Rotation) -> float:
        """The time of one call. A sample during which another tuning ran is taken again."""
        for _ in range(_MAX_RETAKES):
            interruptions = self.monitor.interruptions
            started, waited = time.monotonic(), self.stopwatch.seconds_waited()
            try:
                with self.monitor.in_authors_code(1 + 5 * self._longest[tunable.name]):
                    seconds = self._twice_if_short_of_memory(
                        functools.partial(self._time_calls, tunable, copies)
                    )
            finally:
                self.monitor.heartbeat()
            self._sampled += time.monotonic() - started
            self._waited += self.stopwatch.seconds_waited() - waited
            if self.monitor.interruptions == interruptions:
                break
        extra = self._spec.extra_seconds
        return seconds + extra(self._key, tunable.name) if extra else seconds

    def _time_calls(self, tunable: AnyTunable, copies: TrialCopies | Rotation) -> float:
        """Short calls are repeated, but timed one by one, so that each starts from a reset."""
        fn, times = function_of(tunable), list[float]()
        if orders := self.copy_orders.get(tunable.name):
            fn = functools.partial(run_and_copy, fn, orders)
        fn = fn if self._spec.trial_run is None else functools.partial(self._spec.trial_run, fn)
        fn = functools.partial(self._run_to_the_end, fn) if self._is_asynchronous else fn
        call, around, started = None, self.around_timed_calls, time.monotonic()
        while len(times) < self._calls.get(tunable.name, 2) or not times:
            if call is None or copies.is_changed_by_runs:
                inputs = copies.again()
                call = functools.partial(around(copies.current, fn) if around else fn, *inputs)
            if self._draws:
                self._generators.rewind()
            self._reset_outside()
            times.append(self._guard(self.stopwatch.time, call))
            if len(times) <= 2:
                self._calls[tunable.name] = self._calls_per_sample(min(times))
            if time.monotonic() - started > LONGEST_SAMPLE_SECONDS:
                break
        # The middle half leaves out outliers, and its mean is finer than one tick of the clock.
        quarter = len(times) // 4
        return statistics.fmean(sorted(times)[quarter : -quarter or (len(times) + 1) // 2])

    def _calls_per_sample(self, seconds: float) -> int:
        """An array library's kernels take a few calls to recover from another candidate's run.

        In a model its other operations keep them warm.
        """
        warms_up = self._spec.threads is not None and seconds < WARM_UP_SECONDS
        return max(self.stopwatch.calls_per_sample(seconds), WARM_UP_CALLS * warms_up)

    def finish(self) -> None:
        if self._has_run:
            self._reset_outside()

    def _run_to_the_end(self, fn: Function, *inputs: Any) -> Any:
        """JAX returns its arrays at once, and computes them later."""
        result = fn(*inputs)
        if "jax" in sys.modules:
            from rudatune.values.kinds.jax_values import wait_for

            self._is_asynchronous |= wait_for(result)
        return result

    def _reset_outside(self) -> None:
        if self._spec.reset is not None:
            self._spec.reset()

    def _guard(self, action: Callable[[Any], T], argument: Any, is_answer: bool = False) -> T:
        """Turns the error of a candidate's own code into a `Disqualified`."""
        verdict: tuple[Any, ...]
        try:
            return action(argument)
        except Unsupported as refusal:
            verdict = "unsupported", written_words(refusal), None, str(refusal)
        except Exception as error:
            if is_from_a_signal_handler(error):
                raise
            cause = Cause.MEMORY if is_out_of_memory(error) else None
            verdict = "failed", place_of_error(error), cause, describe_error(error)
            if lost := self.stopwatch.why_lost():
                verdict = "failed", f"lost the device: {lost}", Cause.CONTEXT_LOST
            elif is_answer and cause is None:
                raise ReferenceRaised(error) from None
        raise Disqualified(*verdict)  # outside the handler, so that the error's frames are freed

    def _twice_if_short_of_memory(self, attempt: Callable[[], T]) -> T:
        try:
            return attempt()
        except Disqualified as failure:
            if failure.cause is not Cause.MEMORY:
                raise
        gc.collect()
        return attempt()
