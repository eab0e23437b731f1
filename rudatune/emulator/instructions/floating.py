"""Floating-point arithmetic. The approximate instructions give the correctly rounded result."""

from collections.abc import Callable

import numpy as np

from rudatune.emulator.instructions.decoder import Decoder, instruction
from rudatune.emulator.machine.batch import Action
from rudatune.emulator.ptx.formats import (
    DTYPES,
    F32,
    F64,
    FLOATS,
    PAIRS,
    ROUNDINGS,
    UNSIGNED,
    Array,
    decode,
    encode,
    flush_subnormals,
    saturate,
)
from rudatune.emulator.reports import Unsupported

# A result in float64, and its rounding error.
Inexact = tuple[Array, Array | None]


def _two_sum(a: Array, b: Array) -> tuple[Array, Array]:
    total = a + b
    b_part = total - a
    return total, _finite((a - (total - b_part)) + (b - b_part))


def _two_product(a: Array, b: Array) -> tuple[Array, Array]:
    product = a * b
    (a_high, a_low), (b_high, b_low) = _halves(a), _halves(b)
    error = (a_high * b_high - product) + a_high * b_low + a_low * b_high + a_low * b_low
    return product, _finite(error)


def _halves(x: Array) -> tuple[Array, Array]:
    """Two numbers of 26 bits each, whose products are exact."""
    scaled = x * (2.0**27 + 1)
    high = scaled - (scaled - x)
    return high, x - high


def _finite(error: Array) -> Array:
    return np.where(np.isfinite(error), error, 0.0)


def _fused(a: Array, b: Array, c: Array) -> tuple[Array, Array]:
    product, product_error = _two_product(a, b)
    total, sum_error = _two_sum(product, c)
    rest = sum_error + product_error
    result = np.where(rest == 0, total, total + rest)  # adding zero would lose the sign of -0
    return result, _finite((total - result) + rest)


def _quotient(a: Array, b: Array) -> Inexact:
    quotient = a / b
    return quotient, _finite(_fused(-quotient, b, a)[0] / b)


def _root(a: Array) -> Inexact:
    root = np.sqrt(a)
    return root, _finite(_fused(-root, root, a)[0] / (2 * root))


def _least(a: Array, b: Array) -> Array:
    return np.where((a == b) & np.signbit(a), a, np.where(a == b, b, np.fmin(a, b)))


_ROUNDED: dict[str, tuple[Callable[..., Inexact], int]] = {
    "add": (_two_sum, 2),
    "sub": (lambda a, b: _two_sum(a, -b), 2),
    "mul": (_two_product, 2),
    "fma": (_fused, 3),
    "mad": (_fused, 3),
    "div": (_quotient, 2),
    "rcp": (lambda a: _quotient(np.ones_like(a), a), 1),
    "sqrt": (_root, 1),
}
_APPROXIMATE: dict[str, Callable[[Array], Array]] = {
    "rsqrt": lambda a: 1 / np.sqrt(a),
    "ex2": np.exp2,
    "lg2": np.log2,
    "sin": np.sin,
    "cos": np.cos,
    "tanh": np.tanh,
}
# The common forms, where NumPy's own rounding is the one wanted.
_NATIVE: dict[str, Callable[..., Array]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "rcp": np.reciprocal,
    "sqrt": np.sqrt,
}


@instruction("fma", "rcp", "sqrt", "copysign", *_APPROXIMATE)
def floating(op: Decoder) -> Action:
    name = op.require(*FLOATS, *PAIRS)
    flush = op.option("ftz")
    if op.name in ("neg", "abs") and not flush:
        return _sign_bits(op, name)
    rounding, clamp = "rn", ""
    if op.name in _ROUNDED:
        rounding = op.option(*ROUNDINGS) or "rn"
        clamp = op.option("sat", "relu")
        if op.name in ("div", "rcp", "sqrt"):
            op.option("approx", "full")
        function, count = _ROUNDED[op.name]
        if rounding == "rn" and not flush and not clamp and name in ("f32", "f64"):
            if op.name in _NATIVE:
                return op.uniform(name, _NATIVE[op.name], count)
            if name == "f32":
                return op.uniform(name, _fused_single, 3)
    else:
        exact, count = _unrounded(op)

        def function(*values: Array) -> Inexact:
            return exact(*values), None

    def evaluate(*registers: Array) -> Array:
        values = [decode(x, name).astype(F64) for x in registers]
        if flush:
            values = [flush_subnormals(x, name) for x in values]
        result, error = function(*values)
        if flush:
            result = flush_subnormals(result, name)
        if clamp:
            clamped = saturate(result) if clamp == "sat" else np.maximum(result, 0)
            result, error = clamped, None if error is None else error * (clamped == result)
        return encode(result, name, rounding, error)

    return op.uniform(name, evaluate, count)


def _fused_single(a: Array, b: Array, c: Array) -> Array:
    """The product is exact in float64. Rounding twice changes about one sum in 2**29."""
    total: Array = np.multiply(a, b, dtype=F64)
    total += c
    return total.astype(F32)


def _unrounded(op: Decoder) -> tuple[Callable[..., Array], int]:
    if op.name in _APPROXIMATE:
        op.require("approx")
        return _APPROXIMATE[op.name], 1
    if op.name in ("neg", "abs"):
        return np.negative if op.name == "neg" else np.abs, 1
    if op.name == "copysign":
        return lambda sign, magnitude: np.copysign(magnitude, sign), 2
    if op.name not in ("min", "max"):
        raise Unsupported(f"`{op.name}` takes no floats")
    sign, keeps_nan = 1 if op.name == "min" else -1, op.option("NaN")

    def extreme(a: Array, b: Array) -> Array:
        result = sign * _least(sign * a, sign * b)
        return np.where(np.isnan(a) | np.isnan(b), np.nan, result) if keeps_nan else result

    return extreme, 2


def _sign_bits(op: Decoder, name: str) -> Action:
    bits = UNSIGNED[DTYPES[name].itemsize]
    sign = bits.type(0x80008000 if name in PAIRS else 1 << 8 * bits.itemsize - 1)
    d, a = op.operands(2)
    return op.compute(
        d, (lambda x: x ^ sign) if op.name == "neg" else lambda x: x & ~sign, (a, bits)
    )
