"""Tune problems ahead of time, and store the winners.

What is stored already is not tuned again, so an interrupted run carries on where it stopped.

examples:
  rudatune tune resnet50 --op dgrad
  rudatune tune gemms.csv --dtype float16 --device cuda
  rudatune tune misses.jsonl --sets mylib.softmax
  rudatune tune gemms.csv --ray auto
"""

from __future__ import annotations

import argparse
import contextlib
import functools
import sys
import time
from collections.abc import Sequence
from typing import Any

from rudatune import configure
from rudatune.cli import options
from rudatune.cli.job_rows import job_cells, report_failures
from rudatune.cli.terminal import counted, print_json, print_table, progress, say
from rudatune.decision import format_seconds
from rudatune.offline.fleet.ray_tuning import tune_on_ray
from rudatune.offline.jobs import Job
from rudatune.offline.selection import check_jobs
from rudatune.offline.tuning import result_row, tune_all
from rudatune.settings import resolve


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_json_option(parser)
    parser.add_argument(
        "--dry-run", "--list", action="store_true", help="print the problems, and tune nothing"
    )
    parser.add_argument("--force", action="store_true", help="tune afresh what is stored")
    parser.add_argument(
        "--ray",
        nargs="?",
        const="local",
        metavar="ADDRESS",
        help="use a Ray cluster: ray://HOST:PORT, HOST:PORT or auto (default: a local one)",
    )
    options.add_problem_options(parser)
    options.add_tuning_options(parser)
    options.add_store_options(parser)


def run(args: argparse.Namespace) -> int:
    started = time.perf_counter()
    # The mode is the deployment's. Here the store is always read, and no miss is recorded.
    with configure(**options.settings_of(args), mode="tune", record=None):
        resolve()  # a bad variable is one error, not one per job
        jobs = options.jobs_of(args)
        if args.dry_run:
            _print_jobs(jobs, as_json=args.json)
            return 0
        check_jobs(jobs, devices=not args.ray)
        tune = functools.partial(tune_on_ray, args.ray) if args.ray else tune_all
        results = tune(jobs, force=args.force, widen=args.max_trials is not None)
        ended = []
        # What a user's candidates print must not get into the results.
        with contextlib.redirect_stdout(sys.stderr), progress("tuning", len(jobs)) as advance:
            for position, result in results:
                ended.append((position, result))
                advance(f"{jobs[position].name} {jobs[position].operation}")
    ended.sort(key=lambda pair: pair[0])
    rows = [result_row(jobs[position], result) for position, result in ended]
    totals = {
        "tunings": sum(result.was_tuned for _, result in ended),
        "failures": sum(bool(result.error) for _, result in ended),
        "seconds": time.perf_counter() - started,
    }
    if args.json:
        print_json({"results": rows, **totals})
    else:
        _print_results([jobs[position] for position, _ in ended], rows, totals)
    return report_failures(rows)


def _print_jobs(jobs: Sequence[Job], *, as_json: bool) -> None:
    if as_json:
        print_json({"problems": [job.fields() for job in jobs]})
        return
    rows = [(job.name, job.operation, job.fields().get("dtype", ""), job.summary()) for job in jobs]
    print_table(("name", "op", "dtype", "problem"), rows, "<<<<")


def _print_results(jobs: list[Job], rows: list[dict[str, Any]], totals: dict[str, Any]) -> None:
    models = list(dict.fromkeys(row["hardware"] for row in rows if "hardware" in row))
    references = {row["reference"] for row in rows if "reference" in row}
    gain = f"vs {references.pop() if len(references) == 1 else 'reference'}"
    header = ("name", "op", "problem", "winner", "time", "GFLOP/s", gain, "source")
    for model in models:
        say(model)
        if "emulated" in model.lower():
            say("The emulator's clock counts instructions: these times are not a GPU's.")
        pairs = zip(jobs, rows, strict=True)
        lines = [_cells(job, row) for job, row in pairs if row.get("hardware") == model]
        print_table(header, lines, "<<<<>>><")
        say()
    known = len(rows) - totals["tunings"] - totals["failures"]
    failed = f", {totals['failures']} failed" if totals["failures"] else ""
    say(
        f"{counted(len(rows), 'problem')}: {totals['tunings']} tuned, {known} already stored"
        f"{failed}, in {format_seconds(totals['seconds'])}"
    )


def _cells(job: Job, row: dict[str, Any]) -> tuple[str, ...]:
    gain = f"{row['gain']:.1f}x" if row["gain"] else "-"
    return *job_cells(job, row), gain, row["source"] if row["finished"] else "unfinished"
