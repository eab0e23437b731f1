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

from rudatune.decision import Status
from rudatune.devices.device import Stopwatch
from rudatune.errors import Unsupported
from rudatune.interrupts import is_from_a_signal_handler
from rudatune.store.record import Cause
from rudatune.tunable import AnyTunable, function_of
from rudatune.tunable_set import SetSpec
from rudatune.tuning.progress import Monitor
from rudatune.tuning.trial.copies import Inputs, TrialCopies
from rudatune.tuning.trial.failures import (
    Disqualified,
    describe_error,
    is_out_of_memory,
)
from rudatune.tuning.trial.global_state import RandomState
from rudatune.tuning.trial.rotation import Rotation

T = TypeVar("T")

FIRST_RUN_EXPECTED_SECONDS = 0.5
_MAX_RETAKES = 3


class Runner:
    """Calls the author's code for one tuning, and turns its errors into `Disqualified`."""

    def __init__(self, stopwatch: Stopwatch, monitor: Monitor, spec: SetSpec) -> None:
        self.stopwatch, self.monitor, self._spec = stopwatch, monitor, spec
        self._has_run = False
        self._random_state = RandomState()
        self._draws = False  # from a global generator, in some candidate's first run
        self._is_asynchronous = False  # some candidate returns before its result is computed
        self._calls: dict[str, int] = {}  # per sample
        self._longest: dict[str, float] = {}  # on the wall clock

    def prepare(self, job: Callable[[], object]) -> Disqualified | None:
        try:
            with self.monitor.in_authors_code(FIRST_RUN_EXPECTED_SECONDS):
                self._twice_if_short_of_memory(lambda: self._guard(operator.call, job))
        except Disqualified as failure:  # made anew: its traceback would keep the inputs alive
            return Disqualified(failure.status, failure.reason, failure.cause)
        return None

    def first_run(
        self, tunable: AnyTunable, copies: TrialCopies, before: Callable[[], None]
    ) -> tuple[Any, Inputs, float]:
        """An untimed run on fresh copies: its result, its inputs, and how long it took."""

        def attempt() -> tuple[Any, Inputs, float]:
            inputs = copies.fresh()
            if self._draws or self._spec.check or tunable.prepare:  # those may draw too
                self._random_state.restore()
            self._reset_outside()
            before()
            with self.monitor.in_authors_code(FIRST_RUN_EXPECTED_SECONDS):
                fn = self._guard(self._function_of, tunable)
                call = functools.partial(self._run_to_the_end, fn, *inputs)
                result, seconds = self._guard(self.stopwatch.run, call)
            self._draws |= self._random_state.restore()
            return result, inputs, seconds

        self._has_run, started = True, time.monotonic()
        try:
            outcome = self._twice_if_short_of_memory(attempt)
        except Disqualified as failure:
            if failure.cause is not Cause.CONTEXT_LOST:
                copies.fresh()  # it may have written or drawn anything before it raised
                self._draws |= self._random_state.restore()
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
            try:
                with self.monitor.in_authors_code(1 + 5 * self._longest[tunable.name]):
                    seconds = self._twice_if_short_of_memory(
                        functools.partial(self._time_calls, tunable, copies)
                    )
            finally:
                self.monitor.heartbeat()
            if self.monitor.interruptions == interruptions:
                break
        return seconds

    def _time_calls(self, tunable: AnyTunable, copies: TrialCopies | Rotation) -> float:
        """Short calls are repeated, but timed one by one, so that each starts from a reset."""
        fn, times = self._function_of(tunable), list[float]()
        fn = functools.partial(self._run_to_the_end, fn) if self._is_asynchronous else fn
        call = None
        while len(times) < self._calls.get(tunable.name, 2) or not times:
            if call is None or copies.is_changed_by_runs:
                call = functools.partial(fn, *copies.again())
            if self._draws:
                self._random_state.restore()
            self._reset_outside()
            times.append(self._guard(self.stopwatch.time, call))
            if len(times) <= 2:
                self._calls[tunable.name] = self.stopwatch.calls_per_sample(min(times))
        # The middle half leaves out outliers, and its mean is finer than one tick of the clock.
        quarter = len(times) // 4
        return statistics.fmean(sorted(times)[quarter : -quarter or (len(times) + 1) // 2])

    def finish(self) -> None:
        if self._has_run:
            self._reset_outside()

    def _function_of(self, tunable: AnyTunable) -> Callable[..., Any]:
        fn, trial_run = function_of(tunable), self._spec.trial_run
        return fn if trial_run is None else functools.partial(trial_run, fn)

    def _run_to_the_end(self, fn: Callable[..., Any], *inputs: Any) -> Any:
        """JAX returns its arrays at once, and computes them later."""
        result = fn(*inputs)
        if "jax" in sys.modules:
            from rudatune.values.kinds.jax_values import wait_for

            self._is_asynchronous |= wait_for(result)
        return result

    def _reset_outside(self) -> None:
        if self._spec.reset is not None:
            self._spec.reset()

    def _guard(self, action: Callable[[Any], T], argument: Any) -> T:
        """Turns the error of a candidate's own code into a `Disqualified`."""
        try:
            return action(argument)
        except Unsupported as refusal:
            verdict: tuple[Status, str, Cause | None] = ("unsupported", str(refusal), None)
        except Exception as error:
            if is_from_a_signal_handler(error):
                raise
            cause = Cause.MEMORY if is_out_of_memory(error) else None
            verdict = ("failed", describe_error(error), cause)
            if lost := self.stopwatch.why_lost():
                verdict = ("failed", f"lost the device: {lost}", Cause.CONTEXT_LOST)
        raise Disqualified(*verdict)  # outside the handler, so that the error's frames are freed

    def _twice_if_short_of_memory(self, attempt: Callable[[], T]) -> T:
        try:
            return attempt()
        except Disqualified as failure:
            if failure.cause is not Cause.MEMORY:
                raise
        gc.collect()
        return attempt()
