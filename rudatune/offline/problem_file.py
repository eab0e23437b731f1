"""Reading a file of problems, whose content tells its kind."""

from __future__ import annotations

import re
from collections.abc import Sequence
from pathlib import Path

from rudatune.offline.jobs import Job
from rudatune.offline.miss_file import read_misses
from rudatune.offline.problems.csv_list import find_header, read_csv_list
from rudatune.offline.problems.entries import Entry
from rudatune.offline.problems.json_list import read_json_list
from rudatune.offline.problems.tunableop import is_tunableop, read_tunableop
from rudatune.store.misses import MAX_FILE_BYTES, holds_misses
from rudatune.store.text import decode

# Whole lines: a code fence, or a comment. A table's "#" may also head a column of row numbers.
_REMARKS = re.compile(r"^(```|//|#[^,;\t|\n]*+$).*", re.MULTILINE)


def read_file(path: Path) -> Sequence[Entry | Job]:
    """As `read_problems`, with the path in errors. Raises `OSError` too."""
    with path.open("rb") as file:
        data = file.read(MAX_FILE_BYTES + 1)
    try:
        return read_problems(data)
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None


def read_problems(data: bytes) -> Sequence[Entry | Job]:
    """The problems in JSON, CSV, a TunableOp file or recorded misses.

    Raises:
        ValueError: The data is none of these, or a row is bad. The message names the line.
    """
    if len(data) > MAX_FILE_BYTES:
        raise ValueError(f"it is larger than {MAX_FILE_BYTES >> 20} MB; split it")
    text = decode(data).replace("\r\n", "\n").replace("\r", "\n")
    text = text.replace("\N{ZERO WIDTH NO-BREAK SPACE}", "").rstrip("\x1a")
    text = _REMARKS.sub("", text)
    if not text.strip():
        raise ValueError("it is empty")
    if "\0" in text:
        raise ValueError("it is not text; save it as CSV or JSON")
    if holds_misses(text):
        return read_misses(text)
    if text.lstrip()[0] in "[{":
        try:
            return read_json_list(text)
        except ValueError:
            is_title = "{" not in text and (find_header(text) or is_tunableop(text))
            if not is_title:
                raise
    return read_tunableop(text) if is_tunableop(text) else read_csv_list(text)
