"""Comparisons and selection."""

from collections.abc import Callable

import numpy as np

from rudatune.emulator.instructions.decoder import Decoder, instruction
from rudatune.emulator.machine.batch import Action, Batch
from rudatune.emulator.ptx.formats import (
    BITS,
    DTYPES,
    FLOATS,
    INTEGERS,
    PRED,
    Array,
    decode,
    encode,
    flush_subnormals,
)
from rudatune.emulator.ptx.kernel import Mask

Relation = Callable[[Array, Array], Array]

_ORDER: dict[str, Relation] = {
    "eq": np.equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
}
_INTEGER_RELATIONS: dict[str, Relation] = {
    **_ORDER,
    "ne": np.not_equal,
    "lo": np.less,
    "ls": np.less_equal,
    "hi": np.greater,
    "hs": np.greater_equal,
}
# Those that end in "u" also hold when either side is NaN.
_FLOAT_RELATIONS: dict[str, Relation] = {
    **_ORDER,
    "ne": lambda a, b: (a < b) | (a > b),
    "equ": lambda a, b: ~((a < b) | (a > b)),
    "neu": np.not_equal,
    "ltu": lambda a, b: ~(a >= b),
    "leu": lambda a, b: ~(a > b),
    "gtu": lambda a, b: ~(a <= b),
    "geu": lambda a, b: ~(a < b),
    "nan": lambda a, b: np.isnan(a) | np.isnan(b),
    "num": lambda a, b: ~(np.isnan(a) | np.isnan(b)),
}
_COMBINATIONS = {"and": np.logical_and, "or": np.logical_or, "xor": np.logical_xor}


@instruction("setp")
def set_predicate(op: Decoder) -> Action:
    name = op.require(*BITS, *INTEGERS, *FLOATS)
    relation, combination = _relation(op, name), op.option(*_COMBINATIONS)
    d, a, b, *rest = op.operands(4 if combination else 3)
    if not combination and "|" not in d:
        return op.uniform(name, relation, 2)
    writers = [op.target(x) for x in d.split("|")]
    left, right = op.source(a, DTYPES[name]), op.source(b, DTYPES[name])
    other = op.source(rest[0] if rest else "1", PRED)
    combine = _COMBINATIONS[combination or "and"]

    def run(batch: Batch, mask: Mask) -> None:
        registers = batch.registers
        holds, third = relation(left(registers), right(registers)), other(registers)
        for write, value in zip(writers, (holds, ~holds), strict=False):
            write(registers, mask, combine(value, third))

    return run


@instruction("set")
def set_value(op: Decoder) -> Action:
    result = op.require("u16", "s16", "u32", "s32", "f16", "bf16", "f32")
    name = op.require(*BITS, *INTEGERS, *FLOATS)
    relation = _relation(op, name)
    true = encode(np.ones(1), result) if result in FLOATS else np.array([-1]).astype(DTYPES[result])
    return op.uniform(name, lambda a, b: np.where(relation(a, b), true, 0), 2)


@instruction("selp")
def select(op: Decoder) -> Action:
    dtype = DTYPES[op.require(*BITS, *INTEGERS, "f32", "f64")]
    d, a, b, condition = op.operands(4)
    return op.compute(d, np.where, (condition, PRED), (a, dtype), (b, dtype))


@instruction("testp")
def classify(op: Decoder) -> Action:
    tests: dict[str, Callable[[Array], Array]] = {
        "finite": np.isfinite,
        "infinite": np.isinf,
        "notanumber": np.isnan,
        "number": lambda x: ~np.isnan(x),
    }
    return op.uniform(op.require("f32", "f64"), tests[op.require(*tests)], 1)


def _relation(op: Decoder, name: str) -> Relation:
    if name not in FLOATS:
        return _INTEGER_RELATIONS[op.require(*_INTEGER_RELATIONS)]
    relation = _FLOAT_RELATIONS[op.require(*_FLOAT_RELATIONS)]
    if op.option("ftz"):
        return lambda a, b: relation(*(flush_subnormals(decode(x, name), name) for x in (a, b)))
    return lambda a, b: relation(decode(a, name), decode(b, name))
