"""All that the commands print. No text is ever read as markup or as a control code."""

from __future__ import annotations

import contextlib
import itertools
import json
import logging
import math
import re
import sys
from collections.abc import Callable, Iterator, Sequence

from rich.cells import cell_len

from rudatune.decision import printable

_LONGEST_MESSAGE = 2000
_CREDENTIALS = re.compile(r"(?<=://)\S*@|(?<=password=)\S+")


def say(text: str = "") -> None:
    print(printable(text))


def _note(message: str) -> None:
    """One line on the standard error."""
    line = " ".join(part.strip() for part in message[:_LONGEST_MESSAGE].splitlines())
    print(printable(f"rudatune: {_CREDENTIALS.sub('***', line)}"), file=sys.stderr)


def complain(message: str) -> None:
    _note(f"error: {message}")


def print_json(document: object) -> None:
    print(json.dumps(document, indent=2))


def print_table(header: Sequence[str], rows: Sequence[Sequence[str]], align: str) -> None:
    """`align` has "<" or ">" for each column. A row is one line, never cut or wrapped."""
    lines = [[printable(cell) for cell in row] for row in [header, *rows]]
    widths = [min(80, max(map(cell_len, column))) for column in zip(*lines, strict=True)]
    for line in lines:
        cells = []
        for cell, width, side in zip(line, widths, align, strict=True):
            gap = " " * (width - cell_len(cell))
            cells.append(cell + gap if side == "<" else gap + cell)
        print("  ".join(cells).rstrip())


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


@contextlib.contextmanager
def progress(verb: str, total: int) -> Iterator[Callable[[str], None]]:
    """Yields a function to call with each finished item's name. A log gets a line per item."""
    # A cluster does the list once for each of its hardware models, so the total may grow.
    counts = ((done, total * math.ceil(done / total)) for done in itertools.count(1))
    if not sys.stderr.isatty():
        yield lambda name: print("[{}/{}]".format(*next(counts)), printable(name), file=sys.stderr)
        return
    from rich import progress as bars
    from rich.console import Console

    columns = (
        bars.TextColumn(verb),
        bars.BarColumn(),
        bars.MofNCompleteColumn(),
        bars.TimeElapsedColumn(),
        bars.TextColumn("{task.description}", markup=False),
    )
    # Drawn between items only: a thread that redraws would disturb the timings.
    console = Console(stderr=True, markup=False, emoji=False, highlight=False)
    with bars.Progress(*columns, console=console, auto_refresh=False, transient=True) as bar:
        task = bar.add_task("", total=total)

        def advance(name: str) -> None:
            done, due = next(counts)
            bar.update(task, completed=done, total=due, description=printable(name), refresh=True)

        yield advance


class _WarningPrinter(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        _note(f"warning: {record.getMessage()}")


@contextlib.contextmanager
def showing_warnings() -> Iterator[None]:
    log, handler = logging.getLogger("rudatune"), _WarningPrinter(logging.WARNING)
    log.addHandler(handler)
    try:
        yield
    finally:
        log.removeHandler(handler)


def say_exported(written: int, kept: int, path: str) -> None:
    others = f", and kept {kept:,} that it had" if kept else ""
    say(f"Wrote {counted(written, 'decision')} to {path}{others}.")
