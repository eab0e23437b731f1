"""Check everything that needs a real GPU, and write what was found to one file.

Run it in a clone, with the extras `test` and `cuda` installed. It uses PyTorch, CuPy, Triton and
compute-sanitizer where they are installed, and no network. The exit status is 0 if all that ran
passed, 1 if a check failed or ran out of time, and 2 if there is no GPU.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from rudatune import emulator
from rudatune.cores import usable_cores
from tests.gpu_check.report import PARTS, summary_lines, tally
from tests.gpu_check.running import ROOT, run_pytest

MINUTES, REHEARSAL_MINUTES = 7.5, 120


def stages(jobs):
    """The parts that run together, their processes, and the share of the time gone at their end.

    Processes that share a GPU disturb each other's times, so what is timed comes last and alone.
    """
    return [
        (["sanitizer", "families", "libraries", "triton", "tests"], jobs, 0.55),
        (["timing tests"], min(jobs, 4), 0.66),
        (["autotune", "backend"], 1, 0.76),
        (["ratios"], 1, 1.0),
    ]


def parse_arguments():
    parser = argparse.ArgumentParser("python -m tests.gpu_check", description=__doc__)
    add = parser.add_argument
    add("--output", type=Path, default="gpu-check.json", help="default: %(default)s")
    add("--rehearse", action="store_true", help="run on the emulator, with tiny sizes")
    add("--only", nargs="+", choices=list(PARTS), default=list(PARTS), help="run just these parts")
    add("-k", dest="keywords", help="run just the checks that match, as in pytest")
    add("--minutes", type=float, help=f"the time limit (default: {MINUTES})")
    add("--jobs", type=int, default=min(usable_cores(), 16), help="default: %(default)s")
    args = parser.parse_args()
    if args.minutes is None:
        args.minutes = REHEARSAL_MINUTES if args.rehearse else MINUTES
    if args.jobs < 1 or not args.minutes > 0:
        parser.error("--jobs and --minutes must be above 0")
    return args


def refuse(reason):
    print(f"gpu_check: {reason}", file=sys.stderr)
    sys.exit(2)


def read_versions(environment, rehearse):
    """In a child, so that this process survives whatever the driver does."""
    command = [sys.executable, "-m", "tests.gpu_check.versions"]
    try:
        child = subprocess.run(
            command, cwd=ROOT, env=environment, capture_output=True, text=True, timeout=120
        )
    except subprocess.TimeoutExpired:
        refuse("the GPU did not open within two minutes")
    advice = "Nothing was checked. To rehearse on the emulator, pass --rehearse."
    if child.returncode:
        refuse(f"no GPU can be used: {child.stderr.strip()[-1000:]}\n{advice}")
    versions = json.loads(child.stdout.splitlines()[-1])
    if versions["emulated"] and not rehearse:
        refuse(f"this process is emulated, and a real GPU is needed.\n{advice}")
    return versions


def main():
    args, started = parse_arguments(), time.monotonic()
    environment = dict(os.environ)
    if args.rehearse:
        environment |= emulator.child_environment("sm_90", devices=2, driver="13.0")
        environment |= {"RUDATUNE_TEST_REHEARSAL": "1", "TRITON_INTERPRET": "1"}
    versions, checks, logs = read_versions(environment, args.rehearse), [], {}

    def write_report(finished):
        report = {"rehearsal": args.rehearse, "finished": finished, "versions": versions}
        report |= {"seconds": round(time.monotonic() - started), **tally(checks), "logs": logs}
        args.output.write_text(json.dumps(report, indent=1) + "\n", encoding="utf-8")
        return report

    try:
        write_report(finished=False)
    except OSError as error:
        refuse(f"cannot write {args.output}: {error.strerror}")
    options = ["-k", args.keywords] if args.keywords else []
    options += ["-m", "not slow"] if args.rehearse else []
    with tempfile.TemporaryDirectory(prefix="gpu-check-") as kernels:
        environment["RUDATUNE_TEST_KERNELS"] = kernels
        for parts, jobs, share in stages(args.jobs):
            if chosen := {name: PARTS[name] for name in parts if name in args.only}:
                print(f"checking: {', '.join(chosen)}", file=sys.stderr, flush=True)
                deadline = started + share * 60 * args.minutes
                found, log = run_pytest(chosen, options, environment, jobs, deadline)
                checks += found
                logs[", ".join(chosen)] = log
                write_report(finished=False)
    report = write_report(finished=True)
    print(*summary_lines(report), f"The report is in {args.output}.", sep="\n")
    return 0 if report["passed"] else 1


if __name__ == "__main__":
    sys.exit(main())
