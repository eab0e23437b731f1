"""The epilogue in compiled code: its block of parameters, and the activations in SIMD.

A routine adds the bias and the residual, and clamps, before it stores. SiLU is too long to repeat
for every accumulator of every tile, so it is a routine of its own, run on rows just stored.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable

import attrs
import numpy as np

from rudatune.kernels.cpu.codegen.compiler import routine_address
from rudatune.kernels.cpu.codegen.simd import Code, Int, Variable, Vector
from rudatune.kernels.cpu.host import Host
from rudatune.kernels.cpu.views import Array, float_type
from rudatune.kernels.tasks import BOUNDS, ITEMSIZE, Task

# The words of the block that a compiled loop gets as `epilogue`. Each is an address, or 0: of the
# bias; of the residual, which has the result's strides; of two floats to clamp to; and of `Silu`.
BIAS, RESIDUAL, CLAMP, SILU = range(4)

ActivationWords = tuple[int, int]  # the last two of those, which are known when a task is planned
NO_ACTIVATION: ActivationWords = (0, 0)

_LN_2_HIGH = 0.693359375  # so few bits that its product with an exponent is exact
_LN_2_LOW = -2.1219444005469058e-4


def activation_words(task: Task, host: Host) -> ActivationWords:
    itemsize = ITEMSIZE[task.dtype]
    if task.activation == "silu":
        routine = Silu(itemsize=itemsize, lanes=host.vector_bytes // itemsize)
        return 0, routine_address(routine, host.folder)
    return (_bounds(task.activation, itemsize).ctypes.data, 0) if task.activation else NO_ACTIVATION


@functools.cache  # which also keeps them alive
def _bounds(activation: str, itemsize: int) -> Array:
    return np.array(BOUNDS[activation], float_type(itemsize))


def clamp_all(code: Code, bounds: Int, totals: Iterable[Variable]) -> None:
    """Does nothing if `bounds` is 0."""
    with code.when(bounds.is_set()):
        low, high = code.broadcast(bounds), code.broadcast(bounds, code.itemsize)
        for total in totals:
            lanes = range(total.get().type.count)
            limits = (code.shuffle(each, each, lanes) for each in (low, high))
            total.set(code.clamp(total.get(), *limits))


@attrs.frozen(kw_only=True)
class Silu:
    """`x / (1 + exp(-x))` in place, on `columns` floats from `offset` in each of `count` rows."""

    itemsize: int
    lanes: int
    arguments = 4

    def emit(self, code: Code) -> None:
        rows, count, offset, columns = code.arguments
        whole = columns // self.lanes * self.lanes
        with code.loop(0, count) as row:
            start = code.entry(rows, row) + offset
            with code.loop(0, whole, self.lanes) as column:
                self._apply(code, start + column * self.itemsize, None)
            with code.when(whole < columns):
                self._apply(code, start + whole * self.itemsize, columns - whole)

    def _apply(self, code: Code, address: Int, lanes: Int | None) -> None:
        x = code.load_first(lanes, address)
        denominator = code.add(code.constant(1), _exp(code, code.subtract(code.constant(0), x)))
        code.store_first(lanes, code.divide(x, denominator), address)


def _exp(code: Code, x: Vector) -> Vector:
    """`2**n * exp(r)`, with `r` small enough for a short Taylor series. It overflows to inf."""
    info, constant = np.finfo(float_type(code.itemsize)), code.constant
    x = code.clamp(
        x, constant((info.minexp + 2) * math.log(2)), constant(info.maxexp * math.log(2))
    )
    # Adding this rounds to a whole number, and leaves the biased exponent in the lowest bits.
    shifter = constant(1.5 * 2**info.nmant + info.maxexp - 1)
    shifted = code.multiply_add(x, constant(1 / math.log(2)), shifter)
    n = code.subtract(shifted, shifter)
    for part in _LN_2_HIGH, _LN_2_LOW:
        x = code.multiply_add(n, constant(-part), x)
    degree = 7 if code.itemsize == 4 else 13
    series = constant(1 / math.factorial(degree))
    for power in reversed(range(degree)):
        series = code.multiply_add(series, x, constant(1 / math.factorial(power)))
    return code.multiply(series, code.shift_bits_left(shifted, info.nmant))
