"""Which candidates to compile when: in batches, ahead of their trials."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterable, Mapping

from rudatune.cores import usable_cores
from rudatune.results.request import Request
from rudatune.tunable import AnyTunable
from rudatune.tuning.budget import Budget
from rudatune.tuning.processes.workers import Job, Workers
from rudatune.tuning.progress import Progress
from rudatune.tuning.trial.failures import Disqualified
from rudatune.tuning.trial.runner import Runner

MAX_DEFAULT_WORKERS = 8  # each holds a compiler in memory


class Preparer:
    """Calls the candidates' `prepare`, for as many at once as the workers and the budget allow."""

    def __init__(self, request: Request, runner: Runner, budget: Budget) -> None:
        self._key, self._runner, self._budget = request.key, runner, budget
        count = request.settings.workers or min(usable_cores(), MAX_DEFAULT_WORKERS)
        self._workers = Workers(count)
        # A budget must not all go on compiles, so under one they run just ahead of the trials.
        self._width = None if budget.seconds is None else 1 if count == 1 else 2 * count
        self._expected: dict[str, Job] = {}
        self._unnamed = 0
        self._failures: dict[str, Disqualified | None] = {}
        self.seconds: dict[str, float] = {}  # for each one prepared: its share of its batch

    def skip(self, prepared: Mapping[str, float]) -> None:
        """These were prepared for this key already, and took this long."""
        self._failures |= dict.fromkeys(prepared)
        self.seconds |= prepared

    def expect(self, tunables: Iterable[AnyTunable], unnamed: int) -> None:
        """These will be tried, in this order, and then `unnamed` more that are not chosen yet."""
        self._unnamed = unnamed
        for tunable in tunables:
            if tunable.prepare is not None and tunable.name not in self._failures:
                self._expected[tunable.name] = functools.partial(tunable.prepare, self._key)

    def ensure(self, tunable: AnyTunable, progress: Progress, tried: int) -> Disqualified | None:
        """Prepare it, along with those expected. Returns its failure, if its `prepare` raised."""

        def note(name: str, failure: Disqualified | None) -> bool:
            self._failures[name] = failure
            del self._expected[name]
            self._runner.monitor.heartbeat()
            progress.note(tried=tried, prepared=len(self._failures))
            return not self._budget.is_spent

        if tunable.prepare is not None and tunable.name not in self._failures:
            self.expect([tunable], self._unnamed)
            names = itertools.islice(dict.fromkeys([tunable.name, *self._expected]), self._width)
            jobs = {name: self._expected[name] for name in names}
            upcoming = len(self._expected) - len(jobs) + self._unnamed
            started = self._budget.elapsed
            self._workers.run(jobs, upcoming, self._runner.prepare, note)
            done = jobs.keys() & self._failures.keys()
            self.seconds |= dict.fromkeys(done, (self._budget.elapsed - started) / (len(done) or 1))
        return self._failures.get(tunable.name)

    def close(self) -> None:
        self._workers.close()
