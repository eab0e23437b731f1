"""Many decisions in one file, as stable text that reads well in a code review."""

from __future__ import annotations

import json
from collections.abc import Iterable, Sequence
from importlib.resources.abc import Traversable
from pathlib import Path
from typing import Any

from rudatune.store.output_file import write_output
from rudatune.store.protocol import Unread
from rudatune.store.record import (
    FORMAT,
    MAX_DOCUMENT_BYTES,
    Address,
    Damaged,
    Record,
    from_json,
    parse_document,
    to_json,
)


def write_export(
    path: Path, records: Iterable[Record], unread: Sequence[Unread] = (), *, replace: bool = False
) -> int:
    """Merge `records` into the export at `path`, and return how many of its own it keeps.

    One replaces the file's record of that key, unless only that is pinned, or finished. With
    `replace`, nothing of the file is kept, and it need not be an export.

    Raises:
        OSError: The file cannot be written. Or it is left as it was, because it is no export, or
            would lack decisions: those in the parts of the store that are `unread`.
    """
    new, old = by_address(records), list[Record]()
    try:
        old = read_export(path) if path.is_file() and path.stat().st_size else []
    except ValueError as error:
        if not replace:
            raise FileExistsError(
                f"{path} was not written, as it is no export that this release can add to: "
                f"{error}. Choose another file, or replace it with --replace or replace=True."
            ) from None
    lost = {record.address.digest for record in old if replace and record.address not in new}
    for part in unread:
        if part.digest is None or part.digest in lost:
            raise OSError(f"{path} was not written, as it would lack decisions: {part.reason}")
    kept = {
        address: record
        for address, record in by_address([] if replace else old).items()
        if address not in new or record.precedence > new[address].precedence
    }
    write_output(path, export_text((new | kept).values()).encode())
    return len(kept)


def by_address(records: Iterable[Record]) -> dict[Address, Record]:
    """With their strings hashed. If a key then has two, that of release 0.1 gives way."""
    ordered = sorted(records, key=lambda record: record.exact_hardware)
    return {record.address: record for record in map(Record.with_hashed_strings, ordered)}


def export_text(records: Iterable[Record]) -> str:
    """Sorted by address, with a line per field and per trial, and nothing that dates it."""
    ordered = sorted(by_address(records).values(), key=lambda record: record.address)
    decisions = ",\n".join(_decision_text(to_json(record)) for record in ordered)
    return f'{{\n  "format": {FORMAT},\n  "decisions": [\n{decisions}\n  ]\n}}\n'


def read_export(source: Traversable) -> list[Record]:
    """Raises `OSError`, `Damaged` or `LaterFormat`."""
    with source.open("rb") as file:
        data = bytearray()
        while len(data) <= MAX_DOCUMENT_BYTES and (chunk := file.read(1 << 20)):
            data += chunk
    decisions = parse_document(bytes(data)).get("decisions")
    if not isinstance(decisions, list):
        raise Damaged("it has no list of 'decisions'")
    return [from_json(decision) for decision in decisions]


def _decision_text(fields: dict[str, Any]) -> str:
    lines = []
    for name, value in fields.items():
        text = json.dumps(value)
        if name == "trials" and value:
            rows = ",\n".join(f"        {json.dumps(trial)}" for trial in value)
            text = f"[\n{rows}\n      ]"
        lines.append(f'      "{name}": {text}')
    return "    {\n" + ",\n".join(lines) + "\n    }"
