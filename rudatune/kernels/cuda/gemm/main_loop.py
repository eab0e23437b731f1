"""The one main loop of every convolution pass and of matmul."""

from __future__ import annotations

import functools
from typing import Any

import attrs

from rudatune.kernels.cuda import instructions as isa
from rudatune.kernels.cuda.compiler import Source
from rudatune.kernels.cuda.elements import Element
from rudatune.kernels.cuda.gemm.epilogue import epilogue_bytes, store_results
from rudatune.kernels.cuda.gemm.index_map import Block, Call, Grid, IndexMap
from rudatune.kernels.cuda.gemm.loaders import BARRIER_BYTES, LOADERS, Loader, Turn
from rudatune.kernels.cuda.gemm.multipliers import MULTIPLIERS, Fragments, Multiplier, Registers
from rudatune.kernels.cuda.gemm.tiling import SharedTile, Tile
from rudatune.kernels.cuda.parameters import ADDRESS, numba_type, round_up, unravel
from rudatune.kernels.cuda.staging import (
    TENSOR_MAP,
    Value,
    pass_tensor_maps_by_value,
    staged,
)

_SWIZZLE_ALIGNMENT = 1024
_REGISTER_FILE = 65536
_ADDRESSING_REGISTERS = 72


@attrs.frozen(kw_only=True)
class Gemm:
    index_map: IndexMap
    loader: str
    multiplier: str
    tile: Tile
    element: Element

    @property
    def arch(self) -> int:
        return self.element.arch

    @property
    def threads(self) -> int:
        return self.tile.threads

    @property
    def k(self) -> int:
        """Elements of the sum in one step."""
        return self.tile.k_bytes // self.element.size

    @property
    def shared_bytes(self) -> int:
        barriers = self.tile.stages * BARRIER_BYTES if self.loader == "tma" else 0
        return self._loader().barriers + barriers

    @property
    def data_registers(self) -> int:
        """What a thread needs for its sums, two slices of fragments, and chunks on their way."""
        tile = self.tile
        sums = tile.m * tile.n * self.element.sums.size // 4 // tile.threads
        chunks = (tile.m + tile.n) * tile.k_bytes // 4 // tile.threads
        return sums + 2 * self._multiplier().fragment_registers + chunks * (self.loader == "sync")

    @property
    def resident_blocks(self) -> int:
        """How many blocks the compiler is to leave room for in a multiprocessor's registers."""
        registers = min(256, max(128, self.data_registers + _ADDRESSING_REGISTERS))
        return _REGISTER_FILE // (registers * self.threads)

    def shared_tiles(self) -> tuple[SharedTile, SharedTile]:
        tiles: list[SharedTile] = []
        for length, k_major in zip((self.tile.m, self.tile.n), self.index_map.k_major, strict=True):
            padding = MULTIPLIERS[self.multiplier].padding(self.element, k_major)
            shared = SharedTile(
                start=tiles[0].end if tiles else 0,
                k_major=k_major,
                lines=length if k_major else self.k,
                line_bytes=self.tile.k_bytes if k_major else length * self.element.size,
                padding=0 if self.loader == "tma" else padding,
            )
            tiles.append(shared)
        return tiles[0], tiles[1]

    def source(self) -> Source:
        operand = TENSOR_MAP if self.loader == "tma" else ADDRESS
        shapes = numba_type(Grid), self.index_map.shape_type()
        operation = type(self.index_map).__name__.removesuffix("Map").lower()
        return Source(
            f"{operation}_{self.loader}_{self.multiplier}_{self.tile.m}x{self.tile.n}",
            _main_loop(self, self._loader(), self._multiplier()),
            (operand, operand, ADDRESS, ADDRESS, *shapes),
            self.resident_blocks,
        )

    def _loader(self) -> Loader:
        a, b = self.shared_tiles()
        stage_bytes = round_up(b.end, _SWIZZLE_ALIGNMENT)
        # The epilogue reuses the stages' memory.
        barriers = max(self.tile.stages * stage_bytes, epilogue_bytes(self.tile, self.element))
        parts = self.tile, self.element, self.index_map, a, b, stage_bytes, barriers
        return LOADERS[self.loader](*parts)

    def _multiplier(self) -> Multiplier:
        return MULTIPLIERS[self.multiplier](self.tile, self.element, *self.shared_tiles())


def _main_loop(gemm: Gemm, loader: Loader, multiplier: Multiplier) -> Any:
    """The kernel. It overlaps two things with the multiplies of each step.

    Shared memory is a ring of stages, and the loader fills the one that was used last, for a
    step `stages - 1` ahead. Fragments are loaded a slice ahead, also across the barrier.
    """
    tile, index_map = gemm.tile, gemm.index_map

    @staged
    def locate(*parameters: Any) -> tuple[Call, Block]:
        if gemm.loader == "tma":
            pass_tensor_maps_by_value(2, gemm.arch)
        call = Call(*parameters)
        lengths = call.grid.bands, call.grid.column_tiles, call.grid.band_tiles
        index, band, column_tile, in_band = unravel(isa.block_index(), lengths)
        job = index_map.job(call.shape, index)
        row_tile = band * call.grid.band_tiles.value + in_band
        steps = (job.k_end - job.k_begin + (gemm.k - 1)) // gemm.k
        return call, Block(job, row_tile * tile.m, column_tile * tile.n, steps)

    @staged
    def fill_ring(call: Call, block: Block) -> tuple[Turn, Turn]:
        turns = [loader.turn(step) for step in range(tile.stages)]
        loader.open()
        for turn in turns[:-1]:
            loader.finish(turn, loader.fetch(call, block, turn))
        return turns[0], turns[-1]

    @staged
    def load_slice_0(block: Block, turn: Turn) -> Fragments:
        loader.wait(block, turn)
        isa.sync_block()  # the stage has come for all, and all have left the one before
        return multiplier.load(turn.address, 0)

    @staged
    def load_slice_1(turn: Turn) -> Fragments:
        return multiplier.load(turn.address, 1)

    @staged
    def multiply_all_but_last(
        sums: Registers, first: Fragments, second: Fragments, turn: Turn
    ) -> tuple[Registers, Fragments]:
        sums, current = multiplier.multiply(sums, first), second
        for index in range(2, multiplier.slices):
            ahead = multiplier.load(turn.address, index)
            sums, current = multiplier.multiply(sums, current), ahead
        return sums, current

    @staged
    def release_ring() -> None:
        loader.close()
        isa.sync_block()

    zeros, multiply = staged(multiplier.zeros), staged(multiplier.multiply)
    fetch, finish_fetch = staged(loader.fetch), staged(loader.finish)
    following = staged(loader.following)
    store = staged(functools.partial(store_results, multiplier, index_map))

    def kernel(a: Value, b: Value, bias: Value, out: Value, grid: Grid, shape: Any) -> None:
        # a: [m, k]; b: [k, n]; bias: [n], or null; out: [m, n]; each as the index map finds it
        call, block = locate(a, b, bias, out, grid, shape)
        reading, writing = fill_ring(call, block)
        sums = zeros()
        first = load_slice_0(block, reading)
        while reading.step < block.steps:
            second = load_slice_1(reading)
            in_flight = fetch(call, block, writing)
            sums, last = multiply_all_but_last(sums, first, second, reading)
            finish_fetch(writing, in_flight)
            reading, writing = following(reading), following(writing)
            first = load_slice_0(block, reading)
            sums = multiply(sums, last)
        release_ring()
        store(call, block, sums)

    return kernel
