"""Decode one instruction into a step.

Each opcode has a builder, which takes the modifiers that it understands. An instruction with a
modifier left over is refused, so an unmodelled form is never executed as a similar one.
"""

import re
from collections.abc import Callable

import numpy as np

from rudatune.emulator.machine.batch import Action, Batch
from rudatune.emulator.machine.specials import SPECIAL_REGISTERS
from rudatune.emulator.ptx.formats import DTYPES, PRED, S64, U32, U64, UNSIGNED, Array, DType
from rudatune.emulator.ptx.kernel import Mask, Reader, Registers, Step, Writer
from rudatune.emulator.ptx.scope import Scope
from rudatune.emulator.ptx.syntax import Statement, elements, parse_number, split_operands
from rudatune.emulator.reports import Unsupported

_INSTRUCTION = re.compile(r"(?:@(!?) ?(\S+) )?([\w.:]+) ?(.*)")

Builder = Callable[["Decoder"], Action]
BUILDERS: dict[str, Builder] = {}


def instruction(*names: str) -> Callable[[Builder], Builder]:
    """Register the builder of these opcodes. The longest dotted name that matches is used."""

    def register(builder: Builder) -> Builder:
        BUILDERS.update(dict.fromkeys(names, builder))
        return builder

    return register


class Decoder:
    """What a builder reads an instruction's modifiers and operands from."""

    def __init__(
        self, statement: Statement, scope: Scope, sm: int, constants: dict[tuple[str, DType], int]
    ) -> None:
        found = _INSTRUCTION.fullmatch(statement.text)
        if found is None:
            raise Unsupported("cannot read this statement")
        self.scope = scope
        self.kernel = scope.kernel
        self._statement, self._sm, self._constants = statement, sm, constants
        self._guard = found[2] and found[1] + found[2]
        self._opcode = found[3]
        parts = found[3].split(".")
        length = next((n for n in (4, 3, 2) if ".".join(parts[:n]) in BUILDERS), 1)
        self.name = ".".join(parts[:length])
        self.modifiers = parts[length:]
        self.arguments = split_operands(found[4])
        self.registers: set[int] = set()
        self.registers_only = False
        self.waits = False
        self._converge_width = 0
        self._members: Reader | None = None

    def build(self) -> Step:
        if self.name not in BUILDERS:
            raise Unsupported(f"the instruction `{self.name}` is not modelled")
        action = BUILDERS[self.name](self)
        if self.modifiers:
            raise Unsupported(f"`{self.name}` is not modelled with .{'.'.join(self.modifiers)}")
        guard = self.source(self._guard, PRED) if self._guard else None
        return Step(
            *self._statement,
            opcode=self._opcode,
            action=action,
            guard=guard,
            registers_only=self.registers_only and guard is None,
            waits=self.waits,
            converge_width=self._converge_width,
            members=self._members,
            registers=self.registers,
        )

    # Modifiers

    def option(self, *names: str) -> str:
        """Take the first modifier that is one of `names`; "" if there is none."""
        for modifier in self.modifiers:
            if modifier in names:
                self.modifiers.remove(modifier)
                return modifier
        return ""

    def require(self, *names: str) -> str:
        if taken := self.option(*names):
            return taken
        raise Unsupported(f"`{self.name}` is modelled only with one of .{', .'.join(names)}")

    def space(self, *spaces: str) -> str:
        """The state space. With no clusters, a cluster's shared memory is the block's own."""
        for modifier in self.modifiers:
            space = modifier.partition("::")[0]
            if space in spaces:
                self.modifiers.remove(modifier)
                return "global" if space == "const" else space
        return "generic"

    def needs(self, sm: int) -> None:
        if self._sm < sm:
            raise Unsupported(f"this form needs sm_{sm}, and the device is sm_{self._sm}")

    def converges(self, lanes: int = 32, members: str | None = None) -> None:
        """Run only once the whole warp or warpgroup is here, or the `members` of the warp."""
        self._converge_width, self.waits = lanes, True
        self.kernel.widest_convergence = max(self.kernel.widest_convergence, lanes)
        if members is not None:
            self._members = self.source(members, U32)

    def cache_hint(self) -> None:
        """Take `.L2::cache_hint`, and the policy that it adds as the last operand."""
        if self.option("L2::cache_hint"):
            self.needs(80)
            self.source(self.arguments.pop(), U64)

    def stores(self, space: str, width: int) -> None:
        if space in ("shared", "generic"):
            self.kernel.narrowest_store = min(self.kernel.narrowest_store, width)

    # Operands

    def operands(self, *counts: int) -> list[str]:
        if len(self.arguments) not in counts:
            raise Unsupported(f"this form is not modelled with {len(self.arguments)} operands")
        return self.arguments

    def vector(self, operand: str, length: int) -> list[str]:
        names = elements(operand)
        if len(names) != length:
            raise Unsupported(f"expected {length} registers in a vector, got {len(names)}")
        return names

    def is_predicate(self, operand: str) -> bool:
        index = self.scope.register(operand.removeprefix("!"))
        return index is not None and self.kernel.register_types[index] == PRED

    def source(self, operand: str, dtype: DType) -> Reader:
        if operand[0] == "!":
            read = self.source(operand[1:], PRED)
            return lambda registers: ~read(registers)
        index = self._register_or_constant(operand, dtype)
        size = self.kernel.register_types[index].itemsize
        if size != dtype.itemsize:
            held, wanted = UNSIGNED[size], UNSIGNED[dtype.itemsize]
            return lambda registers: registers[index].view(held).astype(wanted).view(dtype)

        def read_as(registers: Registers) -> Array:
            value = registers[index]
            return value if value.dtype is dtype else value.view(dtype)

        return read_as

    def target(self, operand: str) -> Writer:
        if operand == "_":
            return lambda registers, mask, value: None
        index = self.scope.register(operand)
        if index is None:
            raise Unsupported(f"`{operand}` is not a register")
        self.registers.add(index)
        size = self.kernel.register_types[index].itemsize

        # A register's array is replaced, never changed, so registers may share one.
        def write(registers: Registers, mask: Mask, value: Array) -> None:
            if value.itemsize != size:
                if value.dtype.kind == "f":
                    value = value.view(UNSIGNED[value.itemsize])
                value = value.astype(UNSIGNED[size])
            if mask is not None:
                value = np.where(mask, value, registers[index].view(value.dtype))
            registers[index] = value

        return write

    def address(self, operand: str) -> Reader:
        """A reader of `[base+offset]`, as int64."""
        if operand[0] != "[":
            raise Unsupported(f"expected an address, got `{operand}`")
        base, *terms = operand[1:-1].split("+")
        offset = sum(map(parse_number, terms))
        index = self._register_or_constant(base, U64)
        if self.kernel.register_types[index].itemsize == 4:
            wrapping = np.uint32(offset % 2**32)
            return lambda registers: (registers[index].view(U32) + wrapping).astype(S64)
        if offset:
            return lambda registers: registers[index].view(S64) + offset
        return lambda registers: registers[index].view(S64)

    def compute(
        self, destination: str, function: Callable[..., Array], *sources: tuple[str, DType]
    ) -> Action:
        """The action `destination = function(*sources)`."""
        self.registers_only = True
        write = self.target(destination)
        readers = [self.source(operand, dtype) for operand, dtype in sources]
        if len(readers) == 2:  # most instructions, so worth the shortcut
            first, second = readers

            def binary(batch: Batch, mask: Mask) -> None:
                registers = batch.registers
                write(registers, mask, function(first(registers), second(registers)))

            return binary

        def general(batch: Batch, mask: Mask) -> None:
            registers = batch.registers
            write(registers, mask, function(*[read(registers) for read in readers]))

        return general

    def uniform(self, name: str, function: Callable[..., Array], count: int) -> Action:
        """`compute` for an instruction whose `count` sources all have the type `name`."""
        destination, *sources = self.operands(count + 1)
        return self.compute(destination, function, *((x, DTYPES[name]) for x in sources))

    def _register_or_constant(self, operand: str, dtype: DType) -> int:
        """Numbers, symbols and special registers become registers that nothing writes."""
        index = self.scope.register(operand)
        if index is not None:
            self.registers.add(index)
            return index
        value = operand if operand in SPECIAL_REGISTERS else self._constant(operand, dtype)
        key = str(value), dtype
        if key not in self._constants:
            self._constants[key] = self.kernel.new_register(dtype)
            self.kernel.constants[self._constants[key]] = value
        return self._constants[key]

    def _constant(self, operand: str, dtype: DType) -> int:
        name, _, offset = operand.partition("+")
        if symbol := self.scope.symbol(name):
            return symbol.address + parse_number(offset or "0")
        if operand == "WARP_SZ":
            return 32
        written = {"0f": "f4", "0d": "f8"}.get(operand[:2].lower())
        if dtype.kind != "f" or written == dtype.str[1:] or operand[:2] == "0x":
            return parse_number(operand)
        # A float of another width, or in decimal, stands for its value and not for its bits.
        if written:
            number = float(np.array(parse_number(operand), f"u{written[1]}").view(written))
        else:
            number = float(operand) if "." in operand else parse_number(operand)
        return int(np.array(number, dtype).view(UNSIGNED[dtype.itemsize]))
