"""The epilogue's block of parameters, and the activations. They are chosen as a kernel runs."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from rudatune.kernels.cuda.instructions import fma
from rudatune.kernels.cuda.parameters import Int32, Int64
from rudatune.kernels.cuda.tracing import Value, changed_if, constant, ptx, select
from rudatune.kernels.tasks import BOUNDS

CODES = {None: 0, "relu": 1, "relu6": 2, "silu": 3}

_LN_2_PARTS = 0.693359375, -2.1219444005469058e-4  # the first times an exponent is exact
_LARGEST_EXPONENT = 700.0


class Epilogue(NamedTuple):
    """What a kernel does to a sum before it rounds it. In split-K, the first split adds."""

    bias: Int64  # this and the next are addresses, or null
    residual: Int64  # its elements lie at the offsets of the result's
    activation: Int32  # one of `CODES`


def activated(code: Value, numbers: Sequence[Value]) -> list[Value]:
    """All threads have the same `code`, so they skip together what it does not ask for."""
    kind, is_silu = numbers[0].kind, code.equals(CODES["silu"])

    def clamped() -> list[Value]:
        low, high = (constant(float(bound), kind) for bound in BOUNDS["relu6"])
        high = select(code.equals(CODES["relu6"]), high, constant(math.inf, kind))
        return [select(x < low, low, select(x > high, high, x)) for x in numbers]  # a NaN stays

    numbers = changed_if((code > 0) & ~is_silu, numbers, clamped)
    return changed_if(is_silu, numbers, lambda: list(map(_silu, numbers)))


def _silu(x: Value) -> Value:
    if x.kind == "f":
        (power,) = ptx("ex2.approx.ftz.f32 $0, $1;", "f", x * -math.log2(math.e), pure=True)
        return x * ptx("rcp.approx.ftz.f32 $0, $1;", "f", power + 1.0, pure=True)[0]
    # A float64 division would be a call, which needs a stack. Newton's method needs none.
    one, limit = constant(1.0, "d"), constant(_LARGEST_EXPONENT, "d")
    is_tiny = x < limit * -1.0
    exponent = select(is_tiny, limit, select(x > limit, limit, x) * -1.0)
    denominator = _exp(exponent) + one
    (inverse,) = ptx("rcp.approx.ftz.f64 $0, $1;", "d", denominator, pure=True)
    for _ in range(2):
        inverse = fma(fma(denominator * -1.0, inverse, one), inverse, inverse)
    return x * select(is_tiny, constant(0.0, "d"), inverse)


def _exp(x: Value) -> Value:
    """In float64: `2**n * exp(r)`, with `r` small enough for a short Taylor series."""
    # Adding this rounds to a whole number, and leaves the biased exponent in the lowest bits.
    shifter = 1.5 * 2**52 + 1023
    shifted = fma(x, constant(1 / math.log(2), "d"), constant(shifter, "d"))
    for part in _LN_2_PARTS:
        x = fma(shifted + -shifter, constant(-part, "d"), x)
    series = constant(1 / math.factorial(13), "d")
    for power in reversed(range(13)):
        series = fma(series, x, constant(1 / math.factorial(power), "d"))
    return series * (shifted.bits_as("l") << 52).bits_as("d")
