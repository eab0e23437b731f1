"""Problems as a table with a header, saved by a program or by a spreadsheet."""

from __future__ import annotations

import csv
import io
from collections.abc import Iterator

from rudatune.log import log
from rudatune.offline.problems.entries import MAX_FIELDS, BadLine, Entry
from rudatune.offline.problems.fields import (
    CONV_FIELDS,
    entry_of,
    field_named,
    names_a_problem,
    warn_of_ignored,
)

DELIMITERS = ",;\t|"
HEADER_SEARCH_LINES = 100

_TOTALS = ("total", "totals", "grand total")


def read_csv_list(text: str) -> list[Entry]:
    if (found := find_header(text)) is None:
        raise ValueError(
            f"there is no header in its first {HEADER_SEARCH_LINES} lines: a list of convolutions "
            f"needs the columns {', '.join(CONV_FIELDS)}, and one of GEMMs needs m, n, k"
        )
    header_line, delimiter = found
    rows = _rows(text.split("\n", header_line - 1)[-1], delimiter, header_line)
    _, header = next(rows)
    names = list(map(field_named, header))
    while header and not header[-1].strip():
        header.pop()
    entries: list[Entry] = []
    ignored: dict[str, None] = {}
    for line, cells in rows:
        if not "".join(cells).strip() or cells[: len(header)] == header:  # as in joined files
            continue
        lacking = next(filter(None, names[len(cells) :]), None)
        if cells[0].startswith(("#", "//")) and (lacking or names[0] not in ("name", None)):
            continue  # a comment, or a row that is commented out
        if cells[0].strip(" :").lower() in _TOTALS:
            log.warning("left out line %d, which sums up the others", line)
            continue
        if "".join(cells[len(header) :]).strip():
            raise BadLine(
                line,
                f"it has {len(cells)} cells, and the header has {len(header)}; "
                f"put quotes around a cell that holds {delimiter!r}",
            )
        if lacking:
            raise BadLine(line, f"it ends before the column {lacking}")
        entries.append(entry_of(zip(header, cells, strict=False), line, len(entries) + 1, ignored))
    warn_of_ignored(ignored)
    return entries


def find_header(text: str) -> tuple[int, str] | None:
    """Its line, and the delimiter. Whatever stands above it is a title."""
    lines = text.split("\n", HEADER_SEARCH_LINES)[:HEADER_SEARCH_LINES]
    for number, line in enumerate(lines, start=1):
        for delimiter in DELIMITERS + " ":
            rows = csv.reader([line[:10_000]], delimiter=delimiter, skipinitialspace=True)
            if names_a_problem(set(map(field_named, next(rows, [])))):
                return number, delimiter
    return None


def _rows(text: str, delimiter: str, first_line: int) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    line = first_line
    try:
        for cells in reader:
            if "".join(cells[MAX_FIELDS:]).strip():
                raise BadLine(line, f"it has more than {MAX_FIELDS} cells")
            if any(_holds_rows(cell, delimiter) for cell in cells):
                raise BadLine(line, "a cell runs on into the next rows; is a quote left open?")
            yield line, _rejoined(cells[:MAX_FIELDS])
            line = first_line + reader.line_num
    except csv.Error as error:
        raise BadLine(line, f"{error}; is a quote left open?") from None


def _holds_rows(cell: str, delimiter: str) -> bool:
    """A cell may have several lines, but only a problem has three whole numbers among them."""
    if "\n" not in cell.strip():
        return False
    parts = cell.replace("\n", delimiter).split(delimiter)
    return sum(part.strip(' "[]()')[:1].isdecimal() for part in parts) >= 3


def _rejoined(cells: list[str]) -> list[str]:
    """A list typed without quotes, as in `[3, 3]`, has been split at its commas."""
    groups: list[list[str]] = []
    depth = 0
    for cell in cells:
        if depth > 0:
            groups[-1].append(cell)
        else:
            groups.append([cell])
        if depth > 0 or cell.startswith(("[", "(")):
            depth = max(0, depth + sum(map(cell.count, "[(")) - sum(map(cell.count, "])")))
    return cells if depth else [",".join(group) for group in groups]
