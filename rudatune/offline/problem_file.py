"""Reading a file of problems, whose content tells its kind."""

from __future__ import annotations

import re
from collections.abc import Sequence
from pathlib import Path

from rudatune.offline.jobs import Job
from rudatune.offline.miss_file import (
    is_reformatted_recording,
    read_misses,
    read_reformatted_misses,
)
from rudatune.offline.problems.csv_list import find_header, read_csv_list
from rudatune.offline.problems.entries import Entry
from rudatune.offline.problems.json_list import read_json_list
from rudatune.offline.problems.tunableop import is_tunableop, read_tunableop
from rudatune.store.misses import MAX_FILE_BYTES, holds_misses
from rudatune.store.text import decode

_REMARKS = re.compile(r"^(```|//|#).*", re.MULTILINE)  # whole lines: code fences and comments
# In a table, "#" or "//" may also begin a heading or a row's name, as in //models/bert:qkv.
_MAY_BE_A_ROW = re.compile(r"(#|//\S).*?([,;\t|]|( ++\d\S*+){3})")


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
    table, text = _REMARKS.sub(_unless_a_row, text), _REMARKS.sub("", text)
    if not table.strip():
        raise ValueError("it is empty")
    if "\0" in text:
        raise ValueError("it is not text; save it as CSV or JSON")
    if holds_misses(text):
        return read_misses(text)
    if text.lstrip().startswith(("[", "{")):
        if is_reformatted_recording(text):
            return read_reformatted_misses(text)
        try:
            return read_json_list(text)
        except ValueError:
            is_title = "{" not in text and (find_header(table) or is_tunableop(table))
            if not is_title:
                raise
    return read_tunableop(table) if is_tunableop(table) else read_csv_list(table)


def _unless_a_row(remark: re.Match[str]) -> str:
    return remark[0] if _MAY_BE_A_ROW.match(remark[0][:10_000]) else ""
