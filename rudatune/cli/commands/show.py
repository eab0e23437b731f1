"""List the stored decisions, or explain one: every trial, with its time or why it lost.

examples:
  rudatune show                 list them all, each with its id
  rudatune show 3fa81c2e        explain one
  rudatune show mylib.softmax   list one tuner's
  rudatune show results.json    list those of an exported file
"""

from __future__ import annotations

import argparse
from pathlib import Path

from rudatune.cli import options, stored
from rudatune.cli.key_columns import in_key_order, key_columns
from rudatune.cli.terminal import complain, counted, print_json, print_table, say
from rudatune.decision import explain, format_seconds
from rudatune.store.record import Record, to_json

_SHORTEST_ID = 4


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "words",
        nargs="*",
        metavar="WHAT",
        help="an id, an exported file, or a part of a tuner's name, a set's, a key or a winner",
    )
    parser.add_argument(
        "--explain", "--trials", "-v", action="store_true", help="explain each decision found"
    )
    options.add_json_option(parser)
    stored.add_filters(parser)
    options.add_store_options(parser)


def run(args: argparse.Namespace) -> int:
    files = [word for word in args.words if word.lower().endswith(".json") or _is_file(word)]
    words = [word for word in args.words if word not in files]
    if files:
        records = stored.filtered((r for f in files for r in stored.exported_records(f)), args)
    else:
        records = stored.stored_records(args)
    for word in words:
        records = _matching(records, word)
    if not records and (words or stored.is_filtered(args)):
        complain(f"no decision matches {' '.join(words) or 'these options'}")
        return 1
    if args.json:
        listed = [{"id": stored.id_of(r), "winner": r.winner, **to_json(r)} for r in records]
        print_json({"decisions": listed})
    elif not records:
        say("No decisions are stored.")
    elif args.explain or (words and len(records) == 1):
        for record in records:
            _explain(record)
    else:
        _list(records)
    return 0


def _is_file(word: str) -> bool:
    try:
        return Path(word).is_file()
    except OSError:  # too long for a name
        return False


def _matching(records: list[Record], word: str) -> list[Record]:
    def texts(record: Record) -> list[str]:
        return [stored.title_of(record.address), record.key_text, record.winner or ""]

    by_id = [r for r in records if len(word) >= _SHORTEST_ID and r.address.digest.startswith(word)]
    if by_id and (len(word) >= stored.ID_LENGTH or not word.isdigit()):
        return by_id
    return (
        [r for r in records if word in (r.address.tuner, r.address.set_name, r.key_text)]
        or [r for r in records if any(word.lower() in text.lower() for text in texts(r))]
        or by_id
    )


def _list(records: list[Record]) -> None:
    for group, members in stored.by_group(records).items():
        members = in_key_order(members)
        headings, keys = key_columns(members)
        rows = []
        for record, key in zip(members, keys, strict=True):
            seconds, gain = stored.seconds_of(record, record.winner), stored.gain_of(record)
            time = "-" if seconds is None else format_seconds(seconds)
            result = record.winner or "-", time, f"{gain:.1f}x" if gain else "-"
            rows.append((stored.id_of(record), *key, *result, stored.state_of(record)))
        say(stored.title_of(group))
        header = ("id", *headings, "winner", "time", "gain", "")
        print_table(header, rows, "<" * len(headings) + "<<>><")
        say()
    say(f"{counted(len(records), 'decision')}. `rudatune show ID` explains one.")


def _explain(record: Record) -> None:
    state = stored.state_of(record)
    say(stored.title_of(record.address))
    say(f"id:        {stored.id_of(record)}")
    say(f"key:       {record.key_text}")
    say(f"winner:    {record.winner or 'none'}{f' ({state})' if state else ''}")
    say(f"reference: {record.reference or 'none'}")
    say(f"toolchain: {record.toolchain or 'none'}")
    say()
    if record.trials:
        rows = explain(record.winner, record.trials)
        print_table(("candidate", "status", "time", "why"), rows, "<<><")
        say()
