"""A GEMM kernel variant, and the threads, registers and shared memory that it takes."""

from __future__ import annotations

import attrs

from rudatune.kernels.cuda.activation import Epilogue
from rudatune.kernels.cuda.compiler import KernelSource
from rudatune.kernels.cuda.elements import Element
from rudatune.kernels.cuda.gemm import multipliers
from rudatune.kernels.cuda.gemm.epilogue import epilogue_bytes
from rudatune.kernels.cuda.gemm.index_map import Grid, IndexMap
from rudatune.kernels.cuda.gemm.loaders import BARRIER_BYTES, LOADERS, Loader, TmaLoader
from rudatune.kernels.cuda.gemm.multistage import multistage_kernel
from rudatune.kernels.cuda.gemm.tiling import SharedTile, Tile
from rudatune.kernels.cuda.gemm.warp_specialized import warp_specialized_kernel
from rudatune.kernels.cuda.gemm.wgmma import WgmmaMultiplier
from rudatune.kernels.cuda.instructions import WARP
from rudatune.kernels.cuda.parameters import round_up

_MULTIPLIERS: dict[str, type[multipliers.Multiplier]] = {
    "fma": multipliers.FmaMultiplier,
    "cmma": multipliers.WmmaMultiplier,
    "mma": multipliers.MmaMultiplier,
    "wgmma": WgmmaMultiplier,
}
_SWIZZLE_ALIGNMENT = 1024
_REGISTER_FILE = 65536
_ADDRESSING_REGISTERS = 72
_SM_90_SHARED_BYTES = 228 * 1024  # of a multiprocessor
_RESERVED_SHARED_BYTES = 1024  # by the system, for each resident block


@attrs.frozen(kw_only=True)
class Gemm:
    """A GEMM kernel variant: an index map, a loader and a multiplier, for one tile and dtype."""

    index_map: IndexMap
    loader: str
    multiplier: str
    tile: Tile
    element: Element

    @property
    def warp_specialized(self) -> bool:
        return self.multiplier == "wgmma"

    @property
    def threads(self) -> int:
        return self.tile.threads + WARP * self.warp_specialized

    @property
    def warp_shape(self) -> tuple[int, int]:
        return self._multiplier().warp_shape

    @property
    def k(self) -> int:
        """Elements of the sum in one step."""
        return self.tile.k_bytes // self.element.size

    @property
    def shared_bytes(self) -> int:
        barriers = self.tile.stages * ((self.loader == "tma") + self.warp_specialized)
        return self._loader().barriers + barriers * BARRIER_BYTES

    @property
    def data_registers(self) -> int:
        """A thread's registers for accumulators, two slices of fragments and loads in flight."""
        tile = self.tile
        accum = tile.m * tile.n * self.element.accum.size // 4 // tile.threads
        chunks = (tile.m + tile.n) * tile.k_bytes // 4 // tile.threads
        return accum + 2 * self._multiplier().fragment_registers + chunks * (self.loader == "sync")

    @property
    def resident_blocks(self) -> int:
        """How many blocks the compiler is to leave room for in a multiprocessor's registers."""
        if self.warp_specialized:  # as many as shared memory allows
            return _SM_90_SHARED_BYTES // (self.shared_bytes + _RESERVED_SHARED_BYTES)
        registers = min(256, max(128, self.data_registers + _ADDRESSING_REGISTERS))
        return _REGISTER_FILE // (registers * self.threads)

    def shared_tiles(self) -> tuple[SharedTile, SharedTile]:
        tiles: list[SharedTile] = []
        for length, k_major in zip((self.tile.m, self.tile.n), self.index_map.k_major, strict=True):
            padding = _MULTIPLIERS[self.multiplier].padding(self.element, k_major)
            shared = SharedTile(
                start=tiles[0].end if tiles else 0,
                k_major=k_major,
                lines=length if k_major else self.k,
                line_bytes=self.tile.k_bytes if k_major else length * self.element.size,
                padding=0 if self.loader == "tma" else padding,
            )
            tiles.append(shared)
        return tiles[0], tiles[1]

    def source(self) -> KernelSource:
        maps = 2 if self.loader == "tma" else 0
        operation = type(self.index_map).__name__.removesuffix("Map").lower()
        name = f"{operation}_{self.loader}_{self.multiplier}_{self.tile.m}x{self.tile.n}"
        loader, multiplier = self._loader(), self._multiplier()
        if isinstance(multiplier, WgmmaMultiplier):
            assert isinstance(loader, TmaLoader)
            kernel = warp_specialized_kernel(loader, multiplier)
        else:
            kernel = multistage_kernel(loader, multiplier)
        return KernelSource(
            name,
            kernel,
            addresses=3 - maps,
            structs=(Epilogue, Grid, self.index_map.shape_type),
            rank=self.index_map.rank,
            tensor_maps=maps,
            resident_blocks=self.resident_blocks,
            arch_specific=self.warp_specialized,
        )

    def _loader(self) -> Loader:
        a, b = self.shared_tiles()
        stage_bytes = round_up(b.end, _SWIZZLE_ALIGNMENT)
        # The epilogue reuses the stages' memory.
        barriers = max(self.tile.stages * stage_bytes, epilogue_bytes(self._multiplier()))
        fields = self.tile, self.element, self.index_map, a, b, stage_bytes, barriers
        return LOADERS[self.loader](*fields)

    def _multiplier(self) -> multipliers.Multiplier:
        a, b = self.shared_tiles()
        return _MULTIPLIERS[self.multiplier](self.tile, self.element, a, b, self.loader == "tma")
