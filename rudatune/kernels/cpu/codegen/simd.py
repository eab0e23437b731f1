"""A small language for writing routines in explicit SIMD, over llvmlite's IR builder.

Every argument of a routine is a 64-bit integer, addresses included. Offsets are in bytes.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

from llvmlite import ir

Vector: TypeAlias = Any

_I8, _I32, _I64 = ir.IntType(8), ir.IntType(32), ir.IntType(64)
WORD = 8  # bytes in an entry of a table


class Int:
    """A whole number known only when the routine runs."""

    def __init__(self, builder: Any, value: Any) -> None:
        self.builder, self.value = builder, value

    def __add__(self, other: Int | int) -> Int:
        return Int(self.builder, self.builder.add(self.value, _raw(other)))

    def __sub__(self, other: Int | int) -> Int:
        return Int(self.builder, self.builder.sub(self.value, _raw(other)))

    def __mul__(self, other: Int | int) -> Int:
        return Int(self.builder, self.builder.mul(self.value, _raw(other)))

    def __floordiv__(self, other: int) -> Int:
        return Int(self.builder, self.builder.udiv(self.value, _raw(other)))

    def __lt__(self, other: Int | int) -> Any:
        return self.builder.icmp_signed("<", self.value, _raw(other))

    def __gt__(self, other: Int | int) -> Any:
        return self.builder.icmp_signed(">", self.value, _raw(other))

    def __lshift__(self, bits: Int | int) -> Int:
        return Int(self.builder, self.builder.shl(self.value, _raw(bits)))

    def __or__(self, other: Int | int) -> Int:
        return Int(self.builder, self.builder.or_(self.value, _raw(other)))

    def is_set(self) -> Any:
        return self.builder.icmp_signed("!=", self.value, _I64(0))

    def at_most(self, limit: Int | int) -> Int:
        return Int(self.builder, self.builder.select(self < limit, self.value, _raw(limit)))

    def at_least(self, limit: Int | int) -> Int:
        return Int(self.builder, self.builder.select(self > limit, self.value, _raw(limit)))


def _raw(number: Int | int) -> Any:
    return number.value if isinstance(number, Int) else _I64(number)


class Variable:
    """A value that changes in loops. LLVM keeps it in a register."""

    def __init__(self, builder: Any, value: Any) -> None:
        self._builder, self._is_int = builder, isinstance(value, Int)
        with builder.goto_entry_block():
            self._slot = builder.alloca(_I64 if self._is_int else value.type)
        self.set(value)

    def get(self) -> Any:
        value = self._builder.load(self._slot)
        return Int(self._builder, value) if self._is_int else value

    def set(self, value: Any) -> None:
        self._builder.store(value.value if self._is_int else value, self._slot)


class Code:
    """The body of one routine, on vectors of `lanes` floats of `itemsize` bytes."""

    def __init__(self, name: str, arguments: int, itemsize: int, lanes: int) -> None:
        self.module = ir.Module(name)
        function = ir.Function(
            self.module, ir.FunctionType(ir.VoidType(), [_I64] * arguments), name
        )
        function.attributes.add("nounwind")
        self._builder = ir.IRBuilder(function.append_basic_block())
        self._builder.branch(body := function.append_basic_block())
        self._builder.position_at_end(body)
        self.arguments = [Int(self._builder, argument) for argument in function.args]
        self.itemsize, self.lanes, self.vector_bytes = itemsize, lanes, itemsize * lanes
        self._float = ir.FloatType() if itemsize == 4 else ir.DoubleType()

    def finish(self) -> None:
        self._builder.ret_void()

    # Control

    def number(self, value: int) -> Int:
        return Int(self._builder, _I64(value))

    def variable(self, value: Any) -> Variable:
        return Variable(self._builder, value)

    def opaque(self, number: Int) -> Int:
        """The same number in one register, which LLVM will not split into an address per use."""
        kind = ir.FunctionType(_I64, [_I64])
        return Int(self._builder, self._builder.asm(kind, "", "=r,0", [number.value], True))

    @contextlib.contextmanager
    def loop(self, start: Int | int, stop: Int | int, step: int = 1) -> Iterator[Int]:
        builder = self._builder
        index = self.variable(Int(builder, _raw(start)))
        test, body, end = (builder.append_basic_block() for _ in range(3))
        builder.branch(test)
        builder.position_at_end(test)
        builder.cbranch(index.get() < stop, body, end)
        builder.position_at_end(body)
        yield index.get()
        index.set(index.get() + step)
        builder.branch(test)
        builder.position_at_end(end)

    @contextlib.contextmanager
    def each_item(self, counter: Int, count: Int) -> Iterator[Int]:
        """Loops over the numbers below `count` that this thread takes from a shared counter."""
        builder = self._builder
        test, body, end = (builder.append_basic_block() for _ in range(3))
        builder.branch(test)
        builder.position_at_end(test)
        index = self.atomically("add", counter, 1)
        builder.cbranch(index < count, body, end)
        builder.position_at_end(body)
        yield index
        builder.branch(test)
        builder.position_at_end(end)

    @contextlib.contextmanager
    def when(self, *conditions: Any) -> Iterator[None]:
        all_hold = conditions[0]
        for condition in conditions[1:]:
            all_hold = self._builder.and_(all_hold, condition)
        with self._builder.if_then(all_hold):
            yield

    # Memory

    def entry(self, table: Int, index: Int | int) -> Int:
        """`table[index]`, from a table of 64-bit numbers."""
        pointer = self._pointer(table, index * WORD, _I64)
        return Int(self._builder, self._builder.load(pointer, align=WORD))

    def atomically(self, operation: str, address: Int, operand: Int | int) -> Int:
        """Applies one of LLVM's `atomicrmw` operations to a word. Returns its earlier value."""
        word = self._pointer(address, 0, _I64)
        return Int(
            self._builder, self._builder.atomic_rmw(operation, word, _raw(operand), "monotonic")
        )

    def load(self, address: Int, offset: Int | int = 0, *, lanes: int = 0) -> Vector:
        pointer = self._pointer(address, offset, ir.VectorType(self._float, lanes or self.lanes))
        return self._builder.load(pointer, align=self.itemsize)

    def store(self, vector: Vector, address: Int, offset: Int | int = 0) -> None:
        pointer = self._pointer(address, offset, vector.type)
        self._builder.store(vector, pointer, align=self.itemsize)

    def load_first(self, count: Int | None, address: Int, offset: Int | int = 0) -> Vector:
        """The first `count` lanes, and zeros; memory past them is not touched. `None` is all."""
        if count is None:
            return self.load(address, offset)
        zero = self.constant(0)
        pointer = self._pointer(address, offset, zero.type)
        name = f"llvm.masked.load.{self._suffix}.p0"
        return self._call(name, zero.type, pointer, _I32(self.itemsize), self._mask(count), zero)

    def store_first(
        self, count: Int | None, vector: Vector, address: Int, offset: Int | int = 0
    ) -> None:
        if count is None:
            self.store(vector, address, offset)
            return
        pointer = self._pointer(address, offset, vector.type)
        name = f"llvm.masked.store.{self._suffix}.p0"
        self._call(name, ir.VoidType(), vector, pointer, _I32(self.itemsize), self._mask(count))

    def broadcast(self, address: Int, offset: Int | int = 0) -> Vector:
        scalar = self._builder.load(self._pointer(address, offset, self._float), align=1)
        return self._splat(scalar)

    def prefetch(self, address: Int, offset: Int | int = 0, *, level: int = 1) -> None:
        """A hint, which never faults. `level` is the cache to fill."""
        pointer = self._pointer(address, offset, _I8)
        self._call("llvm.prefetch.p0", ir.VoidType(), pointer, _I32(0), _I32(4 - level), _I32(1))

    # Arithmetic

    def constant(self, value: float) -> Vector:
        return ir.Constant(ir.VectorType(self._float, self.lanes), [float(value)] * self.lanes)

    def add(self, left: Vector, right: Vector) -> Vector:
        return self._builder.fadd(left, right)

    def subtract(self, left: Vector, right: Vector) -> Vector:
        return self._builder.fsub(left, right)

    def multiply(self, left: Vector, right: Vector) -> Vector:
        return self._builder.fmul(left, right)

    def divide(self, left: Vector, right: Vector) -> Vector:
        return self._builder.fdiv(left, right)

    def clamp(self, vector: Vector, low: Vector, high: Vector) -> Vector:
        """A NaN stays."""
        builder = self._builder
        vector = builder.select(builder.fcmp_ordered("<", vector, low), low, vector)
        return builder.select(builder.fcmp_ordered(">", vector, high), high, vector)

    def multiply_add(self, left: Vector, right: Vector, addend: Vector) -> Vector:
        # Unlike llvm.fma, this does not become a library call where the processor has no FMA.
        return self._call(f"llvm.fmuladd.{self._suffix}", addend.type, left, right, addend)

    def shuffle(self, left: Vector, right: Vector, picks: Sequence[int]) -> Vector:
        """Lanes of `left` and `right`, numbered as if the two lay end to end."""
        order = ir.Constant(ir.VectorType(_I32, len(picks)), list(picks))
        return self._builder.shuffle_vector(left, right, order)

    # The floats' bits

    def shift_bits_left(self, vector: Vector, count: int) -> Vector:
        bits = self._bits(vector)
        shifted = self._builder.shl(bits, ir.Constant(bits.type, [count] * self.lanes))
        return self._builder.bitcast(shifted, vector.type)

    def larger_magnitude(self, magnitude: Vector, vector: Vector) -> Vector:
        """Of `magnitude` and `abs(vector)`. A NaN counts as the largest."""
        left = self._bits(magnitude)
        right = self._bits(self._call(f"llvm.fabs.{self._suffix}", vector.type, vector))
        larger = self._builder.select(self._builder.icmp_signed(">", left, right), left, right)
        return self._builder.bitcast(larger, vector.type)

    def largest_bits(self, magnitudes: Vector) -> Int:
        """The bits of the largest lane."""
        bits = self._bits(magnitudes)
        name = f"llvm.vector.reduce.smax.v{self.lanes}i{8 * self.itemsize}"
        return Int(
            self._builder, self._builder.zext(self._call(name, bits.type.element, bits), _I64)
        )

    def _bits(self, vector: Vector) -> Any:
        kind = ir.VectorType(ir.IntType(8 * self.itemsize), self.lanes)
        return self._builder.bitcast(vector, kind)

    @property
    def _suffix(self) -> str:
        return f"v{self.lanes}f{8 * self.itemsize}"

    def _pointer(self, address: Int, offset: Int | int, pointee: Any) -> Any:
        start = self._builder.inttoptr(address.value, _I8.as_pointer())
        return self._builder.bitcast(self._builder.gep(start, [_raw(offset)]), pointee.as_pointer())

    def _splat(self, scalar: Any) -> Vector:
        empty = ir.Constant(ir.VectorType(scalar.type, self.lanes), ir.Undefined)
        first = self._builder.insert_element(empty, scalar, _I32(0))
        return self.shuffle(first, empty, [0] * self.lanes)

    def _mask(self, count: Int) -> Any:
        lane = ir.Constant(ir.VectorType(_I32, self.lanes), list(range(self.lanes)))
        limit = self._builder.trunc(count.at_most(self.lanes).value, _I32)
        return self._builder.icmp_signed("<", lane, self._splat(limit))

    def _call(self, name: str, result: Any, *arguments: Any) -> Any:
        if name not in self.module.globals:
            kind = ir.FunctionType(result, [argument.type for argument in arguments])
            ir.Function(self.module, kind, name)
        return self._builder.call(self.module.globals[name], arguments)
