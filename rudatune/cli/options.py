"""The options that several commands share."""

from __future__ import annotations

import argparse
from collections.abc import Callable, Sequence
from typing import Any

from rudatune.offline.jobs import Job
from rudatune.offline.problems.spelling import dtype_named, operations_named
from rudatune.offline.selection import select_jobs
from rudatune.results import query
from rudatune.settings import SettingsArguments, resolve, validate
from rudatune.store.protocol import Unread
from rudatune.store.record import Record


def add_json_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON in place of the table")


def add_store_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("where decisions are kept")
    group.add_argument("--cache-dir", metavar="FOLDER", help="default: RUDATUNE_CACHE_DIR")
    group.add_argument("--store", metavar="URL", help="redis://... (default: RUDATUNE_STORE)")


def add_replace_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--replace", action="store_true", help="discard what the output file holds, of any kind"
    )


def add_decision_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("which decisions (default: all)")
    group.add_argument("--tuner", action="append", metavar="NAME", help="as in rudatune.ops")
    group.add_argument("--tuner-version", metavar="VERSION")
    group.add_argument("--set", "--op", dest="set_name", metavar="NAME", help="as in dgrad")
    group.add_argument("--hardware", metavar="TEXT", help="a part of the hardware's description")
    add_store_options(parser)


def add_problem_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "sources",
        nargs="+",
        metavar="SOURCE",
        help="resnet50, or a file: problems as JSON or CSV, a TunableOp CSV, or recorded misses",
    )
    group = parser.add_argument_group("which problems")
    group.add_argument(
        "--op",
        "--pass",
        type=_argument_type(operations_named),
        action="extend",
        help="forward, dgrad, wgrad or matmul; several with commas (default: all)",
    )
    group.add_argument(
        "--device", type=str.lower, help="cpu, cuda or cuda:N (default: cpu, or as recorded)"
    )
    group.add_argument(
        "--dtype",
        type=_argument_type(dtype_named),
        help="float32, float16, bfloat16 or float64 (default: the file's, else float32)",
    )
    group.add_argument(
        "--batch",
        "--batch-size",
        type=positive,
        metavar="N",
        help="of the convolutions (default: 8 for a network, and a file's own)",
    )
    group.add_argument("--tf32", action="store_true", help="let float32 use tensor cores on CUDA")
    group.add_argument(
        "--only", action="append", metavar="TEXT", help="keep problems whose name holds TEXT"
    )
    group.add_argument(
        "--max-multiply-adds",
        "--max-macs",
        type=_argument_type(_amount),
        metavar="N",
        help="leave out larger problems, as in 2e9",
    )
    group.add_argument(
        "--sets",
        "--module",
        "--import",
        "-m",
        action="append",
        default=[],
        metavar="MODULE[:NAME]",
        help="the module or .py file that defines the tuner and the sets of your recorded misses",
    )


def add_tuning_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("how to tune")
    group.add_argument("--threads", type=positive, metavar="N", help="default: the usable cores")
    group.add_argument("--preset", choices=["fast", "default", "thorough"])
    group.add_argument("--budget", type=float, metavar="SECONDS", help="the most for one key")
    group.add_argument("--max-trials", type=positive, metavar="N", help="configurations per key")
    group.add_argument("--seed", type=int, metavar="N", help="of the search")
    group.add_argument("--workers", type=positive, metavar="N", help="parallel compiles")
    group.add_argument(
        "--cold-cache", action=argparse.BooleanOptionalAction, help="time with cold data caches"
    )
    group.add_argument(
        "--isolate",
        action="store_true",
        default=None,
        help="run each candidate in a child process first",
    )


def settings_of(args: argparse.Namespace) -> dict[str, Any]:
    """The settings given on the command line, which beat the environment's."""
    given = {name: getattr(args, name, None) for name in SettingsArguments.__annotations__}
    return validate({name: value for name, value in given.items() if value is not None})


def jobs_of(args: argparse.Namespace) -> list[Job]:
    """Those that the options of `add_problem_options` select."""
    names = "device", "dtype", "batch", "tf32", "only", "max_multiply_adds", "sets"
    return select_jobs(args.sources, operations=args.op, **{n: getattr(args, n) for n in names})


def filter_of(args: argparse.Namespace) -> query.Filter:
    return query.Filter(args.tuner, args.tuner_version, args.set_name, args.hardware)


def records_of(
    args: argparse.Namespace, files: Sequence[str] = (), unread: list[Unread] | None = None
) -> list[Record]:
    """Those of `files`, or else of the store, that the options of `add_decision_options` select."""
    return filter_of(args).apply(query.read_records(files, resolve(call=settings_of(args)), unread))


def positive(text: str) -> int:
    if not (text.isascii() and text.isdigit() and len(text) < 19 and int(text) >= 1):
        raise argparse.ArgumentTypeError(f"expected a whole number, 1 or more, not {text!r}")
    return int(text)


def _amount(text: str) -> float:
    if not (amount := float(text)) > 0:
        raise ValueError(f"expected a number above 0, not {text!r}")
    return amount


def _argument_type(parse: Callable[[str], object]) -> Callable[[str], object]:
    """Makes argparse show the message of a `ValueError` from `parse`."""

    def checked(text: str) -> object:
        try:
            return parse(text)
        except ValueError as error:
            raise argparse.ArgumentTypeError(str(error)) from None

    return checked
