"""Atomics. Lanes that share an address update it in the order of their threads."""

from collections.abc import Callable
from typing import Any

import numpy as np

from rudatune.emulator.instructions.decoder import Decoder, instruction
from rudatune.emulator.instructions.load_store import SCOPES
from rudatune.emulator.machine.batch import Action, Batch
from rudatune.emulator.ptx.formats import (
    BITS,
    DTYPES,
    F64,
    FLOATS,
    INTEGERS,
    PAIRS,
    Array,
    decode,
    encode,
)
from rudatune.emulator.ptx.kernel import Mask

_UPDATES: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "min": np.minimum,
    "max": np.maximum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "exch": lambda old, new: new,
    "cas": lambda old, expected, new: np.where(old == expected, new, old),
    "inc": lambda old, limit: np.where(old >= limit, 0, old + 1),
    "dec": lambda old, limit: np.where((old == 0) | (old > limit), limit, old - 1),
}


@instruction("atom", "red")
def atomic(op: Decoder) -> Action:
    op.option("relaxed", "acquire", "release", "acq_rel")
    op.option(*SCOPES)
    op.cache_hint()
    space, kind = op.space("global", "shared"), op.require(*_UPDATES)
    name = op.require(*BITS, *INTEGERS, *((*FLOATS, *PAIRS) if kind == "add" else ()))
    dtype, update, in_sequence = DTYPES[name], _UPDATES[kind], _in_sequence(kind)
    if op.option("noftz"):
        in_sequence = None

        def update(old: Array, addend: Array) -> Array:
            return encode(decode(old, name).astype(F64) + decode(addend, name), name)

    operands = op.operands(2 + (op.name == "atom") + (kind == "cas"))
    d, a, *sources = operands if op.name == "atom" else ["_", *operands]
    write, address, readers = op.target(d), op.address(a), [op.source(x, dtype) for x in sources]

    def run(batch: Batch, mask: Mask) -> None:
        registers, width = batch.registers, dtype.itemsize
        values = [read(registers) for read in readers]
        before = np.zeros(batch.size, dtype)
        for access in batch.spaces.locate(space, address(registers), width, mask):
            if access.space == "shared" and batch.races:
                batch.races.atomic(access.lanes, access.offsets, width)
            memory, indices = access.units(width).view(dtype), access.indices(width)
            initial = memory[indices]
            cells, counts = np.unique(indices, return_counts=True)
            if in_sequence is not None and cells.size < counts.max():
                by_cell = access.lanes[np.argsort(indices, kind="stable")]
                for cell, lanes in zip(cells, np.split(by_cell, counts.cumsum()[:-1]), strict=True):
                    history = in_sequence(memory[cell : cell + 1], *(x[lanes] for x in values))
                    before[lanes], memory[cell] = history[:-1], history[-1]
            else:
                for group in _conflict_free_groups(indices):
                    lanes, cells = access.lanes[group], indices[group]
                    before[lanes] = old = memory[cells]
                    memory[cells] = update(old, *(value[lanes] for value in values))
            if kind in ("cas", "exch") and np.array_equal(memory[indices], initial):
                batch.is_spinning = True  # most likely on a lock that another lane holds
        write(registers, mask, before)

    return run


def _in_sequence(kind: str) -> Callable[..., Array] | None:
    """The values that one address goes through, from its first, as many lanes update it."""
    update = _UPDATES[kind]
    if isinstance(update, np.ufunc):
        return lambda first, values: update.accumulate(np.append(first, values), dtype=first.dtype)
    if kind == "exch":
        return np.append
    return _swaps_in_sequence if kind == "cas" else None


def _swaps_in_sequence(first: Array, expected: Array, new: Array) -> Array:
    history, done = first.repeat(expected.size + 1), 0
    while (swaps := (expected[done:] == history[done]) & (new[done:] != history[done])).any():
        done += int(swaps.argmax()) + 1
        history[done:] = new[done - 1]
    return history


def _conflict_free_groups(indices: Array) -> list[Array]:
    """Positions in `indices`, in groups that each name no address twice."""
    order = np.argsort(indices, kind="stable")
    ordered = indices[order]
    rank = np.arange(indices.size) - np.searchsorted(ordered, ordered)
    return np.split(order[np.argsort(rank, kind="stable")], np.cumsum(np.bincount(rank))[:-1])
