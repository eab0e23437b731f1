"""Compare the winners of two exported files, or of one and the store.

Times differ in every tuning, so they alone are no difference. As with `diff`, the exit status is
0 if there is none, and 1 if there is.

example:
  rudatune diff mylib/tuned.json retuned.json
"""

from __future__ import annotations

import argparse
from typing import Any

from rudatune.cli import options, stored
from rudatune.cli.key_columns import in_key_order
from rudatune.cli.terminal import print_json, say
from rudatune.decision import format_seconds
from rudatune.store.record import Record


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("old", metavar="OLD", help="an exported file")
    parser.add_argument("new", metavar="NEW", nargs="?", help="another (default: the store)")
    options.add_json_option(parser)
    stored.add_filters(parser)
    options.add_store_options(parser)


def run(args: argparse.Namespace) -> int:
    def read(path: str | None) -> list[Record]:
        if path is None:
            return stored.stored_records(args)
        return stored.filtered(stored.exported_records(path), args)

    old, new = ({r.address: r for r in read(path) if r.winner} for path in (args.old, args.new))
    every = sorted((old | new).values(), key=lambda record: record.address)
    differing = [r for r in every if _choice(old.get(r.address)) != _choice(new.get(r.address))]
    changes: dict[str, list[Any]] = {"changed": [], "added": [], "removed": []}
    for group, records in stored.by_group(differing).items():
        lines = [stored.title_of(group)]
        for record in in_key_order(records):
            before, after = old.get(record.address), new.get(record.address)
            kind = "added" if before is None else "removed" if after is None else "changed"
            changes[kind].append(_change(record, before, after))
            winners = " -> ".join(_winner(each) for each in (before, after) if each)
            lines.append(f"  {kind:7}  {record.key_text}: {winners}")
        for line in () if args.json else lines:
            say(line)
    same = len(every) - len(differing)
    if args.json:
        print_json({**changes, "same": same})
    elif differing:
        say(", ".join(f"{len(found)} {kind}" for kind, found in changes.items()) + f", {same} same")
    else:
        say(f"No differences: {same} the same.")
    return int(bool(differing))


def _choice(record: Record | None) -> tuple[str | None, bool] | None:
    return None if record is None else (record.winner, record.pinned)


def _winner(record: Record) -> str:
    seconds = stored.seconds_of(record, record.winner)
    notes = [format_seconds(seconds) if seconds else "", stored.state_of(record)]
    return (
        f"{record.winner} ({', '.join(filter(None, notes))})" if any(notes) else f"{record.winner}"
    )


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
