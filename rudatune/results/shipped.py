"""Results that came with a package."""

from __future__ import annotations

import functools
import os
from collections import defaultdict
from importlib.resources.abc import Traversable
from pathlib import Path

from rudatune.decision import printable
from rudatune.log import log
from rudatune.results.request import Request
from rudatune.store.export import read_export
from rudatune.store.record import Address, Record

ShippedFile = str | os.PathLike[str] | Traversable


class Shipped:
    """An exported file of results. It is read when the first key is missed."""

    def __init__(self, source: ShippedFile) -> None:
        if isinstance(source, str | os.PathLike):
            source = Path(source).absolute()
        elif not hasattr(source, "open"):
            raise TypeError(f"shipped is a path or a package resource, not {type(source).__name__}")
        self._source = source

    def matches(self, request: Request) -> list[Record]:
        """Those of the same model, then of the same architecture, the most alike first."""
        hardware, device = request.address.hardware, request.device
        found = [
            record
            for record in self._records.get(request.address._replace(hardware=""), [])
            if record.address.hardware == hardware
            or (
                record.arch == device.arch
                and _is_real(record.address.hardware) == _is_real(hardware)
            )
        ]
        return sorted(
            found,
            key=lambda record: (
                record.address.hardware != hardware,
                device.name not in record.address.hardware,
                record.address.hardware,
            ),
        )

    @functools.cached_property
    def _records(self) -> dict[Address, list[Record]]:
        by_key = defaultdict(list)
        try:
            for record in read_export(self._source):
                by_key[record.address._replace(hardware="")].append(record)
        except (OSError, ValueError) as error:
            log.warning("%s", printable(f"ignoring the shipped results {self._source}: {error}"))
        return by_key


def _is_real(hardware: str) -> bool:
    """An emulator has a real architecture, but its clock says nothing about it."""
    return "emulated" not in hardware.lower()
