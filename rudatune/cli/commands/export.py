"""Write stored decisions to one file, for `LocalTuner(shipped=...)` or `rudatune import`.

An existing export keeps its other decisions, and any other file is refused.
The same decisions always give the same text, so the file can live under version control.

example:
  rudatune export mylib/tuned.json --tuner mylib.softmax
"""

from __future__ import annotations

import argparse
from pathlib import Path

from rudatune.cli import options
from rudatune.cli.terminal import complain, say_exported
from rudatune.results import query
from rudatune.store.export import export_text, write_export
from rudatune.store.protocol import Unread


def add_arguments(parser: argparse.ArgumentParser) -> None:
    target = parser.add_mutually_exclusive_group()
    target.add_argument("file", nargs="?", metavar="FILE", help="default: the standard output")
    target.add_argument("--output", "--out", "-o", metavar="FILE", help="the same as FILE")
    options.add_replace_option(parser)
    options.add_decision_options(parser)


def run(args: argparse.Namespace) -> int:
    unread: list[Unread] = []
    records = [r for r in options.records_of(args, unread=unread) if r.winner is not None]
    if not records:
        is_filtered = options.filter_of(args) != query.Filter()
        reason = "no decision matches" if is_filtered else "no decisions are stored"
        complain(f"{reason}, so nothing was written")
        return 1
    if (path := args.file or args.output) in (None, "-"):
        print(export_text(records), end="")
    else:
        kept = write_export(Path(path), records, unread, replace=args.replace)
        say_exported(len(records), kept, path)
    return 0
