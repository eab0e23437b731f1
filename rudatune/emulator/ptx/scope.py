"""The names that a statement can see."""

from __future__ import annotations

import re

from rudatune.emulator.ptx.formats import DTYPES, DType
from rudatune.emulator.ptx.kernel import Kernel, Symbol
from rudatune.emulator.ptx.syntax import split_operands
from rudatune.emulator.reports import Unsupported

_REGISTERS = re.compile(r"\.reg\s*\.(\w+)\s*(.*)")


class Scope:
    """The registers, variables and labels that one pair of braces declares."""

    def __init__(self, kernel: Kernel, parent: Scope | None = None) -> None:
        self.kernel = kernel
        self.parent = parent
        self.symbols: dict[str, Symbol] = {}
        self.labels: dict[str, int] = {}
        self._registers: dict[str, int] = {}
        # `%r<900>` declares many more than are used, so each is made when first named.
        self._ranges: dict[str, DType] = {}

    def declare_registers(self, text: str) -> None:
        found = _REGISTERS.fullmatch(text)
        if found is None or found[1] not in DTYPES:
            raise Unsupported("registers of this type are not modelled")
        dtype = DTYPES[found[1]]
        for name in split_operands(found[2]):
            if "<" in name:
                self._ranges[name.partition("<")[0]] = dtype
            else:
                self._registers[name] = self.kernel.new_register(dtype)

    def register(self, name: str) -> int | None:
        index = self._registers.get(name)
        if index is not None:
            return index
        dtype = self._ranges.get(name.rstrip("0123456789"))
        if dtype is not None:
            index = self._registers[name] = self.kernel.new_register(dtype)
            return index
        return self.parent.register(name) if self.parent else None

    def symbol(self, name: str) -> Symbol | None:
        if name in self.symbols:
            return self.symbols[name]
        return self.parent.symbol(name) if self.parent else None

    def label(self, name: str) -> int | None:
        if name in self.labels:
            return self.labels[name]
        return self.parent.label(name) if self.parent else None
