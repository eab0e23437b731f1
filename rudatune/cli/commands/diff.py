"""Compare the winners of two exported files, or of one and the store.

Times differ in every tuning, so they alone are no difference. As with `diff`, the exit status is
0 if there is none, and 1 if there is.

example:
  rudatune diff mylib/tuned.json retuned.json
"""

from __future__ import annotations

import argparse
from typing import Any

from rudatune.cli import options
from rudatune.cli.key_columns import in_key_order
from rudatune.cli.terminal import print_json, say
from rudatune.decision import format_seconds
from rudatune.results import query
from rudatune.store.record import Record


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("old", metavar="OLD", help="an exported file")
    parser.add_argument("new", metavar="NEW", nargs="?", help="another (default: the store)")
    options.add_json_option(parser)
    options.add_decision_options(parser)


def run(args: argparse.Namespace) -> int:
    old, new = (options.records_of(args, [path] if path else []) for path in (args.old, args.new))
    differing, same = query.differences(old, new)
    newest = (next(filter(None, pair[::-1])) for pair in differing.values())
    changes: dict[str, list[Any]] = {"changed": [], "added": [], "removed": []}
    for group, records in query.by_group(newest).items():
        lines = [query.title_of(group)]
        for record in in_key_order(records):
            before, after = differing[record.address]
            kind = "added" if before is None else "removed" if after is None else "changed"
            changes[kind].append(_change(record, before, after))
            winners = " -> ".join(_winner(each) for each in (before, after) if each)
            lines.append(f"  {kind:7}  {record.key_text}: {winners}")
        for line in () if args.json else lines:
            say(line)
    if args.json:
        print_json({**changes, "same": same})
    elif differing:
        say(", ".join(f"{len(found)} {kind}" for kind, found in changes.items()) + f", {same} same")
    else:
        say(f"No differences: {same} the same.")
    return int(bool(differing))


def _winner(record: Record) -> str:
    seconds = query.seconds_of(record, record.winner)
    time = format_seconds(seconds) if seconds else ""
    notes = ", ".join(filter(None, [time, query.state_of(record)]))
    return f"{record.winner} ({notes})" if notes else f"{record.winner}"


def _change(record: Record, before: Record | None, after: Record | None) -> dict[str, Any]:
    address = record.address
    return {
        "tuner": address.tuner,
        "version": address.version,
        "set": address.set_name,
        "hardware": address.hardware,
        "key": record.key_text,
        "old": before and before.winner,
        "new": after and after.winner,
    }
