"""Time the tuned calls, beside a peer's in the same run. What is not tuned yet is tuned first.

Both sides get the same values and thread count, are warmed up, allocate their results, and take
turns. PyTorch runs only the pass asked for, in the faster of its two memory formats. The results
must agree. A ratio above 1 means that rudatune is faster.

examples:
  rudatune bench resnet50 --op dgrad --batch 16 --threads 1 --against torch
  rudatune bench gemms.json --max-multiply-adds 2e9 --against numpy
  rudatune bench resnet50 --against untuned
"""

from __future__ import annotations

import argparse
import contextlib
import sys
from typing import Any

from rudatune import configure
from rudatune.cli import options
from rudatune.cli.job_rows import job_cells, report_failures
from rudatune.cli.terminal import counted, print_json, print_table, progress, say
from rudatune.decision import format_seconds
from rudatune.offline.bench import comparison
from rudatune.offline.jobs import Job
from rudatune.offline.selection import check_jobs
from rudatune.settings import resolve

_SPELLINGS = {"pytorch": "torch", "np": "numpy", "fallback": "reference", "off": "untuned"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--against",
        type=lambda text: _SPELLINGS.get(text.lower(), text.lower()),
        choices=comparison.LIBRARIES + comparison.OWN_CANDIDATES,
        help="numpy is for GEMMs; untuned is the heuristic's choice; reference is the fallback",
    )
    parser.add_argument(
        "--rounds", type=options.positive, default=7, metavar="N", help="turns per side (7)"
    )
    options.add_json_option(parser)
    options.add_problem_options(parser)
    options.add_tuning_options(parser)
    options.add_store_options(parser)


def run(args: argparse.Namespace) -> int:
    with configure(**options.settings_of(args), mode="tune", record=None):
        threads = resolve().thread_count
        jobs = options.jobs_of(args)
        check_jobs(jobs)
        for job in jobs:
            comparison.check_peer(job, args.against)
        rows = []
        with contextlib.redirect_stdout(sys.stderr), progress("timing", len(jobs)) as advance:
            for job in jobs:
                rows.append(comparison.compare(job, args.against, args.rounds))
                advance(f"{job.name} {job.operation}")
    summary = comparison.summarize(rows)
    if args.json:
        print_json({"against": args.against, "threads": threads, "results": rows, **summary})
    else:
        _print_results(jobs, rows, summary, args.against)
    return report_failures(rows)


def _print_results(
    jobs: list[Job], rows: list[dict[str, Any]], summary: dict[str, Any], peer: str | None
) -> None:
    done = [(job, row) for job, row in zip(jobs, rows, strict=True) if "error" not in row]
    for model in dict.fromkeys(row["hardware"] for _, row in done):
        say(model)
    is_timed = any("seconds" in row for _, row in done)
    columns = 4 if not is_timed else 6 if peer is None else 9
    header = ("name", "op", "problem", "winner", "time", "GFLOP/s", str(peer), "using", "ratio")
    lines = [_cells(job, row)[:columns] for job, row in done]
    if lines:
        print_table(header[:columns], lines, "<<<<>>><>"[:columns])
        say()
    for operation, spread in summary.get("by_op", {}).items():
        say(
            f"{operation} against {peer}, {counted(spread['problems'], 'problem')}: geometric mean "
            f"{spread['geometric_mean']:.2f}, minimum {spread['minimum']:.2f} ({spread['worst']})"
        )
    if differences := [row["difference"] for _, row in done if "difference" in row]:
        say(f"The results above agree to {max(differences):.1e} of the largest value.")
    if done and not is_timed:
        say("Nothing was timed: the emulator says nothing about a GPU's speed.")


def _cells(job: Job, row: dict[str, Any]) -> tuple[str, ...]:
    if "peer" not in row:
        return *job_cells(job, row), "-", "-", "-"
    peer_time = format_seconds(row["peer_seconds"])
    return *job_cells(job, row), peer_time, row["peer"], f"{row['ratio']:.2f}"
