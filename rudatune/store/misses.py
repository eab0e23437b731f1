"""The file that collects misses: one JSON object a line. docs/results.md describes it."""

from __future__ import annotations

import functools
import json
import os
import re
import stat
import time
from pathlib import Path
from typing import Any, BinaryIO

import attrs

from rudatune.interrupts import run_then_release
from rudatune.store.file_lease import FileLease
from rudatune.store.key_format import canonical_json
from rudatune.store.record import FORMAT, Damaged, field_of, parse_document

MAX_FILE_BYTES = 32 << 20
LOCK_SECONDS = 10.0

_FIELD_NAME = re.compile(r'"(format|tuner|inputs|decisions)"\s*:')
_WRITTEN_OPENING = f'{{"format": {FORMAT}, "tuner"'.encode()


@attrs.frozen(kw_only=True)
class Miss:
    """A call that found no result, with enough about its inputs to make up similar ones."""

    tuner: str
    version: str
    set_name: str
    device: str
    threads: int | None  # the setting, if there was one
    key: str  # canonical JSON
    key_text: str
    candidates: tuple[str, ...] = ()
    builder: str = ""  # "module:function", if `init_for_device` built the set
    builder_args: list[Any] = attrs.field(factory=list)
    inputs: list[Any] = attrs.field(factory=list)

    @property
    def identity(self) -> tuple[object, ...]:
        return self.tuner, self.version, self.set_name, self.device, self.threads, self.key


def holds_misses(text: str) -> bool:
    """By the first line, whose fields a tool may have reordered. An export has `decisions`."""
    line = text.lstrip().partition("\n")[0]
    names = set(_FIELD_NAME.findall(line))
    is_export = "decisions" in names and "inputs" not in names
    return line.startswith("{") and names >= {"format", "tuner"} and not is_export


def line_of(miss: Miss) -> bytes:
    fields = {
        "format": FORMAT,
        "tuner": miss.tuner,
        "version": miss.version,
        "set": miss.set_name,
        "device": miss.device,
        "threads": miss.threads,
        "key": json.loads(miss.key),
        "key_text": miss.key_text,
        "candidates": miss.candidates,
        "builder": miss.builder,
        "builder_args": miss.builder_args,
        "inputs": miss.inputs,
    }
    return json.dumps(fields, allow_nan=False).encode() + b"\n"


def miss_in(line: bytes) -> Miss:
    """Raises `Damaged` or `LaterFormat`."""
    document = parse_document(line)
    try:
        key = canonical_json(document["key"])
    except (KeyError, ValueError, RecursionError):
        raise Damaged("'key' is missing or is no key") from None
    texts = "tuner", "version", "device", "key_text", "builder"
    return Miss(
        **{name: field_of(document, name, str) for name in texts},
        set_name=field_of(document, "set", str),
        threads=None if document.get("threads") is None else field_of(document, "threads", int),
        key=key,
        candidates=tuple(map(str, field_of(document, "candidates", list))),
        builder_args=field_of(document, "builder_args", list),
        inputs=field_of(document, "inputs", list),
    )


def is_cut_short(last_line: bytes) -> bool:
    """Whether this, with no newline after it, is what a killed writer left."""
    if not last_line or not _WRITTEN_OPENING.startswith(last_line[: len(_WRITTEN_OPENING)]):
        return False
    try:
        json.loads(last_line)
    except (ValueError, RecursionError):
        return True
    return False


class MissFile:
    """Appends under a file lock, and first reads only what was added since its last append."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._written: set[tuple[object, ...]] = set()
        self._last_line = b""
        self._offset = 0  # of the end of that line

    def add(self, miss: Miss) -> None:
        """Write it unless it is there. Raises `OSError`, or `ValueError` for a foreign file."""
        if self._path.exists() and not stat.S_ISREG(self._path.stat().st_mode):
            raise ValueError("it is not a regular file")
        self._path.parent.mkdir(parents=True, exist_ok=True)
        lease = FileLease(self._path.with_name(f".{self._path.name}.lock"))
        run_then_release(lambda: self._append(miss, lease), lease.release)

    def _append(self, miss: Miss, lease: FileLease) -> None:
        deadline = time.monotonic() + LOCK_SECONDS
        while not lease.acquire():
            if time.monotonic() > deadline:
                raise ValueError("another process keeps it locked")
            time.sleep(0.01)
        # It holds the calls' strings, so a new file is private. An existing one keeps its mode.
        with open(self._path, "a+b", opener=functools.partial(os.open, mode=0o600)) as file:
            self._catch_up(file)
            if miss.identity not in self._written:
                line = line_of(miss)
                if file.seek(0, os.SEEK_END) + len(line) > MAX_FILE_BYTES:
                    raise ValueError(f"it has reached {MAX_FILE_BYTES >> 20} MB")
                file.write(line)

    def _catch_up(self, file: BinaryIO) -> None:
        file.seek(self._offset - len(self._last_line))
        if file.read(len(self._last_line)) != self._last_line:  # it was emptied or replaced
            self._written, self._last_line, self._offset = set(), b"", 0
            file.seek(0)
        added = file.read(MAX_FILE_BYTES + 1)
        if len(added) > MAX_FILE_BYTES:
            raise ValueError(f"it is larger than {MAX_FILE_BYTES >> 20} MB")
        for line in added.splitlines(keepends=True):
            is_whole = line.endswith(b"\n")
            if not is_whole and is_cut_short(line):
                file.truncate(self._offset)
                return
            if line.strip():
                try:
                    self._written.add(miss_in(line).identity)
                except Damaged:
                    if not self._written:
                        raise ValueError("it holds something other than misses") from None
            if not is_whole:  # an editor has dropped the last newline
                file.write(b"\n")
                line += b"\n"
            self._last_line, self._offset = line, self._offset + len(line)
