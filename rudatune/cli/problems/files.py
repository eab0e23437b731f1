"""Reading a file of problems, whose content tells its kind."""

from __future__ import annotations

import codecs
import re
from collections.abc import Sequence
from pathlib import Path

from rudatune.cli.problems.csv_list import find_header, read_csv_list
from rudatune.cli.problems.entries import Entry
from rudatune.cli.problems.jobs import OperationJob
from rudatune.cli.problems.json_list import read_json_list
from rudatune.cli.problems.tunableop import is_tunableop, read_tunableop
from rudatune.cli.recorded.jobs import AuthorJob, read_misses
from rudatune.store.misses import MAX_FILE_BYTES, holds_misses

# Whole lines: a code fence, or a comment. A table's "#" may also head a column of row numbers.
_REMARKS = re.compile(r"^(```|//|#[^,;\t|\n]*+$).*", re.MULTILINE)
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


Listed = Entry | OperationJob | AuthorJob  # a recorded miss is a job already


def read_file(path: Path) -> Sequence[Listed]:
    with path.open("rb") as file:
        data = file.read(MAX_FILE_BYTES + 1)
    try:
        return read_problems(data)
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None


def read_problems(data: bytes) -> Sequence[Listed]:
    """Raises `ValueError`, which names the line where there is one to name."""
    if len(data) > MAX_FILE_BYTES:
        raise ValueError(f"it is larger than {MAX_FILE_BYTES >> 20} MB; split it")
    text = _decode(data).replace("\r\n", "\n").replace("\r", "\n")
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


def _decode(data: bytes) -> str:
    for mark, encoding in _MARKS.items():
        if data.startswith(mark):
            return data.decode(encoding, errors="replace")
    try:
        return data.decode()
    except UnicodeDecodeError:
        return data.decode("cp1252", errors="replace")  # what a spreadsheet on Windows writes
