"""Merge exported files into the store, or into one file.

Where files hold the same key for the same hardware, a pinned decision beats a tuned one, a
finished one an unfinished one, and then the faster winner stays, whatever the files' order.
It replaces a stored decision unless only the stored one is pinned, or finished.
The same holds for the decisions of an existing --output file.

examples:
  rudatune import a100.json h100.json
  rudatune import a100.json h100.json --output mylib/tuned.json
"""

from __future__ import annotations

import argparse
from pathlib import Path

from rudatune.cli import options
from rudatune.cli.terminal import complain, counted, say, say_exported
from rudatune.results import query
from rudatune.results.merge import import_records, merge
from rudatune.settings import resolve
from rudatune.store.export import write_export


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("files", nargs="+", metavar="FILE", help="written by `rudatune export`")
    parser.add_argument(
        "--output", "--out", "-o", metavar="FILE", help="write this file, and leave the store alone"
    )
    options.add_replace_option(parser)
    options.add_decision_options(parser)


def run(args: argparse.Namespace) -> int:
    records = []
    for best, others in merge(options.records_of(args, args.files)):
        records.append(best)
        if others:
            place = f"{query.title_of(best.address)}, key {best.key_text}"
            say(f"{place}: kept {best.winner} over {', '.join(others)}")
    if args.output:
        kept = write_export(Path(args.output), records, replace=args.replace)
        say_exported(len(records), kept, args.output)
        return 0
    with query.opened_store(resolve(call=options.settings_of(args))) as store:
        counts = import_records(store, records)
    details = ", ".join(f"{count} {what}" for what, count in counts.items() if count)
    say(f"Read {counted(len(records), 'decision')}{': ' if details else ''}{details}.")
    if lost := len(records) - sum(counts.values()):
        complain(f"{counted(lost, 'decision')} could not be stored")
    return int(bool(lost))
