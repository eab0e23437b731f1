"""The compile-time shape of a GEMM, and where a tile's elements lie in shared memory."""

from __future__ import annotations

import attrs

from rudatune.kernels.cuda.instructions import CHUNK, WARP, Shared
from rudatune.kernels.cuda.tracing import Value

_BANK_ROW = 128  # bytes that the 32 banks cover
SWIZZLE_LINES = 8  # lines after which every swizzle repeats


@attrs.frozen(kw_only=True)
class Tile:
    """What one block computes: `m` by `n` results, over `k_bytes` of the sum at each step."""

    m: int
    n: int
    k_bytes: int
    warps: int  # that multiply; a warp-specialized kernel has a producer warp besides
    stages: int = 2

    @property
    def threads(self) -> int:
        return self.warps * WARP


@attrs.frozen(kw_only=True)
class SharedTile:
    """One operand's part of a stage. Its lines run the way they do in global memory.

    The lines of a `k_major` operand run along k, one per row of A or column of B; otherwise there
    is one per k. Lines are padded or, with no padding, swizzled exactly as TMA does it: cut into
    panels at most 128 bytes wide, with each chunk's place XORed with its bank row.
    """

    start: int
    k_major: bool
    lines: int
    line_bytes: int
    padding: int

    @property
    def pitch(self) -> int:
        return self.line_bytes + self.padding if self.padding else min(self.line_bytes, _BANK_ROW)

    @property
    def end(self) -> int:
        return self.start + self.lines * (self.line_bytes + self.padding)

    def address(
        self, stage: Value, line: Value, byte: Value, more_lines: int = 0, more_bytes: int = 0
    ) -> Shared:
        """Byte `byte + more_bytes` of line `line + more_lines`.

        As much of the constants as the swizzle allows goes into the instruction's offset, so
        that a thread needs few address registers.
        """
        pitch = self.pitch
        if self.padding:
            offset = self.start + more_lines * pitch + more_bytes
            return Shared(stage + (line * pitch + byte), offset)
        panel = self.lines * pitch
        line, byte = line + more_lines % SWIZZLE_LINES, byte + more_bytes % pitch
        swizzle = line * pitch // _BANK_ROW % (pitch // CHUNK) * CHUNK
        inside = byte // pitch * panel + line * pitch + (byte % pitch ^ swizzle)
        whole_lines = more_lines - more_lines % SWIZZLE_LINES
        return Shared(
            stage + inside, self.start + more_bytes // pitch * panel + whole_lines * pitch
        )
