"""Tuning a list of jobs in this process."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import attrs

from rudatune import Decision, DeviceLost, TuningError, configure
from rudatune.cli.problems.jobs import Job, Work
from rudatune.settings import resolve
from rudatune.store.record import Address


@attrs.frozen(kw_only=True)
class Outcome:
    """What came of one job: a decision, or an error."""

    decision: Decision | None = None
    address: Address | None = None
    reference: str = ""
    was_tuned: bool = False  # by this job, and not found in the store
    error: str = ""

    def seconds_of(self, name: str) -> float | None:
        trials = self.decision.trials if self.decision else ()
        return next((trial.seconds for trial in trials if trial.name == name), None)


def tune_all(
    jobs: Sequence[Job], *, force: bool = False, widen: bool = False
) -> Iterator[tuple[int, Outcome]]:
    """Each job's position and outcome, as it ends. One that fails does not stop the rest.

    A key that another process is tuning is put off, so processes with one list share the work.
    """
    forced: set[Address] | None = set() if force else None
    pending = list(enumerate(jobs))
    wait = False
    while pending:
        put_off = []
        for position, job in pending:
            outcome = tune_job(job, wait=wait, forced=forced, widen=widen)
            if outcome is None:
                put_off.append((position, job))
            else:
                yield position, outcome
        wait = len(put_off) > len(pending) // 2
        pending = put_off


def tune_job(
    job: Job, *, wait: bool, forced: set[Address] | None = None, widen: bool = False
) -> Outcome | None:
    """`None` if it is taken and `wait` is false. Keys not yet in `forced` are tuned afresh."""
    try:
        with settings_for(job):
            return tune_work(job.work(), wait=wait, forced=forced, widen=widen)
    except DeviceLost:
        raise
    except Exception as error:  # also from an author's key_fn or input_fn
        return Outcome(error=describe(error))


def tune_work(
    work: Work, *, wait: bool = True, forced: set[Address] | None = None, widen: bool = False
) -> Outcome | None:
    tuner, before = work.tuner, work.tuner.stats.tunings
    request = tuner._request(work.device, work.tunables, work.inputs)
    force = forced is not None and request.address not in forced
    decision = tuner._tune(request, force=force, widen=widen, wait=wait)
    if decision is None:
        if wait:
            raise TuningError("another tuning holds this key or this device, and has stalled")
        return None
    if forced is not None:
        forced.add(request.address)
    return Outcome(
        decision=attrs.evolve(decision, key=None),  # a key of the author's may not pickle
        address=request.address,
        reference=request.spec.reference.name,
        was_tuned=tuner.stats.tunings > before,
    )


def settings_for(job: Job) -> contextlib.AbstractContextManager[Any]:
    """Results belong to a thread count, so a recorded miss is tuned with the one it had."""
    if job.threads is None or resolve().threads is not None:
        return contextlib.nullcontext()
    return configure(threads=job.threads)


def describe(error: Exception) -> str:
    is_plain = isinstance(error, ValueError | TuningError | MemoryError) and str(error)
    return str(error) if is_plain else f"{type(error).__name__}: {error}"
