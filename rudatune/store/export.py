"""Many decisions in one file, as stable text that reads well in a code review."""

from __future__ import annotations

import contextlib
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
    Damaged,
    Record,
    from_json,
    parse_document,
    to_json,
)


def write_export(path: Path, records: Iterable[Record], unread: Sequence[Unread] = ()) -> None:
    """Replace the file at `path`.

    Raises:
        OSError: The file cannot be written. Or it is left as it was, because it would lose
            decisions: a part of the store is `unread`, or a record that the file has is damaged.
    """
    by_digest = {record.address.digest: record for record in records}
    missing: set[str | None] = {None}
    if unread and path.is_file():
        with contextlib.suppress(ValueError):
            missing |= {record.address.digest for record in read_export(path)} - by_digest.keys()
    for part in unread:
        if part.digest in missing:
            raise OSError(f"{path} was not written, as it would lack decisions: {part.reason}")
    write_output(path, export_text(by_digest.values()).encode())


def export_text(records: Iterable[Record]) -> str:
    """Sorted by address, with a line per field and per trial, and nothing that dates it."""
    ordered = sorted(records, key=lambda record: record.address)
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
