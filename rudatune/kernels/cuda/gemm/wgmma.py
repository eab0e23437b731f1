"""Hopper's multiplier: a warpgroup of four warps multiplies straight from shared memory."""

from __future__ import annotations

from rudatune.kernels.cuda import instructions as isa
from rudatune.kernels.cuda.gemm.multipliers import (
    SUBTILE_ROWS,
    TENSOR_TYPES,
    MmaMultiplier,
    Registers,
)
from rudatune.kernels.cuda.gemm.tiling import SWIZZLE_LINES, SharedTile
from rudatune.kernels.cuda.instructions import WARP, WARPGROUP
from rudatune.kernels.cuda.tracing import Value, constant, join_words

_ROWS, _DEPTH = 64, 16  # the m and k of one instruction
_SHARED_WINDOW = 2**18  # a descriptor holds an address modulo this
_SWIZZLE_MODES = {128: 1, 64: 2, 32: 3}  # a descriptor's code for each panel width in bytes


class WgmmaMultiplier(MmaMultiplier):
    """The warpgroups divide the tile's rows, and each takes all of its columns.

    An instruction computes 64 rows. Each warp holds 16 of them, in the layout of `mma.sync`'s
    accumulators, so the epilogue is that of `MmaMultiplier`.
    """

    subtile_spacing = _ROWS

    @property
    def fragment_registers(self) -> int:
        return 0

    @property
    def warp_shape(self) -> tuple[int, int]:
        return self.tile.m // self.tile.warps, self.tile.n

    def warp_corner(self) -> tuple[Value, Value]:
        warp = isa.thread_index() % WARPGROUP // WARP
        first_row = isa.thread_index() // WARPGROUP * self._warpgroup_rows
        return first_row + warp * SUBTILE_ROWS, constant(0)

    def start_step(self, accum: Registers, warpgroup: Value, stage: Value) -> Registers:
        """Starts a step's multiplies, as one group. They run until a `wgmma_wait`."""
        kind, numbers = TENSOR_TYPES[self.element.dtype], [x for block in accum for x in block]
        instruction = f"wgmma.mma_async.sync.aligned.m64n{self.tile.n}k16.f32.{kind}.{kind}"
        transposed = not self.a.k_major, not self.b.k_major
        count = self.tile.n // 2  # of one instruction's accumulators, in each thread
        a_start = stage + warpgroup * self._offset(self.a, self._warpgroup_rows, 0)
        numbers = isa.pin_registers(numbers)
        isa.wgmma_fence()
        for k in range(0, self.tile.k_bytes // self.element.size, _DEPTH):
            b = self._descriptor(self.b, stage, 0, k)
            for index in range(self._warpgroup_rows // _ROWS):
                a = self._descriptor(self.a, a_start, index * _ROWS, k)
                own = slice(index * count, (index + 1) * count)
                numbers[own] = isa.wgmma(instruction, a, b, numbers[own], transposed)
        isa.wgmma_commit()
        return _in_blocks(numbers)

    def finish(self, accum: Registers) -> Registers:
        """Waits for every multiply, after which the accumulators may be read."""
        isa.wgmma_wait(0)
        return _in_blocks(isa.pin_registers([x for block in accum for x in block]))

    @property
    def _warpgroup_rows(self) -> int:
        return self.tile.m * WARPGROUP // self.tile.threads

    def _offset(self, shared: SharedTile, across: int, k: int) -> int:
        """Of an element, before the swizzle. `across` is its row of A or column of B."""
        line, along = (across, k) if shared.k_major else (k, across)
        panel, byte = divmod(along * self.element.size, shared.pitch)
        return (panel * shared.lines + line) * shared.pitch + byte

    def _descriptor(self, shared: SharedTile, stage: Value, across: int, k: int) -> Value:
        """The PTX ISA's matrix descriptor. Its address and offsets count 16 bytes.

        The stride offset leads to the next eight lines. The leading offset leads to the next panel,
        and is unused, and 1 by convention, where the lines run along k.
        """
        start = (
            stage % _SHARED_WINDOW // 16 + (shared.start + self._offset(shared, across, k)) // 16
        )
        leading = 1 if shared.k_major else shared.lines * shared.pitch // 16
        stride = SWIZZLE_LINES * shared.pitch // 16
        low, high = start + (leading << 16), stride | _SWIZZLE_MODES[shared.pitch] << 30
        return join_words(low, high)


def _in_blocks(numbers: list[Value]) -> Registers:
    """Four accumulators for each 16x8 block of the result."""
    return [numbers[first : first + 4] for first in range(0, len(numbers), 4)]
