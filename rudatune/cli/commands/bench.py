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
import statistics
import sys
from typing import Any

from threadpoolctl import threadpool_limits

from rudatune import DeviceLost, configure
from rudatune.cli import options
from rudatune.cli.bench.comparison import LIBRARIES, OWN_CANDIDATES, check_peer, compare
from rudatune.cli.problems.jobs import Job
from rudatune.cli.problems.selection import check_devices, check_sets, select_jobs
from rudatune.cli.terminal import complain, counted, print_json, print_table, progress, say
from rudatune.cli.tuning import describe, settings_for
from rudatune.decision import format_seconds
from rudatune.settings import resolve

_SPELLINGS = {"pytorch": "torch", "np": "numpy", "fallback": "reference", "off": "untuned"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--against",
        type=lambda text: _SPELLINGS.get(text.lower(), text.lower()),
        choices=LIBRARIES + OWN_CANDIDATES,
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
        jobs = select_jobs(args)
        check_sets(jobs)
        check_devices(jobs)
        for job in jobs:
            check_peer(job, args.against)
        rows = []
        with contextlib.redirect_stdout(sys.stderr), progress("timing", len(jobs)) as advance:
            for job in jobs:
                rows.append(job.fields() | _measure(job, args))
                advance(f"{job.name} {job.operation}")
    summary = _summary(rows)
    if args.json:
        print_json({"against": args.against, "threads": threads, "results": rows, **summary})
    else:
        _print_results(jobs, rows, summary, args.against)
    failed = [row for row in rows if "error" in row]
    for row in failed:
        complain(f"{row['name']} ({row['op']}): {row['error']}")
    return int(bool(failed))


def _measure(job: Job, args: argparse.Namespace) -> dict[str, Any]:
    try:
        with settings_for(job), threadpool_limits(resolve().thread_count, user_api="blas"):
            return compare(job, args.against, args.rounds)
    except DeviceLost:
        raise
    except Exception as error:
        return {"error": describe(error)}


def _summary(rows: list[dict[str, Any]]) -> dict[str, Any]:
    timed = [row for row in rows if row.get("ratio")]
    if not timed:
        return {}
    by_operation = {
        operation: _spread([row for row in timed if row["op"] == operation])
        for operation in dict.fromkeys(row["op"] for row in timed)
    }
    return {**_spread(timed), "by_op": by_operation}


def _spread(rows: list[dict[str, Any]]) -> dict[str, Any]:
    worst = min(rows, key=lambda row: row["ratio"])
    return {
        "problems": len(rows),
        "geometric_mean": statistics.geometric_mean(row["ratio"] for row in rows),
        "minimum": worst["ratio"],
        "worst": worst["name"],
    }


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
    return (
        job.name,
        job.operation,
        job.summary(),
        row["winner"],
        format_seconds(row["seconds"]) if "seconds" in row else "-",
        f"{row['gflops']:.1f}" if row.get("gflops") else "-",
        format_seconds(row["peer_seconds"]) if "peer" in row else "-",
        row.get("peer", "-"),
        f"{row['ratio']:.2f}" if "peer" in row else "-",
    )
