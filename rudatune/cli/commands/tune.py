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
import sys
import time
from collections.abc import Iterator, Sequence
from typing import Any

from rudatune import configure
from rudatune.cli import options
from rudatune.cli.problems.jobs import Job
from rudatune.cli.problems.selection import check_devices, check_sets, select_jobs
from rudatune.cli.terminal import complain, counted, print_json, print_table, progress, say
from rudatune.cli.tuning import Outcome, tune_all
from rudatune.decision import format_seconds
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
        help="spread the work over a Ray cluster: HOST:PORT or auto (default: start a local one)",
    )
    options.add_problem_options(parser)
    options.add_tuning_options(parser)
    options.add_store_options(parser)


def run(args: argparse.Namespace) -> int:
    started = time.perf_counter()
    # The mode is the deployment's. Here the store is always read, and no miss is recorded.
    with configure(**options.settings_of(args), mode="tune", record=None):
        resolve()  # a bad variable is one error, not one per job
        jobs = select_jobs(args)
        if args.dry_run:
            _print_jobs(jobs, as_json=args.json)
            return 0
        ended = []
        outcomes = _outcomes(jobs, args)
        # What an author's candidates print must not get into the results.
        with contextlib.redirect_stdout(sys.stderr), progress("tuning", len(jobs)) as advance:
            for position, outcome in outcomes:
                ended.append((position, outcome))
                advance(f"{jobs[position].name} {jobs[position].operation}")
    ended.sort(key=lambda pair: pair[0])
    rows = [_row(jobs[position], outcome) for position, outcome in ended]
    totals = {
        "tunings": sum(outcome.was_tuned for _, outcome in ended),
        "failures": sum(bool(outcome.error) for _, outcome in ended),
        "seconds": time.perf_counter() - started,
    }
    if args.json:
        print_json({"results": rows, **totals})
    else:
        _print_results([jobs[position] for position, _ in ended], rows, totals)
    for row in rows:
        if "error" in row:
            complain(f"{row['name']} ({row['op']}): {row['error']}")
    return int(bool(totals["failures"]))


def _outcomes(jobs: Sequence[Job], args: argparse.Namespace) -> Iterator[tuple[int, Outcome]]:
    how = {"force": args.force, "widen": args.max_trials is not None}
    check_sets(jobs)
    if args.ray:
        from rudatune.cli.fleet.spread import tune_on_ray

        return tune_on_ray(args.ray, jobs, **how)
    check_devices(jobs)
    return tune_all(jobs, **how)


def _row(job: Job, outcome: Outcome) -> dict[str, Any]:
    decision, address = outcome.decision, outcome.address
    if decision is None or address is None:
        return job.fields() | {"error": outcome.error}
    seconds, reference = outcome.seconds_of(decision.winner), outcome.seconds_of(outcome.reference)
    work, is_reused = job.multiply_adds, decision.source == "tuned" and not outcome.was_tuned
    return job.fields() | {
        "hardware": address.hardware,
        "id": address.digest[:8],
        "winner": decision.winner,
        "seconds": seconds,
        "gflops": 2e-9 * work / seconds if work and seconds else None,
        "reference": outcome.reference,
        "gain": reference / seconds if reference and seconds else None,
        "source": "stored" if is_reused else decision.source,
        "finished": decision.finished,
    }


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
    return (
        job.name,
        job.operation,
        job.summary(),
        row["winner"],
        "-" if row["seconds"] is None else format_seconds(row["seconds"]),
        f"{row['gflops']:.1f}" if row["gflops"] else "-",
        f"{row['gain']:.1f}x" if row["gain"] else "-",
        row["source"] if row["finished"] else "unfinished",
    )
