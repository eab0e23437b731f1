"""The faults and counters that the emulator reports."""

import linecache
import re
from collections import Counter
from typing import Literal

import attrs

FaultKind = Literal[
    "out of bounds",
    "misaligned",
    "race",
    "missing wait",
    "missing fence",
    "deadlock",
    "timeout",
    "trap",
    "illegal instruction",
    "unsupported",
]


@attrs.frozen(kw_only=True)
class Fault:
    """The first error of a launch. `str(fault)` is the report.

    Attributes:
        kind: Such as `"race"` or `"out of bounds"`.
        detail: What happened, in a sentence.
        kernel: The kernel's name in its PTX.
        line: The line of the PTX, from 1.
        instruction: The instruction on that line.
        block: The block's index, or `None` if the kernel was refused before it ran.
        thread: The thread's index in its block, or `None` likewise.
        source_file: The file that the instruction was compiled from, such as a Numba kernel's
            Python file, or `None` if the PTX has no line information.
        source_line: The line in that file, from 1, or `None` likewise.
    """

    kind: FaultKind
    detail: str
    kernel: str
    line: int
    instruction: str
    block: tuple[int, ...] | None = None
    thread: tuple[int, ...] | None = None
    source_file: str | None = None
    source_line: int | None = None

    def __str__(self) -> str:
        who = f", block {self.block}, thread {self.thread}" if self.thread is not None else ""
        source = ""
        if self.source_file and self.source_line:
            code = linecache.getline(self.source_file, self.source_line).strip()
            source = f"  at {self.source_file}:{self.source_line}{code and ': '}{code}\n"
        return (
            f"{self.kind}: {self.detail}\n"
            f"  in kernel {_python_name(self.kernel)}{who}\n{source}"
            f"  at PTX line {self.line}: {self.instruction}"
        )


def _python_name(symbol: str) -> str:
    """Numba's `_ZN8__main__5scaleB2v1...` is `__main__.scale`. Other names stay as they are."""
    parts, rest = [], symbol.removeprefix("_ZN")
    while length := re.match(r"\d+", rest):
        end = length.end() + int(length[0])
        parts.append(rest[length.end() : end].replace("_3clocals_3e", "<locals>"))
        rest = rest[end:]
    return ".".join(parts) or symbol


class KernelFault(Exception):
    """Carries a fault from the interpreter to the driver."""

    def __init__(self, fault: Fault) -> None:
        super().__init__(str(fault))
        self.fault = fault


class Unsupported(Exception):
    """PTX that the emulator does not model. It is refused, never guessed at."""


@attrs.define
class Counters:
    """Totals over launches. An instruction counts once for each warp that executes it.

    Attributes:
        launches: The kernels that ran to their end.
        bank_conflicts: The extra passes through shared memory.
        by_opcode: Instructions by opcode with its modifiers, such as `"ld.global.v4.b32"`.
        driver_calls: Driver calls by name, such as `"cuMemAlloc"`.
    """

    launches: int = 0
    bank_conflicts: int = 0
    by_opcode: Counter[str] = attrs.Factory(Counter)
    driver_calls: Counter[str] = attrs.Factory(Counter)

    @property
    def instructions(self) -> int:
        """The number of instructions of every opcode."""
        return self.by_opcode.total()

    def add(self, other: "Counters") -> None:
        """Add the totals of `other` to these."""
        self.launches += other.launches
        self.bank_conflicts += other.bank_conflicts
        self.by_opcode.update(other.by_opcode)
        self.driver_calls.update(other.driver_calls)
