"""The jobs that a command line asks for."""

from __future__ import annotations

import argparse
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

import attrs

from rudatune.cli.problems.entries import Entry, GemmProblem
from rudatune.cli.problems.files import Listed, read_file
from rudatune.cli.problems.jobs import Job, conv_job, gemm_job
from rudatune.cli.problems.networks import DEFAULT_BATCH, NETWORKS
from rudatune.cli.problems.spelling import PASSES
from rudatune.cli.recorded.jobs import aimed
from rudatune.cli.terminal import counted, note


def select_jobs(args: argparse.Namespace) -> list[Job]:
    """Every file is read before any work starts, so a bad row costs no time."""
    listed: list[Job] = []
    for source in args.sources:
        for entry in _entries(source):
            if isinstance(entry, Entry):
                listed += _jobs_of(entry, args)
            elif args.dtype or args.batch:
                raise ValueError(f"{source} holds recorded misses: drop --dtype and --batch")
            else:
                listed.append(aimed(entry, args.device, args.sets))
    if not listed:
        raise ValueError(f"there are no problems in {', '.join(args.sources)}")
    jobs = [job for job in listed if not args.op or job.operation in args.op]
    if not jobs:
        present = ", ".join(dict.fromkeys(job.operation for job in listed))
        raise ValueError(f"--op {','.join(args.op)} leaves nothing: the problems are for {present}")
    if args.only:
        jobs = [job for job in jobs if any(text.lower() in job.name.lower() for text in args.only)]
        if not jobs:
            raise ValueError(f"--only leaves nothing: no name holds {' or '.join(args.only)}")
    if limit := args.max_multiply_adds:
        small = [job for job in jobs if (job.multiply_adds or 0) <= limit]
        if not small:
            raise ValueError(f"--max-multiply-adds leaves nothing: all have more than {limit:g}")
        if larger := len(jobs) - len(small):
            note(f"left out {counted(larger, 'problem')} of more than {limit:g} multiply-adds")
        jobs = small
    return jobs


def check_sets(jobs: Sequence[Job]) -> None:
    """Import what --sets names. That no job has its tuner is one error, and not one per job."""
    _require_one({job.operation: job.tuner for job in jobs}.values())


def check_devices(jobs: Sequence[Job]) -> None:
    _require_one({job.device: job.target for job in jobs}.values())


def _require_one(attempts: Iterable[Callable[[], object]]) -> None:
    errors = []
    for attempt in attempts:
        try:
            attempt()
        except (ValueError, RuntimeError) as error:
            errors.append(error)
        else:
            return
    raise errors[0]


def _entries(source: str) -> Sequence[Listed]:
    path = Path(source)
    network = NETWORKS.get(re.sub("[-_]", "", source.lower()))
    if network and not path.is_file():
        return [Entry(name=name, problem=each) for name, each in network(DEFAULT_BATCH).items()]
    if not path.exists():
        raise ValueError(f"{source} is neither a file nor a network ({', '.join(NETWORKS)})")
    return read_file(path)


def _jobs_of(entry: Entry, args: argparse.Namespace) -> Iterator[Job]:
    problem, dtype = entry.problem, args.dtype or entry.dtype or "float32"
    if isinstance(problem, GemmProblem):
        jobs = [gemm_job(entry.name, problem, dtype)]
    else:
        problem = attrs.evolve(problem, batch=args.batch or problem.batch)
        passes = [each for each in PASSES if each in (entry.operations or PASSES)]
        jobs = [conv_job(entry.name, problem, each, dtype) for each in passes]
    for job in jobs:
        yield attrs.evolve(job, device=args.device or "cpu", tf32=args.tf32 or entry.tf32)
