"""Straight-line parts of a Numba kernel, unrolled while it compiles.

Tiles stay in registers only if every index is a constant, and address arithmetic is cheap only
if it stays 32 bits wide. Numba promises neither: it widens every integer to 64 bits. So a kernel
keeps its loops, and calls `traced` functions for the rest. Those run at compile time, on `Value`s,
and emit LLVM instructions: their Python loops unroll, and their arithmetic keeps its width.

This is the only module that touches llvmlite.
"""

from __future__ import annotations

import contextlib
import functools
import re
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any

from llvmlite import ir
from numba.cuda import cgutils, types
from numba.cuda.extending import intrinsic

# A value's kind is its constraint letter in inline PTX.
_KINDS = {
    "b": (ir.IntType(1), types.boolean),
    "r": (ir.IntType(32), types.int32),
    "l": (ir.IntType(64), types.int64),
    "f": (ir.FloatType(), types.float32),
    "d": (ir.DoubleType(), types.float64),
}
_KIND_OF = {str(llvm_type): kind for kind, (llvm_type, _) in _KINDS.items()}

TENSOR_MAP = types.CPointer(types.UniTuple(types.int64, 16))

_builder: ContextVar[Any] = ContextVar("builder")


class Value:
    """A register: a predicate, a signed integer of 32 or 64 bits, or a float."""

    def __init__(self, llvm: Any) -> None:
        self.llvm = llvm
        self.kind = _KIND_OF[str(llvm.type)]

    def _with(self, operation: str, other: Value | float) -> Value:
        return Value(getattr(_builder.get(), operation)(self.llvm, _llvm(other, self.kind)))

    def _compare(self, how: str, relation: str, other: Value | float) -> Value:
        return Value(getattr(_builder.get(), how)(relation, self.llvm, _llvm(other, self.kind)))

    def __add__(self, other: Value | float) -> Value:
        return self._with("fadd" if self.kind in "fd" else "add", other)

    def __sub__(self, other: Value | int) -> Value:
        return self._with("sub", other)

    def __mul__(self, other: Value | float) -> Value:
        return self._with("fmul" if self.kind in "fd" else "mul", other)

    __radd__ = __add__
    __rmul__ = __mul__

    def __and__(self, other: Value | int) -> Value:
        return self._with("and_", other)

    def __or__(self, other: Value | int) -> Value:
        return self._with("or_", other)

    def __xor__(self, other: Value | int) -> Value:
        return self._with("xor", other)

    def __invert__(self) -> Value:
        return Value(_builder.get().not_(self.llvm))

    def __lshift__(self, bits: Value | int) -> Value:
        return self._with("shl", bits)

    def __rshift__(self, bits: Value | int) -> Value:
        """Shifts in zeros. So do `//` and `%`, which are for values that are not negative."""
        return self._with("lshr", bits)

    def __floordiv__(self, power_of_two: int) -> Value:
        return self >> _log2(power_of_two)

    def __mod__(self, power_of_two: int) -> Value:
        return self & ((1 << _log2(power_of_two)) - 1)

    def __lt__(self, other: Value | int) -> Value:
        return self._compare("fcmp_ordered" if self.kind in "fd" else "icmp_signed", "<", other)

    def __gt__(self, other: Value | int) -> Value:
        return self._compare("fcmp_ordered" if self.kind in "fd" else "icmp_signed", ">", other)

    def __bool__(self) -> bool:
        raise TypeError("a register has no value at compile time: use `select` or `when`")

    def equals(self, other: Value | int) -> Value:
        return self._compare("icmp_signed", "==", other)

    def within(self, length: Value | int) -> Value:
        """`0 <= self < length`, in one comparison."""
        return self._compare("icmp_unsigned", "<", length)

    def wide(self) -> Value:
        return Value(_builder.get().sext(self.llvm, ir.IntType(64)))

    def narrow(self) -> Value:
        return Value(_builder.get().trunc(self.llvm, ir.IntType(32)))

    def bits_as(self, kind: str) -> Value:
        return Value(_builder.get().bitcast(self.llvm, _KINDS[kind][0]))


def _log2(power_of_two: int) -> int:
    if power_of_two < 1 or power_of_two & (power_of_two - 1):
        raise ValueError(f"expected a power of two, got {power_of_two}; use a Divisor")
    return power_of_two.bit_length() - 1


def _llvm(value: Value | float, kind: str) -> Any:
    if not isinstance(value, Value):
        return ir.Constant(_KINDS[kind][0], value)
    if value.kind != kind:
        raise TypeError(f"expected a register of kind {kind!r}, got {value.kind!r}")
    return value.llvm


def constant(number: float, kind: str = "r") -> Value:
    return Value(_llvm(number, kind))


def select(condition: Value, chosen: Value, otherwise: Value | int) -> Value:
    return Value(_builder.get().select(condition.llvm, chosen.llvm, _llvm(otherwise, chosen.kind)))


def minimum(left: Value, right: Value | int) -> Value:
    return select(left < right, left, right)


def join_words(low: Value, high: int) -> Value:
    """The 64-bit value with these 32-bit halves."""
    return Value(_builder.get().zext(low.llvm, ir.IntType(64))) | high << 32


@contextlib.contextmanager
def when(condition: Value) -> Iterator[None]:
    """A branch. Values made inside it do not outlive it."""
    with _builder.get().if_then(condition.llvm):
        yield


def changed_if(
    condition: Value, values: Sequence[Value], change: Callable[[], Sequence[Value]]
) -> list[Value]:
    """A branch that gives `change()`, and otherwise leaves `values` as they are."""
    builder = _builder.get()
    before = builder.block
    with builder.if_then(condition.llvm):
        changed, inside = change(), builder.block
    merged = []
    for old, new in zip(values, changed, strict=True):
        phi = builder.phi(old.llvm.type)
        phi.add_incoming(old.llvm, before)
        phi.add_incoming(new.llvm, inside)
        merged.append(Value(phi))
    return merged


def call_nvvm(name: str, *arguments: Value) -> Value:
    """An NVVM intrinsic on 32-bit integers. Unlike inline PTX, the optimizer understands it."""
    builder, word = _builder.get(), _KINDS["r"][0]
    signature = ir.FunctionType(word, [word] * len(arguments))
    function = cgutils.get_or_insert_function(builder.module, signature, f"llvm.nvvm.{name}")
    return Value(builder.call(function, [_llvm(argument, "r") for argument in arguments]))


def ptx(
    text: str, results: str = "", *operands: Value, pure: bool = False, in_place: bool = False
) -> list[Value]:
    """Inline PTX. `results` has a kind per result; `$0`, `$1`, … count results, then operands.

    A statement that is not `pure` keeps its place among the others. With `in_place`, the first
    operands are tied to the results: each is in the same register as its result.
    """
    builder = _builder.get()
    text, operands = _pass_predicates_as_words(text, len(results), operands)
    result_types = [_KINDS[kind][0] for kind in results]
    if len(results) > 1:
        returned = ir.LiteralStructType(result_types)
    else:
        returned = result_types[0] if results else ir.VoidType()
    tied = [str(index) for index in range(len(results) * in_place)]
    constraints = [f"={kind}" for kind in results] + tied + [x.kind for x in operands[len(tied) :]]
    statement = ir.InlineAsm(
        ir.FunctionType(returned, [operand.llvm.type for operand in operands]),
        text,
        ",".join(constraints if pure else [*constraints, "~{memory}"]),
        side_effect=not pure,
    )
    attributes = ["nounwind"] + ["readnone"] * pure + ["convergent"] * (".sync" in text)
    result = builder.call(statement, [operand.llvm for operand in operands], attrs=attributes)
    if len(results) > 1:
        return [Value(builder.extract_value(result, index)) for index in range(len(results))]
    return [Value(result)] if results else []


def opaque(value: Value) -> Value:
    """`value` behind a `mov`: LLVM may reuse or hoist it, but not reassociate its terms."""
    return ptx("mov.b32 $0, $1;", "r", value, pure=True)[0]


def _pass_predicates_as_words(
    text: str, first: int, operands: Sequence[Value]
) -> tuple[str, tuple[Value, ...]]:
    """NVVM has no constraint for predicates. The assembler removes the round trip."""
    words = list(operands)
    for index, operand in enumerate(operands):
        if operand.kind == "b":
            name, number = f"condition{index}", first + index
            words[index] = Value(_builder.get().zext(operand.llvm, ir.IntType(32)))
            body = re.sub(rf"\${number}\b", name, text)
            text = f"{{ .reg .pred {name}; setp.ne.b32 {name}, ${number}, 0; {body} }}"
    return text, tuple(words)


def shared_memory() -> Value:
    """The address of the block's dynamic shared memory, aligned as TMA's swizzle needs."""
    builder, name = _builder.get(), "dynamic_shared"
    memory = builder.module.globals.get(name)
    if memory is None:
        memory = ir.GlobalVariable(builder.module, ir.ArrayType(ir.IntType(8), 0), name, 3)
        memory.linkage, memory.align = "external", 1024
    return Value(builder.ptrtoint(memory, ir.IntType(32)))


def pass_tensor_maps_by_value(count: int, arch: int) -> None:
    """Makes the kernel's first `count` parameters `const __grid_constant__ CUtensorMap`."""
    builder = _builder.get()
    kernel, module = builder.function, builder.module
    # libNVVM reads LLVM 7 for targets before sm_100, and a modern dialect from there on.
    spelling = ["byval" if arch < 100 else "byval([16 x i64])", "align 64"]

    class ByValue(ir.values.ArgumentAttributes):  # type: ignore[misc]
        def _to_list(self, _: object) -> list[str]:
            return spelling

    for parameter in kernel.args[1 : count + 1]:  # Numba's return slot comes first
        parameter.attributes = ByValue()
    positions = module.add_metadata([ir.IntType(32)(index + 1) for index in range(count)])
    annotation = [kernel, ir.MetaDataString(module, "grid_constant"), positions]
    annotations = cgutils.get_or_insert_named_metadata(module, "nvvm.annotations")
    annotations.add(module.add_metadata(annotation))


def traced(function: Callable[..., Any]) -> Any:
    """Makes `function` callable from a kernel.

    Numbers arrive as `Value`s, and tuples and named tuples as the same of `Value`s. It returns
    such things too, or None; a list comes back as a tuple.
    """

    def run(builder: Any, argument_types: Any, arguments: Any) -> Any:
        token = _builder.set(builder)
        try:
            return function(*_unpack(builder, argument_types, arguments))
        finally:
            _builder.reset(token)

    @functools.cache
    def result_type(argument_types: Any) -> Any:
        # Numba asks for the type before there is a kernel to emit into, so trace a dummy.
        signature = ir.FunctionType(ir.VoidType(), [_llvm_type(argument_types)])
        dry_run = ir.Function(ir.Module(), signature, "dry_run")
        builder = ir.IRBuilder(dry_run.append_basic_block())
        return _numba_type(run(builder, argument_types, dry_run.args[0]))

    def typer(typing_context: Any, *arguments: Any) -> Any:
        packed = types.StarArgTuple.from_types(arguments)

        def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            result = run(builder, signature.args[0], values[0])
            return _pack(context, builder, signature.return_type, result)

        return result_type(packed)(packed), generate

    return intrinsic(typer)


def _llvm_type(numba_type: Any) -> Any:
    if isinstance(numba_type, types.BaseTuple):
        return ir.LiteralStructType([_llvm_type(member) for member in numba_type])
    if numba_type == TENSOR_MAP:
        return ir.IntType(64).as_pointer()
    plain = types.unliteral(numba_type)
    return next(llvm_type for llvm_type, known in _KINDS.values() if known == plain)


def _numba_type(value: Any) -> Any:
    if value is None:
        return types.void
    if isinstance(value, Value):
        return _KINDS[value.kind][1]
    named = type(value) if hasattr(value, "_fields") else None
    return types.BaseTuple.from_types([_numba_type(member) for member in value], named)


def _unpack(builder: Any, numba_type: Any, llvm: Any) -> Any:
    if numba_type == TENSOR_MAP:
        return Value(builder.ptrtoint(llvm, ir.IntType(64)))
    if not isinstance(numba_type, types.BaseTuple):
        return Value(llvm)
    members = [
        _unpack(builder, member, builder.extract_value(llvm, index))
        for index, member in enumerate(numba_type)
    ]
    if isinstance(numba_type, types.BaseNamedTuple):
        return numba_type.instance_class(*members)
    return tuple(members)


def _pack(context: Any, builder: Any, numba_type: Any, value: Value | Sequence[Any] | None) -> Any:
    if value is None:
        return context.get_dummy_value()
    if isinstance(value, Value):
        return value.llvm
    members = [_pack(context, builder, *pair) for pair in zip(numba_type, value, strict=True)]
    return context.make_tuple(builder, numba_type, members)
