"""Remove stored decisions, so that they are tuned afresh. Compiled kernels stay.

examples:
  rudatune clear                 all of them
  rudatune clear mylib.softmax   one tuner's
  rudatune clear 3fa81c2e        one, by the id that `rudatune show` prints
"""

from __future__ import annotations

import argparse

from rudatune.cli import options
from rudatune.cli.terminal import complain, counted, say
from rudatune.results import query
from rudatune.settings import resolve


def add_arguments(parser: argparse.ArgumentParser) -> None:
    which = parser.add_mutually_exclusive_group()
    which.add_argument(
        "names", nargs="*", default=[], metavar="WHAT", help="a tuner's whole name, or an id"
    )
    which.add_argument("--all", action="store_true", help="the same as naming nothing")
    parser.add_argument("--dry-run", action="store_true", help="count them, and remove nothing")
    options.add_decision_options(parser)


def run(args: argparse.Namespace) -> int:
    records = options.records_of(args)
    known = {name for r in records for name in (r.address.tuner, query.id_of(r.address))}
    if unknown := [name for name in args.names if name not in known]:
        complain(f"{unknown[0]} is no stored tuner or id; nothing was removed")
        return 1
    if args.names:
        records = [r for r in records if {r.address.tuner, query.id_of(r.address)} & {*args.names}]
    if args.dry_run:
        say(f"Would remove {counted(len(records), 'decision')}.")
        return 0
    with query.opened_store(resolve(call=options.settings_of(args))) as store:
        removed = query.remove(store, records)
    say(f"Removed {counted(removed, 'decision')}.")
    if left := len(records) - removed:
        complain(f"{counted(left, 'decision')} could not be removed")
    return int(bool(left))
