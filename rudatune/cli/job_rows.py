"""What `tune` and `bench` both print about a job."""

from typing import Any

from rudatune.cli.terminal import complain
from rudatune.decision import format_seconds
from rudatune.offline.jobs import Job


def job_cells(job: Job, row: dict[str, Any]) -> tuple[str, ...]:
    """Its name, operation, problem, winner, time and GFLOP/s."""
    time = "-" if row.get("seconds") is None else format_seconds(row["seconds"])
    speed = f"{row['gflops']:.1f}" if row.get("gflops") else "-"
    return job.name, job.operation, job.summary(), row["winner"], time, speed


def report_failures(rows: list[dict[str, Any]]) -> int:
    """Print the error of each job that failed, and return the exit status."""
    for row in (failed := [row for row in rows if "error" in row]):
        complain(f"{row['name']} ({row['op']}): {row['error']}")
    return int(bool(failed))
