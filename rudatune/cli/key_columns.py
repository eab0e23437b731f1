"""Long keys as table columns, with only the fields that tell one row from another."""

from __future__ import annotations

import re
from collections.abc import Sequence

from rudatune.store.record import Record

LONGEST_WHOLE_KEY = 80

_TOKEN = re.compile(r"""'(?:\\.|[^'\\])*+'|"(?:\\.|[^"\\])*+"|[()\[\]{},]""")
_LONGEST_SPLIT = 2000


def in_key_order(records: Sequence[Record]) -> list[Record]:
    """By the text of their keys, with 64 before 128."""
    return sorted(
        records, key=lambda r: re.sub(r"\d+", lambda digits: digits[0].zfill(20), r.key_text[:2000])
    )


def key_columns(records: Sequence[Record]) -> tuple[list[str], list[list[str]]]:
    """The headings, and each record's cells."""
    texts = [record.key_text for record in records]
    whole = ["key"], [[text] for text in texts]
    if len(texts) < 2 or max(map(len, texts)) <= LONGEST_WHOLE_KEY:
        return whole
    rows = [_named_fields(text) for text in texts]
    names = list(rows[0])
    if any(list(row) != names for row in rows):
        return whole
    varying = [name for name in names if len({row[name] for row in rows}) > 1]
    for count in range(1, len(varying) + 1):
        cells = [[row[name] for name in varying[:count]] for row in rows]
        if len(set(map(tuple, cells))) == len(rows):
            return varying[:count], cells
    return whole


def _named_fields(text: str) -> dict[str, str]:
    """Those of `Name(field=value, ...)`; none for a text of another form."""
    if len(text) > _LONGEST_SPLIT or not (opening := re.match(r"\w+\(", text)):
        return {}
    fields, depth, start = {}, 1, opening.end()
    for token in _TOKEN.finditer(text, start):
        depth += (token[0] in "([{") - (token[0] in ")]}")
        if (depth == 1 and token[0] == ",") or depth == 0:
            name, _, value = text[start : token.start()].strip().partition("=")
            fields[name], start = value, token.end()
    return fields
