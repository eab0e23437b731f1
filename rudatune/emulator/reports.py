"""What the emulator has to say about the kernels that it ran."""

import re
from collections import Counter
from typing import Literal

import attrs

FaultKind = Literal[
    "out of bounds",
    "misaligned",
    "race",
    "missing wait",
    "deadlock",
    "timeout",
    "trap",
    "illegal instruction",
    "unsupported",
]


@attrs.frozen(kw_only=True)
class Fault:
    """The first thing that went wrong in a launch. `line` counts in the kernel's PTX, from 1."""

    kind: FaultKind
    detail: str
    kernel: str
    line: int
    instruction: str
    block: tuple[int, ...] | None = None  # None if the kernel was refused before it ran
    thread: tuple[int, ...] | None = None

    def __str__(self) -> str:
        who = f", block {self.block}, thread {self.thread}" if self.thread is not None else ""
        return (
            f"{self.kind}: {self.detail}\n"
            f"  in kernel {_python_name(self.kernel)}{who}\n"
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
    """Totals over launches. An instruction counts once for each warp that executes it."""

    launches: int = 0
    bank_conflicts: int = 0  # extra passes through shared memory
    by_opcode: Counter[str] = attrs.Factory(Counter)  # with modifiers: "ld.global.v4.b32"
    driver_calls: Counter[str] = attrs.Factory(Counter)

    @property
    def instructions(self) -> int:
        return self.by_opcode.total()

    def add(self, other: "Counters") -> None:
        self.launches += other.launches
        self.bank_conflicts += other.bank_conflicts
        self.by_opcode.update(other.by_opcode)
        self.driver_calls.update(other.driver_calls)
