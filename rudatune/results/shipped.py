"""Results that came with a package."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from importlib.resources.abc import Traversable

from rudatune.decision import printable
from rudatune.devices.cpu import WITHOUT_JIT
from rudatune.log import log
from rudatune.results.addresses import may_answer
from rudatune.results.cache import Result
from rudatune.results.request import Request
from rudatune.results.thread_counts import distance, model_of
from rudatune.store.export import read_export
from rudatune.store.record import Address, Record


class Shipped:
    """Exported files of results. They are read when the first key is missed."""

    def __init__(self, files: Sequence[Traversable]) -> None:
        self._files = files
        self._entries: dict[Address, Result] = {}

    def find(self, request: Request) -> Result | None:
        for record in self._matches(request.address._replace(hardware=""), request):
            entry = self._entries.setdefault(record.address, Result(record, "shipped"))
            if entry.winner_in(request):
                return entry
        return None

    def of_tuner(self, request: Request) -> Iterator[tuple[Record, bool]]:
        """The tuner's records, each with whether it is the one that answers here for its key."""
        own = request.address
        for address, records in self._records.items():
            if address.tuner == own.tuner:
                best = self._matches(address, request)[:1]
                yield from ((record, True) for record in best)
                if not best:
                    yield records[0], False

    def _matches(self, address: Address, request: Request) -> list[Record]:
        """Those of the same model, then of the same architecture, each by thread count."""
        hardware, device = request.address.hardware, request.device
        own = {each.hardware for each in (request.address, *request.fallbacks)}
        found = [
            record
            for record in self._records.get(address, [])
            if (record.address.hardware in own and may_answer(record, request.address))
            or (
                record.arch == device.arch
                and _is_real(record.address.hardware) == _is_real(hardware)
                and (WITHOUT_JIT in hardware or WITHOUT_JIT not in record.address.hardware)
            )
        ]
        return sorted(
            found,
            key=lambda record: (
                model_of(record.address.hardware) != model_of(hardware),
                device.name not in record.address.hardware,
                distance(hardware, record.address.hardware),
                record.address.hardware,
            ),
        )

    @functools.cached_property
    def _records(self) -> dict[Address, list[Record]]:
        by_key = defaultdict(list)
        for file in self._files:
            try:
                for record in map(Record.with_hashed_strings, read_export(file)):
                    by_key[record.address._replace(hardware="")].append(record)
            except (OSError, ValueError) as error:
                log.warning("%s", printable(f"ignoring the shipped results {file}: {error}"))
        return by_key


def _is_real(hardware: str) -> bool:
    """An emulator has a real architecture, but its clock says nothing about it."""
    return "emulated" not in hardware.lower()
