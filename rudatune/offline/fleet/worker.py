"""What runs beside each device of a cluster."""

from __future__ import annotations

from typing import Any

import attrs

from rudatune import DeviceLost, configure
from rudatune.offline.jobs import Job, PreparedJob
from rudatune.offline.tuning import JobResult, describe, settings_for, tune_prepared
from rudatune.settings import resolve
from rudatune.store.record import Address, Record


class Worker:
    """Runs jobs on one device. It reports a job's address first, so a shared key is tuned once."""

    def __init__(self, settings: dict[str, Any]) -> None:
        configure(**settings)
        self._opened: tuple[Job, PreparedJob] | None = None

    def model(self, job: Job) -> str:
        """The hardware model. Workers of one model share a list."""
        hardware: str = job.target()._backend.hardware(resolve().thread_count)
        return hardware

    def open(self, job: Job) -> Address | JobResult:
        self._opened = None
        try:
            with settings_for(job):
                prepared = job.prepare()
                address = prepared.request().address
        except Exception as error:
            return JobResult(error=describe(error))
        self._opened = job, prepared
        return address

    def tune(self, stored: Record | None, widen: bool) -> tuple[JobResult, Record | None]:
        """Tune the open job, going on from the coordinator's record, and not from this node's.

        The record that it returns names a candidate that lost the device, so the next try skips it.
        """
        assert self._opened is not None
        (job, prepared), self._opened = self._opened, None
        try:
            with settings_for(job):
                address = prepared.request().address
                results = prepared.tuner._results.store_cache(resolve(prepared.tuner._settings))
                stored = stored or _only_the_faults(results.store.load(address))
                if stored is not None:
                    results.save(stored, "pinned" if stored.pinned else "stored")
                result = tune_prepared(prepared, forced=None if stored else set(), widen=widen)
        except DeviceLost as error:
            result = JobResult(error=str(error), is_device_lost=True)
        except Exception as error:
            return JobResult(error=describe(error)), None
        assert result is not None
        known = results.get(address)
        return result, known.record if known else None


def _only_the_faults(record: Record | None) -> Record | None:
    """The one thing kept of this node's own record, since a worker may die before it reports."""
    if record is None or not (faults := record.unsafe_names):
        return None
    trials = tuple(trial for trial in record.trials if trial.name in faults)
    return attrs.evolve(record, trials=trials, ranking=(), finished=False, pinned=False)
