"""The functions that the driver provides to kernels. All others are inlined when linking."""

import re
import struct
import sys

import numpy as np

from rudatune.emulator.machine.batch import Batch
from rudatune.emulator.ptx.decoder import Decoder, instruction
from rudatune.emulator.ptx.formats import S64
from rudatune.emulator.ptx.kernel import Action, Mask
from rudatune.emulator.ptx.syntax import elements
from rudatune.emulator.reports import Unsupported

_CONVERSION = re.compile(r"%([-+ #0]*\d*(?:\.\d+)?)(hh|h|ll|l|z)?([diuxXocfFeEgGsp%])")


@instruction("call")
def call(op: Decoder) -> Action:
    op.option("uni")
    operands = op.operands(1, 2, 3, 4)
    name = next(x for x in operands if x[0] != "(")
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


class _ThreadMemory:
    """Generic addresses, as one thread sees them."""

    def __init__(self, batch: Batch, lane: int) -> None:
        self._batch, self._mask = batch, batch.lanes == lane

    def following(self, address: int) -> memoryview:
        addresses = np.full(self._batch.size, address)
        (piece,) = self._batch.spaces.locate("generic", addresses, 1, self._mask)
        return piece.buffer[piece.offsets[0] :].data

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
