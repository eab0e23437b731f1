"""The one main loop of every convolution pass and of matmul."""

from __future__ import annotations

import functools
from typing import Any

import attrs

from rudatune.kernels.cuda import instructions as isa
from rudatune.kernels.cuda.compiler import KernelSource
from rudatune.kernels.cuda.elements import Element
from rudatune.kernels.cuda.gemm.epilogue import epilogue_bytes, store_results
from rudatune.kernels.cuda.gemm.index_map import Grid, IndexMap, Params, WorkTile
from rudatune.kernels.cuda.gemm.loaders import BARRIER_BYTES, LOADERS, Loader, PipelineState
from rudatune.kernels.cuda.gemm.multipliers import MULTIPLIERS, Fragments, Multiplier, Registers
from rudatune.kernels.cuda.gemm.tiling import SharedTile, Tile
from rudatune.kernels.cuda.parameters import round_up, unravel
from rudatune.kernels.cuda.tracing import Value, pass_tensor_maps_by_value, traced

_SWIZZLE_ALIGNMENT = 1024
_REGISTER_FILE = 65536
_ADDRESSING_REGISTERS = 72


@attrs.frozen(kw_only=True)
class Gemm:
    """A GEMM kernel variant: an index map, a loader and a multiplier, for one tile and dtype."""

    index_map: IndexMap
    loader: str
    multiplier: str
    tile: Tile
    element: Element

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
        """A thread's registers for accumulators, two slices of fragments and loads in flight."""
        tile = self.tile
        accum = tile.m * tile.n * self.element.accum.size // 4 // tile.threads
        chunks = (tile.m + tile.n) * tile.k_bytes // 4 // tile.threads
        return accum + 2 * self._multiplier().fragment_registers + chunks * (self.loader == "sync")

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

    def source(self) -> KernelSource:
        maps = 2 if self.loader == "tma" else 0
        operation = type(self.index_map).__name__.removesuffix("Map").lower()
        name = f"{operation}_{self.loader}_{self.multiplier}_{self.tile.m}x{self.tile.n}"
        kernel = _main_loop(self, self._loader(), self._multiplier())
        structs, rank = (Grid, self.index_map.shape_type), self.index_map.rank
        return KernelSource(name, kernel, 4 - maps, structs, rank, maps, self.resident_blocks)

    def _loader(self) -> Loader:
        a, b = self.shared_tiles()
        stage_bytes = round_up(b.end, _SWIZZLE_ALIGNMENT)
        # The epilogue reuses the stages' memory.
        barriers = max(self.tile.stages * stage_bytes, epilogue_bytes(self.tile, self.element))
        fields = self.tile, self.element, self.index_map, a, b, stage_bytes, barriers
        return LOADERS[self.loader](*fields)

    def _multiplier(self) -> Multiplier:
        return MULTIPLIERS[self.multiplier](self.tile, self.element, *self.shared_tiles())


def _main_loop(gemm: Gemm, loader: Loader, multiplier: Multiplier) -> Any:
    """The kernel. It overlaps two things with the multiplies of each step.

    The loader prefetches into the stage that was read last, for the step `stages - 1` ahead.
    Fragments are loaded one slice ahead, also across the barrier.
    """
    tile, index_map = gemm.tile, gemm.index_map

    @traced
    def locate(*parameters: Any) -> tuple[Params, WorkTile]:
        if gemm.loader == "tma":
            pass_tensor_maps_by_value(2, gemm.element.arch)
        params = Params(*parameters)
        lengths = params.grid.bands, params.grid.column_tiles, params.grid.band_tiles
        index, band, column_tile, in_band = unravel(isa.block_index(), lengths)
        problem = index_map.problem(params.shape, index)
        row_tile = band * params.grid.band_tiles.value + in_band
        steps = (problem.k_end - problem.k_begin + (gemm.k - 1)) // gemm.k
        return params, WorkTile(problem, row_tile * tile.m, column_tile * tile.n, steps)

    @traced
    def prologue(params: Params, work: WorkTile) -> tuple[PipelineState, PipelineState]:
        states = [loader.state(step) for step in range(tile.stages)]
        loader.open()
        for state in states[:-1]:
            loader.finish(state, loader.fetch(params, work, state))
        return states[0], states[-1]

    @traced
    def load_slice_0(work: WorkTile, state: PipelineState) -> Fragments:
        loader.wait(work, state)
        isa.sync_block()  # every thread's copies have arrived, and the previous stage is free
        return multiplier.load(state.address, 0)

    @traced
    def load_slice_1(state: PipelineState) -> Fragments:
        return multiplier.load(state.address, 1)

    @traced
    def multiply_all_but_last(
        accum: Registers, first: Fragments, second: Fragments, state: PipelineState
    ) -> tuple[Registers, Fragments]:
        accum, current = multiplier.multiply(accum, first), second
        for index in range(2, multiplier.slices):
            ahead = multiplier.load(state.address, index)
            accum, current = multiplier.multiply(accum, current), ahead
        return accum, current

    @traced
    def drain() -> None:
        loader.close()
        isa.sync_block()

    zeros, multiply = traced(multiplier.zeros), traced(multiplier.multiply)
    fetch, commit = traced(loader.fetch), traced(loader.finish)
    advance = traced(loader.advance)
    store = traced(functools.partial(store_results, multiplier, index_map))

    def kernel(a: Value, b: Value, bias: Value, out: Value, grid: Grid, shape: Any) -> None:
        # a: [m, k]; b: [k, n]; bias: [n], or null; out: [m, n]; each as the index map finds it
        params, work = locate(a, b, bias, out, grid, shape)
        reading, writing = prologue(params, work)
        accum = zeros()
        first = load_slice_0(work, reading)
        while reading.step < work.steps:
            second = load_slice_1(reading)
            in_flight = fetch(params, work, writing)
            accum, last = multiply_all_but_last(accum, first, second, reading)
            commit(writing, in_flight)
            reading, writing = advance(reading), advance(writing)
            first = load_slice_0(work, reading)
            accum = multiply(accum, last)
        drain()
        store(params, work, accum)

    return kernel
