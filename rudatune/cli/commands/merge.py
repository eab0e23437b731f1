"""Merge exported files into the store, or into one file.

Where files hold the same key for the same hardware, a pinned decision beats a tuned one, a
finished one an unfinished one, and then the faster winner stays, whatever the files' order.
It replaces a stored decision unless only the stored one is pinned, or finished.

examples:
  rudatune import a100.json h100.json
  rudatune import a100.json h100.json --output mylib/tuned.json
"""

from __future__ import annotations

import argparse
import math
from collections.abc import Iterable
from pathlib import Path

from rudatune.cli import options, stored
from rudatune.cli.terminal import complain, counted, say
from rudatune.store.export import write_export
from rudatune.store.record import Address, Record, dumps


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("files", nargs="+", metavar="FILE", help="written by `rudatune export`")
    parser.add_argument(
        "--output", "--out", "-o", metavar="FILE", help="write this file, and leave the store alone"
    )
    stored.add_filters(parser)
    options.add_store_options(parser)


def run(args: argparse.Namespace) -> int:
    read = [record for path in args.files for record in stored.exported_records(path)]
    records = _merged(stored.filtered(read, args))
    if args.output:
        write_export(Path(args.output), records)
        say(f"Wrote {counted(len(records), 'decision')} to {args.output}.")
        return 0
    counts = dict.fromkeys(["new", "replaced", "unchanged", "left as stored"], 0)
    with stored.opened_store(args) as store:
        for record in records:
            standing = store.load(record.address)
            if standing == record:
                counts["unchanged"] += 1
            elif standing and _standing(standing) > _standing(record):
                counts["left as stored"] += 1
            elif store.save(record):
                counts["replaced" if standing else "new"] += 1
    details = ", ".join(f"{count} {what}" for what, count in counts.items() if count)
    say(f"Read {counted(len(records), 'decision')}{': ' if details else ''}{details}.")
    if lost := len(records) - sum(counts.values()):
        complain(f"{counted(lost, 'decision')} could not be stored")
    return int(bool(lost))


def _merged(records: Iterable[Record]) -> list[Record]:
    rivals: dict[Address, list[Record]] = {}
    for record in records:
        rivals.setdefault(record.address, []).append(record)
    merged = []
    for same_key in rivals.values():
        merged.append(best := max(same_key, key=_merit))
        if others := sorted({str(r.winner) for r in same_key if r.winner != best.winner}):
            place = f"{stored.title_of(best.address)}, key {best.key_text}"
            say(f"{place}: kept {best.winner} over {', '.join(others)}")
    return merged


def _standing(record: Record) -> tuple[bool, bool]:
    return record.pinned, record.finished and record.winner is not None


def _merit(record: Record) -> tuple[tuple[bool, bool], float, bytes]:
    seconds = stored.seconds_of(record, record.winner)
    return _standing(record), -math.inf if seconds is None else -seconds, dumps(record)
