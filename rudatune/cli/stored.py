"""The decisions that a command is to work on: from the store or from exported files."""

from __future__ import annotations

import argparse
import contextlib
import logging
from collections.abc import Iterable, Iterator
from pathlib import Path

from rudatune.cli.options import settings_of
from rudatune.settings import resolve
from rudatune.store.choose import open_store
from rudatune.store.export import read_export
from rudatune.store.protocol import Store
from rudatune.store.record import Address, Record
from rudatune.store.redis_server import Unavailable
from rudatune.store.redis_store import RedisStore

ID_LENGTH = 8


def add_filters(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("which decisions (default: all)")
    group.add_argument("--tuner", action="append", metavar="NAME", help="as in rudatune.ops")
    group.add_argument("--tuner-version", metavar="VERSION")
    group.add_argument("--set", "--op", dest="set_name", metavar="NAME", help="as in dgrad")
    group.add_argument("--hardware", metavar="TEXT", help="a part of the hardware's description")


def filtered(records: Iterable[Record], args: argparse.Namespace) -> list[Record]:
    def is_wanted(address: Address) -> bool:
        return (
            (not args.tuner or address.tuner in args.tuner)
            and args.tuner_version in (None, address.version)
            and args.set_name in (None, address.set_name, *address.set_name.split("."))
            and (args.hardware or "").lower() in address.hardware.lower()
        )

    return sorted((r for r in records if is_wanted(r.address)), key=lambda r: r.address)


def is_filtered(args: argparse.Namespace) -> bool:
    given = args.tuner, args.tuner_version, args.set_name, args.hardware
    return any(value is not None for value in given)


@contextlib.contextmanager
def opened_store(args: argparse.Namespace) -> Iterator[Store]:
    """A call can do without its server. A command that was aimed at one fails without it."""

    def is_no_warning_of_loss(record: logging.LogRecord) -> bool:
        return record.module != "redis_server"

    log = logging.getLogger("rudatune")
    log.addFilter(is_no_warning_of_loss)
    try:
        store = open_store(resolve(call=settings_of(args)))
        _check_server(store)
        yield store
        _check_server(store)
    finally:
        log.removeFilter(is_no_warning_of_loss)


def stored_records(args: argparse.Namespace) -> list[Record]:
    with opened_store(args) as store:
        return filtered(store.records(), args)


def exported_records(path: str) -> list[Record]:
    try:
        return read_export(Path(path))
    except ValueError as error:
        raise ValueError(f"{path} cannot be read as exported results: {error}") from None


def id_of(record: Record) -> str:
    return record.address.digest[:ID_LENGTH]


def title_of(address: Address) -> str:
    name = "/".join(filter(None, [address.tuner, address.set_name]))
    version = f" (version {address.version})" if address.version else ""
    return f"{name}{version} on {address.hardware}"


def state_of(record: Record) -> str:
    return "pinned" if record.pinned else "" if record.finished else "unfinished"


def seconds_of(record: Record, name: str | None) -> float | None:
    return next((trial.seconds for trial in record.trials if trial.name == name), None)


def gain_of(record: Record) -> float | None:
    """The reference's time over the winner's."""
    reference, winner = seconds_of(record, record.reference), seconds_of(record, record.winner)
    return min(reference / winner, 1e300) if reference and winner else None


def by_group(records: Iterable[Record]) -> dict[Address, list[Record]]:
    """By tuner, version, set and hardware."""
    groups: dict[Address, list[Record]] = {}
    for record in records:
        groups.setdefault(record.address._replace(key=""), []).append(record)
    return groups


def _check_server(store: Store) -> None:
    if isinstance(store, RedisStore):
        with contextlib.suppress(Unavailable):
            store.server.send("PING")
        if store.server.trouble:
            raise ConnectionError(store.server.trouble)
