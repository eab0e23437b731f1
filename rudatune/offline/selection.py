"""Turning networks, problem lists and recorded misses into jobs."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import attrs

from rudatune.kernels.tasks import DType
from rudatune.log import log
from rudatune.offline.jobs import Job, OperationJob, conv_job, gemm_job
from rudatune.offline.miss_file import with_target
from rudatune.offline.problem_file import read_file
from rudatune.offline.problems.entries import Entry, GemmProblem
from rudatune.offline.problems.networks import DEFAULT_BATCH, NETWORKS
from rudatune.offline.problems.spelling import PASSES


def select_jobs(
    sources: Sequence[str],
    *,
    operations: Sequence[str] | None = None,
    device: str | None = None,
    dtype: DType | None = None,
    batch: int | None = None,
    tf32: bool = False,
    only: Sequence[str] | None = None,
    max_multiply_adds: float | None = None,
    sets: Sequence[str] = (),
) -> list[Job]:
    """Read every source, so that a bad row is found before any tuning starts.

    Args:
        sources: Names of networks, and paths of problem lists or recorded misses.
        operations: Keep only these. The default is all that fit.
        device: Where to run. The default is the CPU, or the device of a recorded miss.
        dtype: Replaces a list's own.
        batch: Replaces the batch size of convolutions.
        tf32: Lets float32 use tensor cores on CUDA.
        only: Keep the problems whose name holds one of these texts.
        max_multiply_adds: Leave out larger problems, with a warning.
        sets: `MODULE[:NAME]` for the code that defines the sets of recorded misses.

    Returns:
        One job per problem and operation, in the sources' order.

    Raises:
        ValueError: A source is bad, or no job is left.
        OSError: A file cannot be read.
    """
    listed: list[Job] = []
    for source in sources:
        for entry in _entries(source):
            if isinstance(entry, Entry):
                for job in _jobs_of(entry, dtype or entry.dtype or "float32", batch):
                    listed += [attrs.evolve(job, device=device or "cpu", tf32=tf32 or entry.tf32)]
            elif dtype or batch:
                raise ValueError(f"{source} holds recorded misses: drop --dtype and --batch")
            else:
                listed.append(with_target(entry, device, sets))
    if not listed:
        raise ValueError(f"there are no problems in {', '.join(sources)}")
    jobs = [job for job in listed if not operations or job.operation in operations]
    if not jobs:
        present = ", ".join(dict.fromkeys(job.operation for job in listed))
        raise ValueError(f"--op leaves nothing: the problems are for {present}")
    jobs = [job for job in jobs if any(text.lower() in job.name.lower() for text in only or [""])]
    if not jobs:
        raise ValueError(f"--only leaves nothing: no name holds {' or '.join(only or ())}")
    limit = max_multiply_adds or math.inf
    small = [job for job in jobs if (job.multiply_adds or 0) <= limit]
    if not small:
        raise ValueError(f"--max-multiply-adds leaves nothing: all have more than {limit:g}")
    if larger := len(jobs) - len(small):
        log.warning("left out %d of the problems, with more than %g multiply-adds", larger, limit)
    return small


def check_jobs(jobs: Sequence[Job], *, devices: bool = True) -> None:
    """Import the user's code. If no job finds its tuner, or none its device, raise one error."""
    _require_one({job.operation: job.tuner for job in jobs}.values())
    if devices:
        _require_one({job.device: job.target for job in jobs}.values())


def _require_one(attempts: Iterable[Callable[[], object]]) -> object:
    errors = []
    for attempt in attempts:
        try:
            return attempt()
        except (ValueError, RuntimeError) as error:
            errors.append(error)
    raise errors[0]


def _entries(source: str) -> Sequence[Entry | Job]:
    path = Path(source)
    network = NETWORKS.get(re.sub("[-_]", "", source.lower()))
    if network and not path.is_file():
        return [Entry(name=name, problem=each) for name, each in network(DEFAULT_BATCH).items()]
    if not path.exists():
        raise ValueError(f"{source} is neither a file nor a network ({', '.join(NETWORKS)})")
    return read_file(path)


def _jobs_of(entry: Entry, dtype: DType, batch: int | None) -> list[OperationJob]:
    if isinstance(entry.problem, GemmProblem):
        return [gemm_job(entry.name, entry.problem, dtype)]
    problem = attrs.evolve(entry.problem, batch=batch or entry.problem.batch)
    passes = [each for each in PASSES if each in (entry.operations or PASSES)]
    return [conv_job(entry.name, problem, each, dtype) for each in passes]
