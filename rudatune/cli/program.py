"""Choosing the command, and turning whatever ends it into an exit status."""

from __future__ import annotations

import argparse
import importlib
import io
import os
import sys
from collections.abc import Sequence
from typing import NoReturn

from rudatune import __version__
from rudatune.cli.terminal import complain, showing_warnings

# A command's module is imported only when it is chosen. `emulate` depends on that: its driver
# must be in place before anything imports Numba's CUDA target.
COMMANDS = {
    "tune": ("rudatune.cli.commands.tune", "tune a network, a list of problems or recorded misses"),
    "bench": ("rudatune.cli.commands.bench", "time the tuned calls beside PyTorch or NumPy"),
    "show": ("rudatune.cli.commands.show", "list stored decisions, or explain one"),
    "report": ("rudatune.cli.commands.report", "write the decisions as one HTML page"),
    "export": ("rudatune.cli.commands.export", "write stored decisions to a file, to ship them"),
    "import": ("rudatune.cli.commands.merge", "merge exported files into the store or a file"),
    "diff": ("rudatune.cli.commands.diff", "compare the winners of two exported files"),
    "clear": ("rudatune.cli.commands.clear", "remove stored decisions"),
    "emulate": ("rudatune.emulator.command", "run a Numba CUDA program with no GPU"),
}

_EPILOG = """\
Start with `rudatune tune resnet50 --op dgrad`, then `rudatune show`.
`rudatune COMMAND --help` describes a command. The RUDATUNE_* variables apply to all of them.
"""


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        complain(f"{message} (see `{self.prog} --help`)")
        raise SystemExit(2)


def main(argv: Sequence[str] | None = None) -> int:
    """0: done. 1: some of the work failed, or `diff` found a difference. 2: bad input."""
    for name in "stdout", "stderr":
        if getattr(sys, name) is None:  # closed, as by `>&-`
            setattr(sys, name, open(os.devnull, "w"))  # noqa: PTH123, SIM115
    words = list(sys.argv[1:] if argv is None else argv)
    parser = _parser(words[0] if words else "")
    args = parser.parse_args(words)
    if args.command is None:
        parser.print_help(sys.stderr)
        return 2
    if args.command == "emulate":  # the program's own errors keep their tracebacks
        return int(args.run(args))
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with showing_warnings():
            status = int(args.run(args))
        sys.stdout.flush()
    except KeyboardInterrupt:
        complain("interrupted; what was finished is stored, and the same command carries on")
        return 130
    except BrokenPipeError:  # as in `rudatune show | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (ValueError, OSError, RuntimeError, MemoryError) as error:
        has_path = isinstance(error, OSError) and error.filename is not None
        complain(f"{error.filename}: {error.strerror}" if has_path else str(error))  # type: ignore[union-attr]
        return 2
    return status


def _parser(chosen: str) -> argparse.ArgumentParser:
    layout = argparse.RawDescriptionHelpFormatter
    parser = _Parser(
        "rudatune",
        description="Tune kernels ahead of time, and look at, compare and ship the results.",
        epilog=_EPILOG,
        formatter_class=layout,
    )
    parser.add_argument("--version", action="version", version=f"rudatune {__version__}")
    commands = parser.add_subparsers(dest="command", title="commands", metavar="COMMAND")
    for name, (module_name, summary) in COMMANDS.items():
        command = commands.add_parser(name, help=summary, formatter_class=layout)
        if name == chosen:
            module = importlib.import_module(module_name)
            command.description = module.__doc__
            module.add_arguments(command)
            command.set_defaults(run=module.run)
    return parser
