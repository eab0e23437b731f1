"""`cvt`: conversions between numbers."""

from collections.abc import Callable
from typing import Any

import numpy as np

from rudatune.emulator.instructions.decoder import Decoder, instruction
from rudatune.emulator.machine.batch import Action
from rudatune.emulator.ptx.formats import (
    BYTES,
    DTYPES,
    F32,
    F64,
    FLOATS,
    INTEGERS,
    PAIRS,
    ROUNDINGS,
    U32,
    Array,
    DType,
    decode,
    encode,
    flush_subnormals,
    saturate,
)

_TO_INTEGER: dict[str, Callable[[Array], Array]] = {
    "rni": np.rint,
    "rzi": np.trunc,
    "rmi": np.floor,
    "rpi": np.ceil,
}


@instruction("cvt")
def convert(op: Decoder) -> Action:
    target = op.require(*INTEGERS, *BYTES, *FLOATS, *PAIRS, "tf32")
    if target in PAIRS:
        return _pack_pair(op, target)
    if target == "tf32":
        return _to_tf32(op)
    source = op.require(*INTEGERS, *BYTES, *FLOATS)
    if source not in FLOATS:
        function = _from_integer(op, target) if target in FLOATS else _resize(op, source, target)
        return op.uniform(source, function, 1)
    # Only float32 is ever flushed, on either side.
    flush = op.option("ftz")
    finish = _between_floats(op, target) if target in FLOATS else _to_integer(op, DTYPES[target])

    def from_float(x: Array) -> Array:
        value = decode(x, source)
        result = finish(flush_subnormals(value, source) if flush and source == "f32" else value)
        return flush_subnormals(result, target) if flush and target == "f32" else result

    return op.uniform(source, from_float, 1)


def _resize(op: Decoder, source: str, target: str) -> Callable[[Array], Array]:
    dtype = DTYPES[target]
    if not op.option("sat"):
        return lambda x: x.astype(dtype)
    held, wanted = np.iinfo(DTYPES[source]), np.iinfo(dtype)
    low, high = max(held.min, wanted.min), min(held.max, wanted.max)
    return lambda x: np.clip(x, low, high).astype(dtype)


def _from_integer(op: Decoder, target: str) -> Callable[[Array], Array]:
    rounding = op.require(*ROUNDINGS)
    op.option("ftz")  # no integer gives a subnormal
    if rounding == "rn" and target in ("f32", "f64"):
        return lambda x: x.astype(DTYPES[target])
    return lambda x: encode(x.astype(np.longdouble), target, rounding)


def _between_floats(op: Decoder, target: str) -> Callable[[Array], Array]:
    to_whole = _TO_INTEGER.get(op.option(*_TO_INTEGER))
    rounding, clamp = op.option(*ROUNDINGS) or "rn", op.option("sat", "relu")

    def finish(value: Array) -> Array:
        if to_whole:
            value = to_whole(value)
        if clamp:
            value = saturate(value) if clamp == "sat" else np.maximum(value, 0)
        return encode(value, target, rounding)

    return finish


def _to_integer(op: Decoder, dtype: DType) -> Callable[[Array], Array]:
    to_whole, limits = _TO_INTEGER[op.require(*_TO_INTEGER)], np.iinfo(dtype)
    op.option("sat")  # it always saturates

    def finish(value: Array) -> Array:
        whole = to_whole(value.astype(F64))
        result = np.where(
            whole >= limits.max, limits.max, np.maximum(whole, limits.min).astype(dtype)
        )
        # NaN gives 0, unless either side has 64 bits: then it gives the top bit alone.
        top_bit = np.array(1 << limits.bits - 1, np.uint64).astype(dtype)
        return np.where(
            np.isnan(whole), top_bit if 8 in (value.itemsize, dtype.itemsize) else 0, result
        )

    return finish


def _pack_pair(op: Decoder, target: str) -> Action:
    op.needs(80)
    rounding, relu = op.require("rn", "rz"), op.option("relu")

    def pack(high: Array, low: Array) -> Array:
        both = np.empty(2 * low.size, F32)
        both[0::2], both[1::2] = low, high
        return encode(np.maximum(both, 0) if relu else both, target, rounding)

    return op.uniform(op.require("f32"), pack, 2)


def _to_tf32(op: Decoder) -> Action:
    rounding = op.require("rna", "rn", "rz")
    op.needs(80 if rounding == "rna" else 90)

    def shorten(x: Array) -> Array:
        bits: Any = x.view(U32)
        half = 0x1000 if rounding == "rna" else 0xFFF + (bits >> 13 & 1) if rounding == "rn" else 0
        return np.where(np.isnan(x), 0x7FFFE000, (bits + half) & 0xFFFFE000)

    return op.uniform(op.require("f32"), shorten, 1)
