"""Write the decisions as one HTML page, which needs no other file and no network.

Per tuner, it shows which candidate wins where, each decision's trials, the gain over the
reference, and the candidates that never win or that fail.

examples:
  rudatune report report.html
  rudatune report report.html --from mylib/tuned.json
"""

from __future__ import annotations

import argparse
import io
import sys
from pathlib import Path

from rudatune.cli import options
from rudatune.cli.report.page import page
from rudatune.cli.terminal import counted, say
from rudatune.results.query import decisions_in
from rudatune.store.output_file import write_output

DEFAULT_PATH = "rudatune-report.html"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "paths",
        nargs="*",
        metavar="FILE",
        help=f"the page to write (default: {DEFAULT_PATH}); a .json file is read, as with --from",
    )
    parser.add_argument("--output", "--out", "-o", metavar="FILE", help="the page to write")
    parser.add_argument(
        "--from",
        dest="files",
        action="append",
        default=[],
        metavar="FILE",
        help="an exported file to read in place of the store",
    )
    options.add_decision_options(parser)


def run(args: argparse.Namespace) -> int:
    files = args.files + [path for path in args.paths if path.lower().endswith(".json")]
    outputs = [path for path in [*args.paths, args.output] if path and path not in files]
    if len(outputs) > 1:
        raise ValueError(f"the report is one page, but {' and '.join(outputs)} are named")
    records = decisions_in(options.records_of(args, files))
    if (path := outputs[0] if outputs else DEFAULT_PATH) == "-":
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(encoding="utf-8")  # as the page declares
        print(page(records), end="")
    else:
        write_output(Path(path), page(records).encode())
        say(f"Wrote {counted(len(records), 'decision')} to {path}.")
    return 0
