"""List the stored decisions, or explain one: every trial, with its time or why it lost.

examples:
  rudatune show                 list them all, each with its id
  rudatune show 3fa81c2e        explain one
  rudatune show mylib.softmax   list one tuner's
  rudatune show results.json    list those of an exported file
"""

from __future__ import annotations

import argparse
from os.path import isfile  # unlike Path.is_file, it takes a word too long for a name

from rudatune.cli import options
from rudatune.cli.key_columns import in_key_order, key_columns
from rudatune.cli.terminal import complain, counted, print_json, print_table, say
from rudatune.decision import explain, format_seconds
from rudatune.results import query
from rudatune.results.prediction.accuracy import accuracy_of
from rudatune.store.record import Record, to_json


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
    options.add_decision_options(parser)


def run(args: argparse.Namespace) -> int:
    files = [word for word in args.words if word.lower().endswith(".json") or isfile(word)]  # noqa: PTH113
    words = [word for word in args.words if word not in files]
    records = query.decisions_in(options.records_of(args, files))
    for word in words:
        records = query.search(records, word)
    if not records and (words or options.filter_of(args) != query.Filter()):
        complain(f"no decision matches {' '.join(words) or 'these options'}")
        return 1
    if args.json:
        listed = [{"id": query.id_of(r.address), "winner": r.winner, **to_json(r)} for r in records]
        print_json({"decisions": listed})
    elif not records:
        say("No decisions are stored.")
    elif args.explain or (words and len(records) == 1):
        for record in records:
            _explain(record)
    else:
        _list(records)
    return 0


def _list(records: list[Record]) -> None:
    for group, members in query.by_group(records).items():
        members = in_key_order(members)
        headings, keys = key_columns(members)
        rows = []
        for record, key in zip(members, keys, strict=True):
            seconds, gain = query.seconds_of(record, record.winner), query.gain_of(record)
            time = "-" if seconds is None else format_seconds(seconds)
            result = record.winner or "-", time, f"{gain:.1f}x" if gain else "-"
            rows.append((query.id_of(record.address), *key, *result, query.state_of(record)))
        say(query.title_of(group))
        header = ("id", *headings, "winner", "time", "gain", "")
        print_table(header, rows, "<" * len(headings) + "<<>><")
        if accuracy := accuracy_of(members):
            say(str(accuracy))
        say()
    say(f"{counted(len(records), 'decision')}. `rudatune show ID` explains one.")


def _explain(record: Record) -> None:
    state = query.state_of(record)
    say(query.title_of(record.address))
    say(f"id:        {query.id_of(record.address)}")
    say(f"key:       {record.key_text}")
    say(f"winner:    {record.winner or 'none'}{f' ({state})' if state else ''}")
    say(f"reference: {record.reference or 'none'}")
    say(f"toolchain: {record.toolchain or 'none'}")
    if record.winner is not None:
        for number, line in enumerate(query.passes_of(record)):
            say(f"{'' if number else 'passed on:':11}{line}")
    say()
    if record.trials:
        rows = explain(record.winner, record.trials)
        print_table(("candidate", "status", "time", "why"), rows, "<<><")
        say()
