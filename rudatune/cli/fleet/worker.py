"""What runs beside each device of a cluster."""

from __future__ import annotations

from typing import Any

from rudatune import DeviceLost, configure
from rudatune.cli.problems.jobs import Job, Work
from rudatune.cli.tuning import Outcome, describe, settings_for, tune_work
from rudatune.settings import resolve
from rudatune.store.record import Address, Record


class Worker:
    """It is asked for a job's address first, so that a key which two jobs share is tuned once."""

    def __init__(self, settings: dict[str, Any]) -> None:
        configure(**settings)
        self._opened: tuple[Job, Work] | None = None

    def model(self, job: Job) -> str:
        """Workers that answer alike share a list."""
        hardware: str = job.target()._backend.hardware(resolve().thread_count)
        return hardware

    def open(self, job: Job) -> Address | Outcome:
        self._opened = None
        try:
            with settings_for(job):
                work = job.work()
                address = work.tuner._request(work.device, work.tunables, work.inputs).address
        except Exception as error:
            return Outcome(error=describe(error))
        self._opened = job, work
        return address

    def tune(self, standing: Record | None, widen: bool) -> tuple[Outcome, Record | None]:
        """Tune the open job, going on from the coordinator's record, and not from this node's."""
        assert self._opened is not None
        (job, work), self._opened = self._opened, None
        try:
            with settings_for(job):
                results = work.tuner._resolver.results(resolve(work.tuner._settings))
                if standing is not None:
                    results.keep(standing, "pinned" if standing.pinned else "stored", set())
                outcome = tune_work(work, forced=None if standing else set(), widen=widen)
        except DeviceLost:
            raise  # this process is of no more use
        except Exception as error:
            return Outcome(error=describe(error)), None
        assert outcome is not None and outcome.address is not None
        known = results.recall(outcome.address)
        return outcome, known.record if known else None
