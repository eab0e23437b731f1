"""Tuning a list of jobs in this process."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import attrs

from rudatune import Decision, DeviceLost, TuningError, configure
from rudatune.offline.jobs import Job, PreparedJob
from rudatune.results.query import id_of
from rudatune.settings import resolve
from rudatune.store.record import Address


@attrs.frozen(kw_only=True)
class JobResult:
    """How one job ended: with a decision, or with an error."""

    decision: Decision | None = None
    address: Address | None = None
    reference: str = ""
    was_tuned: bool = False  # by this job, and not found in the store
    error: str = ""
    is_device_lost: bool = False  # so its worker can do no more


JobResults = Iterator[tuple[int, JobResult]]  # each with its job's position in the list


def tune_all(jobs: Sequence[Job], *, force: bool = False, widen: bool = False) -> JobResults:
    """Tune the jobs in this process. One that fails does not stop the rest.

    A key that another process is tuning is postponed, so processes with one list share the work.

    Args:
        jobs: From `select_jobs`.
        force: Tune afresh what is stored, pinned or shipped.
        widen: Go on with a finished search, up to the setting `max_trials`.

    Yields:
        Each job's position and result, as it ends.

    Raises:
        DeviceLost: A kernel faulted, and the CUDA context is lost.
    """
    forced: set[Address] | None = set() if force else None
    pending, wait = list(enumerate(jobs)), False
    while pending:
        postponed = []
        for position, job in pending:
            try:
                with settings_for(job):
                    result = tune_prepared(job.prepare(), wait=wait, forced=forced, widen=widen)
            except Exception as error:  # also from a user's key_fn or input_fn
                result = JobResult(error=describe(error))
            if result is None:
                postponed.append((position, job))
            else:
                yield position, result
        pending, wait = postponed, len(postponed) > len(pending) // 2


def tune_prepared(
    prepared: PreparedJob,
    *,
    wait: bool = True,
    forced: set[Address] | None = None,
    widen: bool = False,
) -> JobResult | None:
    """`None` if it is locked and `wait` is false. Keys not yet in `forced` are tuned afresh."""
    tuner, before = prepared.tuner, prepared.tuner.stats.tunings
    request = prepared.request()
    force = forced is not None and request.address not in forced
    with _torch_threads(request.settings.threads):
        decision = tuner._misses.tune(request, force=force, widen=widen, wait=wait, is_made_up=True)
    if decision is None:
        if wait:
            raise TuningError("another tuning holds this key or this device, and has stalled")
        return None
    if forced is not None:
        forced.add(request.address)
    return JobResult(
        decision=attrs.evolve(decision, key=None),  # a key of the author's may not pickle
        address=request.address,
        reference=request.spec.reference.name,
        was_tuned=tuner.stats.tunings > before,
    )


@contextlib.contextmanager
def _torch_threads(count: int | None) -> Iterator[None]:
    """The result is filed under this count, so PyTorch must run with it."""
    with contextlib.ExitStack() as stack:
        if count and (torch := sys.modules.get("torch")) and torch.get_num_threads() != count:
            stack.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(count)
        yield


def result_row(job: Job, result: JobResult) -> dict[str, Any]:
    """The job and its result, as `rudatune tune --json` lists them."""
    decision, address = result.decision, result.address
    if decision is None or address is None:
        return job.fields() | {"error": result.error}
    times = {trial.name: trial.seconds for trial in decision.trials}
    seconds, reference = times.get(decision.winner), times.get(result.reference)
    is_reused = decision.source == "tuned" and not result.was_tuned
    return job.fields() | {
        "hardware": address.hardware,
        "id": id_of(address),
        "winner": decision.winner,
        "seconds": seconds,
        "gflops": 2e-9 * job.multiply_adds / seconds if job.multiply_adds and seconds else None,
        "reference": result.reference,
        "gain": reference / seconds if reference and seconds else None,
        "source": "stored" if is_reused else decision.source,
        "finished": decision.finished,
    }


def settings_for(job: Job) -> contextlib.AbstractContextManager[Any]:
    """Read the store and record no miss. A recorded miss gets the thread count that it had."""
    return configure(mode="tune", record=None, threads=resolve().threads or job.threads)


def describe(error: Exception) -> str:
    """Why a job failed. `DeviceLost` is raised again, since no later job could run either."""
    if isinstance(error, DeviceLost):
        raise error
    is_plain = isinstance(error, ValueError | TuningError | MemoryError) and str(error)
    return str(error) if is_plain else f"{type(error).__name__}: {error}"
