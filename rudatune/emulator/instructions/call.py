"""The functions that the driver provides to kernels. All others are inlined when linking."""

import re
import struct
import sys

import numpy as np

from rudatune.emulator.instructions.decoder import Decoder, instruction
from rudatune.emulator.machine.batch import Action, Batch
from rudatune.emulator.ptx.formats import S64, U32, U64, Array
from rudatune.emulator.ptx.kernel import Mask
from rudatune.emulator.ptx.syntax import elements
from rudatune.emulator.reports import Unsupported

_CONVERSION = re.compile(r"%([-+ #0]*\d*(?:\.\d+)?)(hh|h|ll|l|z)?([diuxXocfFeEgGsp%])")


@instruction("call")
def call(op: Decoder) -> Action:
    op.option("uni")
    operands = op.operands(1, 2, 3, 4)
    name = next(x for x in operands if x[0] != "(")
    if name in ("cudaCGGetIntrinsicHandle", "cudaCGSynchronize"):
        return _grid_group(op, operands[0], synchronises=name == "cudaCGSynchronize")
    if name not in ("vprintf", "__assertfail"):
        raise Unsupported(f"calls to `{name}`, which this module does not define, are not modelled")
    readers = [op.address(f"[{x}]") for x in elements(operands[-1])[:2]]

    def run(batch: Batch, mask: Mask) -> None:
        first, second = (
            batch.spaces.load("local", read(batch.registers), 8, mask).view(S64) for read in readers
        )
        for lane in batch.active(mask).nonzero()[0].tolist():
            thread = _ThreadMemory(batch, lane)
            text = thread.text(int(first[lane]))
            if name == "__assertfail":
                batch.fail("trap", f"the assertion `{text}` failed", lane)
            sys.stdout.write(_format(text, thread, int(second[lane])))
        sys.stdout.flush()

    return run


class _GridBarrier:
    """The state of `grid.sync()`."""

    def __init__(self, batch: Batch) -> None:
        self.waiting = np.zeros(batch.size, bool)
        self.released = np.zeros(batch.size, bool)

    def arrive(self, batch: Batch, lanes: Array) -> Array:
        """These lanes arrive, or try again. Returns those that must go on waiting."""
        new = lanes & ~self.waiting & ~self.released
        self.waiting |= new
        batch.progress += bool(new.any())
        if not (batch.live & ~self.waiting).any():
            self.released, self.waiting = self.waiting, np.zeros(batch.size, bool)
            batch.progress += 1
            if batch.races:
                batch.races.sync_blocks()
        held: Array = lanes & ~self.released
        self.released &= ~lanes
        return held


def _grid_group(op: Decoder, result: str, *, synchronises: bool) -> Action:
    """A cooperative launch is one batch. The grid's handle is 0, and so is a sync's status."""
    op.waits = synchronises
    results = [op.address(f"[{x}]") for x in elements(result)] if result[0] == "(" else []

    def run(batch: Batch, mask: Mask) -> Array | None:
        lanes = batch.active(mask)
        if synchronises and not batch.launch.is_cooperative:
            detail = "a grid can synchronise only in a cooperative launch"
            batch.fail("trap", detail, lanes.argmax())
        for address in results:
            zeros = np.zeros(batch.size, U32 if synchronises else U64)
            batch.spaces.store("local", address(batch.registers), zeros, mask)
        if not synchronises:
            return None
        return batch.stall(batch.state(_GridBarrier).arrive(batch, lanes))

    return run


class _ThreadMemory:
    """Generic addresses, as one thread sees them."""

    def __init__(self, batch: Batch, lane: int) -> None:
        self._batch, self._mask = batch, batch.lanes == lane

    def following(self, address: int) -> memoryview:
        addresses = np.full(self._batch.size, address)
        (access,) = self._batch.spaces.locate("generic", addresses, 1, self._mask)
        return access.buffer[access.offsets[0] :].data

    def text(self, address: int) -> str:
        return bytes(self.following(address)[:65536]).partition(b"\0")[0].decode(errors="replace")


def _format(template: str, thread: _ThreadMemory, arguments: int) -> str:
    def convert(match: re.Match[str]) -> str:
        nonlocal arguments
        flags, length, kind = match.groups()
        if kind == "%":
            return "%"
        code = "q" if length in ("l", "ll", "z") or kind in "sp" else "i"
        code = "d" if kind in "fFeEgG" else code if kind in "di" else code.upper()
        size = struct.calcsize(code)
        arguments += -arguments % size
        (value,) = struct.unpack_from(code, thread.following(arguments))
        arguments += size
        if kind == "p":
            return hex(value)
        return f"%{flags}{kind}" % (thread.text(value) if kind == "s" else value)

    return _CONVERSION.sub(convert, template)
