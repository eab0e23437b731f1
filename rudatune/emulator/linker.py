"""A loaded PTX module: its variables in device memory, and its kernels linked on demand."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

import rudatune.emulator.instructions  # noqa: F401  (registers the builders)
from rudatune.emulator.architectures import Architecture
from rudatune.emulator.instructions.decoder import Decoder
from rudatune.emulator.machine.memory import GlobalMemory
from rudatune.emulator.ptx.formats import DTYPES, UNSIGNED, DType
from rudatune.emulator.ptx.kernel import Kernel, Symbol
from rudatune.emulator.ptx.scope import Scope
from rudatune.emulator.ptx.syntax import (
    Function,
    Statement,
    Variable,
    elements,
    parse,
    parse_number,
    parse_variable,
    split_operands,
)
from rudatune.emulator.reports import Unsupported

_CALL = re.compile(r"(?:@(!?)(\S+) )?call(?:\.uni)?\b(.*)")
_RETURN = re.compile(r"(@\S+ )?ret(?:\.uni)?")
_BYTE_OF = re.compile(r"0x(FF(?:00)*)\((.*)\)")
_AFTER_CALL = "$after_call"


class Module:
    """A PTX module that is loaded: its parsed text, its globals, and the kernels linked so far."""

    def __init__(self, text: str, memory: GlobalMemory, arch: Architecture) -> None:
        self.text, self.source = text, parse(text)
        self.arch = arch
        self._memory = memory
        self._kernels: dict[str, Kernel] = {}
        variables = {x.name: x for x in self.source.variables if x.space != "shared"}
        self.globals = {x.name: memory.allocate(max(x.size, 1)) for x in variables.values()}
        for variable in variables.values():
            self._initialise(variable)

    def kernel(self, name: str) -> Kernel:
        """Raises `KernelFault` if the kernel holds anything that is not modelled."""
        if name not in self._kernels:
            self._kernels[name] = _Linker(self, self.source.functions[name]).link()
        return self._kernels[name]

    def unload(self) -> None:
        for allocation in self.globals.values():
            self._memory.free(allocation.address)

    def _initialise(self, variable: Variable) -> None:
        dtype = UNSIGNED[DTYPES[variable.type].itemsize]
        numbers = [self._evaluate(value) % 2**64 for value in variable.values]
        data = np.array(numbers, np.uint64).astype(dtype).view(np.uint8)
        contents = self.globals[variable.name].contents
        contents[:] = 0
        contents[: data.size] = data

    def _evaluate(self, value: str) -> int:
        if byte := _BYTE_OF.fullmatch(value):
            return self._evaluate(byte[2]) >> 4 * (len(byte[1]) - 2) & 0xFF
        name, _, offset = value.removeprefix("generic(").replace(")", "").partition("+")
        if name in self.globals:
            return self.globals[name].address + parse_number(offset or "0")
        return parse_number(value)


class _Linker:
    """Flattens a kernel and everything that it calls into one list of steps."""

    def __init__(self, module: Module, function: Function) -> None:
        self._module = module
        start = module.arch.reserved_shared
        ends = {"shared": start, "local": 0, "param": 0}
        self._kernel = Kernel(function, module.text, start, ends)
        self._root = Scope(self._kernel)
        self._instructions: list[tuple[Statement, Scope]] = []
        self._shared: dict[tuple[str, int], Symbol] = {}
        self._functions: dict[str, Function] = {}

    def link(self) -> Kernel:
        kernel = self._kernel
        for name, allocation in self._module.globals.items():
            self._root.symbols[name] = Symbol("global", allocation.address)
        scope = Scope(kernel, self._root)
        for parameter in kernel.function.parameters:
            scope.symbols[parameter.name] = symbol = kernel.place(parameter, "param")
            kernel.parameters.append((symbol.address, parameter.size))
        self._expand(kernel.function, scope, callers=())
        last_line = kernel.function.body[-1].line if kernel.function.body else 1
        self._instructions.append((Statement(last_line, "exit"), scope))
        self._place_module_shared()
        constants: dict[tuple[str, DType], int] = {}
        for statement, scope in self._instructions:
            with self._refusing(statement):
                decoder = Decoder(statement, scope, self._module.arch.sm, constants)
                kernel.steps.append(decoder.build())
        return kernel

    def _expand(self, function: Function, scope: Scope, callers: tuple[str, ...]) -> None:
        self._functions[function.name] = function
        for statement in function.body:
            text = statement.text
            if text == "{":
                scope = Scope(self._kernel, scope)
            elif text == "}":
                assert scope.parent is not None
                scope = scope.parent
            elif text.endswith(":"):
                scope.labels[text[:-1].strip()] = len(self._instructions)
            elif text.startswith("."):
                with self._refusing(statement):
                    self._declare(statement, scope)
            elif call := _CALL.fullmatch(text):
                with self._refusing(statement):
                    self._inline(call, statement, scope, (*callers, function.name))
            elif callers and (leave := _RETURN.fullmatch(text)):
                jump = Statement(statement.line, f"{leave[1] or ''}bra {_AFTER_CALL}")
                self._instructions.append((jump, scope))
            else:
                self._instructions.append((statement, scope))

    def _declare(self, statement: Statement, scope: Scope) -> None:
        if statement.text.startswith(".reg"):
            scope.declare_registers(statement.text)
        elif not statement.text.startswith(".pragma"):
            variable = parse_variable(statement.text)
            if variable.space == "shared":
                # One copy, however many times its function is inlined.
                key = variable.name, statement.line
                if key not in self._shared:
                    self._shared[key] = self._kernel.place(variable, "shared")
                scope.symbols[variable.name] = self._shared[key]
            else:  # the arguments of a call live with the thread's locals
                scope.symbols[variable.name] = self._kernel.place(variable, "local")

    def _inline(
        self, call: re.Match[str], statement: Statement, scope: Scope, callers: tuple[str, ...]
    ) -> None:
        operands = split_operands(call[3])
        results = elements(operands.pop(0)) if operands[0][0] == "(" else []
        callee = self._module.source.functions.get(operands[0])
        if callee is None:  # the builder of `call` knows the few that the driver provides
            self._instructions.append((statement, scope))
            return
        if callee.name in callers:
            raise Unsupported("recursion is not modelled")
        inner = Scope(self._kernel, self._root)
        arguments = elements(operands[1]) if operands[1:] else []
        formals = callee.results + callee.parameters
        for formal, actual in zip(formals, results + arguments, strict=True):
            symbol = scope.symbol(actual)
            if symbol is None:
                raise Unsupported("arguments are modelled only as .param variables")
            inner.symbols[formal.name] = symbol
        skip = Scope(self._kernel, scope)
        if call[2]:
            unless = f"@{'' if call[1] else '!'}{call[2]} bra {_AFTER_CALL}"
            self._instructions.append((Statement(statement.line, unless), skip))
        self._expand(callee, inner, callers)
        inner.labels[_AFTER_CALL] = skip.labels[_AFTER_CALL] = len(self._instructions)

    def _place_module_shared(self) -> None:
        """Those that this kernel uses. Dynamic arrays all start where the static ones end."""
        shared = [x for x in self._module.source.variables if x.space == "shared"]
        text = "\n".join(x.text for function in self._functions.values() for x in function.body)
        used = [x for x in shared if x.name in text]
        for variable in sorted(used, key=lambda x: (x.size == 0, -x.align)):
            self._root.symbols[variable.name] = self._kernel.place(variable, "shared")

    @contextmanager
    def _refusing(self, statement: Statement) -> Iterator[None]:
        try:
            yield
        except Unsupported as error:
            raise self._kernel.fault("unsupported", str(error), statement) from None
