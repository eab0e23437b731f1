"""Which candidates to compile when: in batches, ahead of their trials."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterable

from rudatune.results.request import Request
from rudatune.settings import usable_cores
from rudatune.tunable import AnyTunable
from rudatune.tuning.processes.workers import Job, Workers
from rudatune.tuning.trial.runner import Fault, Runner

MOST_WORKERS_UNASKED = 8  # each holds a compiler in memory


class Preparer:
    def __init__(self, request: Request, runner: Runner) -> None:
        self._key, self._runner = request.key, runner
        count = request.settings.workers or min(usable_cores(), MOST_WORKERS_UNASKED)
        self._workers = Workers(count)
        # A budget must not all go on compiles, so under one they run just ahead of the trials.
        self._width = None if request.settings.budget is None else 1 if count == 1 else 2 * count
        self._expected: dict[str, Job] = {}
        self._unnamed = 0
        self._outcomes: dict[str, Fault | None] = {}

    def expect(self, tunables: Iterable[AnyTunable], unnamed: int) -> None:
        """These will be tried, in this order, and then `unnamed` more that are not chosen yet."""
        self._unnamed = unnamed
        for tunable in tunables:
            if tunable.prepare is not None and tunable.name not in self._outcomes:
                self._expected[tunable.name] = functools.partial(tunable.prepare, self._key)

    def ensure(self, tunable: AnyTunable, report: Callable[[int], bool]) -> Fault | None:
        """Prepare it, along with those expected. Returns its fault, if its `prepare` raised.

        `report(count)` hears how many are ready so far, and returns whether the budget lasts.
        """

        def note(name: str, fault: Fault | None) -> bool:
            self._outcomes[name] = fault
            del self._expected[name]
            return report(len(self._outcomes))

        if tunable.prepare is not None and tunable.name not in self._outcomes:
            self.expect([tunable], self._unnamed)
            names = itertools.islice(dict.fromkeys([tunable.name, *self._expected]), self._width)
            jobs = {name: self._expected[name] for name in names}
            upcoming = len(self._expected) - len(jobs) + self._unnamed
            self._workers.run(jobs, upcoming, self._runner.prepare, note)
        return self._outcomes.get(tunable.name)

    def close(self) -> None:
        self._workers.close()
