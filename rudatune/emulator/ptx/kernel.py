"""A kernel as the machine runs it: a list of steps, its registers and its memory layout."""

from collections.abc import Callable
from typing import NamedTuple

import attrs

from rudatune.emulator.ptx.formats import Array, DType
from rudatune.emulator.ptx.syntax import Function, Statement, Variable, source_location
from rudatune.emulator.reports import Fault, FaultKind, KernelFault

Mask = Array | None  # the lanes that take part; None is all of them
Registers = list[Array]
Reader = Callable[[Registers], Array]
Writer = Callable[[Registers, Mask, Array], None]

# The address of a static shared array has the array's number, from 1, above its offset in the
# block's memory. Pointer arithmetic keeps the number, so an access says which array it is meant
# for. With the number 0 it may touch any of the block's shared memory.
SHARED_OFFSET_BITS = 22
_MOST_NUMBERED = 2 ** (31 - SHARED_OFFSET_BITS) - 1


class Symbol(NamedTuple):
    """Where a variable lives: its state space, and its address there."""

    space: str
    address: int


@attrs.define
class Step:
    """One decoded instruction: the function that executes it, and what the scheduler must know."""

    line: int
    text: str
    opcode: str
    action: Callable[..., Array | None]  # a `machine.batch.Action`
    guard: Reader | None
    registers_only: bool  # has no guard, and touches nothing but registers
    waits: bool  # lanes may be stalled here
    converge_width: int  # how many lanes must arrive before any of them runs it, or 0
    members: Reader | None  # the member mask, if only part of the warp must arrive
    registers: set[int]


@attrs.define
class Kernel:
    """A linked kernel, with every device function inlined."""

    function: Function
    ptx: str  # the text of its module
    shared_start: int
    ends: dict[str, int]  # of the static variables in "shared", "local" and "param"
    parameters: list[tuple[int, int]] = attrs.Factory(list)  # offset and size
    steps: list[Step] = attrs.Factory(list)
    register_types: list[DType] = attrs.Factory(list)
    constants: dict[int, int | str] = attrs.Factory(dict)  # register: number or special's name
    shared_arrays: list[tuple[int, int]] = attrs.Factory(list)  # start and end, by number less 1
    narrowest_store: int = 16  # to shared memory, in bytes: the race check's granularity
    widest_convergence: int = 32  # the most lanes that one of its instructions needs together

    def place(self, variable: Variable, space: str) -> Symbol:
        address = -(-self.ends[space] // variable.align) * variable.align
        self.ends[space] = address + variable.size
        if space == "shared" and variable.size and len(self.shared_arrays) < _MOST_NUMBERED:
            self.shared_arrays.append((address, self.ends[space]))
            address += len(self.shared_arrays) << SHARED_OFFSET_BITS
        return Symbol(space, address)

    def new_register(self, dtype: DType) -> int:
        self.register_types.append(dtype)
        return len(self.register_types) - 1

    def fault(
        self,
        kind: FaultKind,
        detail: str,
        statement: Statement,
        block: tuple[int, ...] | None = None,
        thread: tuple[int, ...] | None = None,
    ) -> KernelFault:
        file, line = source_location(self.ptx, statement.line) or (None, None)
        fault = Fault(
            kind=kind,
            detail=detail,
            kernel=self.function.name,
            line=statement.line,
            instruction=statement.text,
            block=block,
            thread=thread,
            source_file=file,
            source_line=line,
        )
        return KernelFault(fault)
