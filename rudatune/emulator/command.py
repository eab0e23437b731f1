"""The `emulate` command: run a script or a module on emulated GPUs."""

import argparse
import runpy
import sys
from contextlib import ExitStack
from importlib.util import find_spec
from pathlib import Path

from rudatune.emulator.architectures import ARCHITECTURES
from rudatune.emulator.installation import NEWEST_DRIVER, counting, faults, install
from rudatune.emulator.reports import Counters


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--arch", choices=list(ARCHITECTURES), default="sm_90")
    parser.add_argument("--devices", type=int, default=1, help="how many GPUs (default: 1)")
    parser.add_argument(
        "--driver",
        default=NEWEST_DRIVER,
        metavar="VERSION",
        help="the driver's CUDA version, such as 13.0 for driver 580 (default: %(default)s)",
    )
    parser.add_argument(
        "--no-race-check",
        dest="check_races",
        action="store_false",
        help="run faster, without looking for races in shared memory",
    )
    parser.add_argument(
        "--counters", action="store_true", help="print what the kernels executed, at the end"
    )
    parser.add_argument(
        "-m", dest="module", nargs=argparse.REMAINDER, help="a module to run, and its arguments"
    )
    parser.add_argument("script", nargs=argparse.REMAINDER, help="a script, and its arguments")


def run(args: argparse.Namespace) -> int:
    """The program's exit status; 1 if it was 0 though a kernel faulted; 2 for bad usage."""
    program = [*(args.module or ()), *args.script]
    if not program:
        return _refuse("give a script, or -m and a module")
    if not args.module and not Path(program[0]).exists():
        return _refuse(f"there is no script {program[0]}")
    try:
        install(args.arch, args.devices, args.check_races, driver=args.driver)
    except (ValueError, RuntimeError) as error:
        return _refuse(str(error))
    sys.argv = program
    sys.path.insert(0, str(Path.cwd() if args.module else Path(program[0]).resolve().parent))
    if args.module and not _can_import(program[0]):
        return _refuse(f"there is no module {program[0]}")
    with ExitStack() as stack:
        if args.counters:
            stack.callback(_print_counters, stack.enter_context(counting()))
        status = _run_program(program[0], is_module=bool(args.module))
    return status or int(bool(faults()))


def _run_program(name: str, *, is_module: bool) -> int:
    try:
        if is_module:
            runpy.run_module(name, run_name="__main__", alter_sys=True)
        else:
            runpy.run_path(name, run_name="__main__")
    except SystemExit as stop:
        if isinstance(stop.code, int | None):
            return stop.code or 0
        raise
    return 0


def _can_import(module: str) -> bool:
    try:
        return find_spec(module) is not None
    except ModuleNotFoundError:
        return False


def _print_counters(counters: Counters) -> None:
    rows = [
        ("launches", counters.launches),
        ("bank conflicts", counters.bank_conflicts),
        ("warp instructions", counters.instructions),
        *((f"  {opcode}", count) for opcode, count in counters.by_opcode.most_common(10)),
    ]
    for label, count in rows:
        print(f"{count:>12,}  {label}", file=sys.stderr)


def _refuse(reason: str) -> int:
    print(f"emulate: {reason}", file=sys.stderr)
    return 2
