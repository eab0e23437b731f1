"""A kernel as the machine runs it: a list of steps, its registers and its memory layout."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

import attrs

from rudatune.emulator.ptx.formats import Array, DType
from rudatune.emulator.ptx.syntax import Function, Variable

if TYPE_CHECKING:
    from rudatune.emulator.machine.batch import Batch

Mask = Array | None  # the lanes that take part; None is all of them
Registers = list[Array]
Reader = Callable[[Registers], Array]
Writer = Callable[[Registers, Mask, Array], None]
# An action returns the lanes that do not go on to the next step, or None if all do.
Action = Callable[["Batch", Mask], Array | None]


class Symbol(NamedTuple):
    space: str
    address: int


@attrs.define
class Step:
    line: int
    text: str
    opcode: str
    action: Action
    guard: Reader | None
    plain: bool  # unguarded, and touches registers only
    waits: bool  # lanes may be blocked here
    together: int  # the size of the group that must arrive before any of it runs, or 0
    members: Reader | None  # the part of the warp that must, if not all of it
    registers: set[int]


@attrs.define
class Kernel:
    function: Function
    shared_start: int
    ends: dict[str, int]  # of the static variables in "shared", "local" and "param"
    parameters: list[tuple[int, int]] = attrs.Factory(list)  # offset and size
    steps: list[Step] = attrs.Factory(list)
    register_types: list[DType] = attrs.Factory(list)
    constants: dict[int, int | str] = attrs.Factory(dict)  # register: number or special's name
    narrowest_store: int = 16  # to shared memory, in bytes: the grain of the race check

    def place(self, variable: Variable, space: str) -> Symbol:
        address = -(-self.ends[space] // variable.align) * variable.align
        self.ends[space] = address + variable.size
        return Symbol(space, address)

    def new_register(self, dtype: DType) -> int:
        self.register_types.append(dtype)
        return len(self.register_types) - 1
