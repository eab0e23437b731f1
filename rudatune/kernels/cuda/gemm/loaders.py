"""Three ways to bring a step's tiles from global to shared memory.

`fetch` starts a step's copies, `finish` completes them after the thread's multiplies, and `wait`
blocks until the step's data has arrived. A block-wide barrier follows every `wait`.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import attrs

from rudatune.kernels.cuda import instructions as isa
from rudatune.kernels.cuda.elements import Element
from rudatune.kernels.cuda.gemm.index_map import Access, IndexMap, Params, WorkTile, take_split
from rudatune.kernels.cuda.gemm.multipliers import Registers
from rudatune.kernels.cuda.gemm.tiling import SharedTile, Tile
from rudatune.kernels.cuda.instructions import CHUNK, Shared
from rudatune.kernels.cuda.parameters import unravel
from rudatune.kernels.cuda.tracing import (
    Value,
    constant,
    pass_tensor_maps_by_value,
    select,
    shared_memory,
    when,
)

BARRIER_BYTES = 8


class PipelineState(NamedTuple):
    """A step of the main loop, and the stage of shared memory that holds its tiles."""

    step: Value
    stage: Value
    address: Value  # of the stage
    parity: Value  # of the stage's mbarrier; flips each time the stages wrap around


@attrs.frozen
class Loader:
    """Fills a circular buffer of stages in shared memory, each with a tile of A and one of B."""

    tile: Tile
    element: Element
    index_map: IndexMap
    a: SharedTile
    b: SharedTile
    stage_bytes: int
    barriers: int  # where they start in shared memory

    def locate(self, *arguments: Any) -> tuple[Params, WorkTile]:
        """The kernel's arguments by name, and this block's work."""
        params = Params(*arguments)
        return params, self.work_tile(params, isa.block_index())

    def work_tile(self, params: Params, block: Value) -> WorkTile:
        grid, k = params.grid, self.tile.k_bytes // self.element.size
        lengths = grid.splits, grid.bands, grid.phases, grid.column_tiles, grid.band_tiles
        index, split, band, phase, column_tile, in_band = unravel(block, lengths)
        problem = self.index_map.problem(params.shape, index * grid.phases.value + phase)
        problem = take_split(problem, split, grid.splits, grid.split_stride, k)
        row_tile = band * grid.band_tiles.value + in_band
        steps = (problem.k_end - problem.k_begin + (k - 1)) // k
        return WorkTile(problem, row_tile * self.tile.m, column_tile * self.tile.n, steps)

    def state(self, step: int) -> PipelineState:
        """The state at a step that is less than the number of stages."""
        address = shared_memory() + step * self.stage_bytes
        return PipelineState(constant(step), constant(step), address, constant(0))

    def advance(self, state: PipelineState) -> PipelineState:
        stays = state.address < self.state(self.tile.stages - 1).address
        return PipelineState(
            step=state.step + 1,
            stage=select(stays, state.stage + 1, 0),
            address=select(stays, state.address + self.stage_bytes, shared_memory()),
            parity=select(stays, state.parity, state.parity ^ 1),
        )

    def open(self) -> None:
        pass

    def fetch(self, params: Params, work: WorkTile, state: PipelineState) -> Registers:
        """Returns the chunks that are held in registers until `finish`."""
        raise NotImplementedError

    def finish(self, state: PipelineState, chunks: Registers) -> None:
        pass

    def wait(self, work: WorkTile, state: PipelineState) -> None:
        pass

    def close(self) -> None:
        """Returns once nothing more will be written to the stages."""

    def _first_k(self, work: WorkTile, state: PipelineState) -> Value:
        return work.problem.k_begin + state.step * (self.tile.k_bytes // self.element.size)

    def _chunks(self, shared: SharedTile, *, consecutive: bool) -> list[tuple[Value, int, Value]]:
        """This thread's chunks of a tile: each a line, a constant to add to it, and a byte."""
        thread, across = isa.thread_index(), shared.line_bytes // CHUNK
        down = self.tile.threads // across
        line, byte, count = thread // across, thread % across * CHUNK, shared.lines // down
        if not consecutive:
            return [(line, index * down, byte) for index in range(count)]
        run = min(count, self.element.per_chunk)
        return [
            (line * run, index // run * run * down + index % run, byte) for index in range(count)
        ]

    def _targets(self, state: PipelineState) -> Iterator[Shared]:
        for shared, consecutive in ((self.a, False), (self.b, self.index_map.b_consecutive_k)):
            for line, extra, byte in self._chunks(shared, consecutive=consecutive):
                yield shared.address(state.address, line, byte, extra)

    def _sources(self, params: Params, work: WorkTile, state: PipelineState) -> Iterator[Access]:
        """For each of `_targets`, its global address and whether there is anything to read."""
        first_k, index_map = self._first_k(work, state), self.index_map
        for line, extra, byte in self._chunks(self.a, consecutive=False):
            row, k = self._place(self.a, line + extra, byte)
            offset, valid = index_map.a_chunk(params, work.problem, work.row + row, first_k + k)
            yield isa.chunk_address(params.a, offset), valid
        for line, extra, byte in self._chunks(self.b, consecutive=index_map.b_consecutive_k):
            in_run = extra % self.element.per_chunk if index_map.b_consecutive_k else 0
            column, k = self._place(self.b, line + (extra - in_run), byte)
            offset, valid = index_map.b_chunk(
                params, work.problem, work.column + column, first_k + k, in_run
            )
            yield isa.chunk_address(params.b, offset), valid

    def _place(self, shared: SharedTile, line: Value, byte: Value) -> tuple[Value, Value]:
        """The row or column within the tile, and the k within the step."""
        along = byte // self.element.size
        return (line, along) if shared.k_major else (along, line)


class SyncLoader(Loader):
    """Vector loads into registers, stored to shared memory after the step's multiplies."""

    def fetch(self, params: Params, work: WorkTile, state: PipelineState) -> Registers:
        return [isa.load_chunk(*source) for source in self._sources(params, work, state)]

    def finish(self, state: PipelineState, chunks: Registers) -> None:
        for target, chunk in zip(self._targets(state), chunks, strict=True):
            isa.store_shared(target, chunk)


class AsyncLoader(Loader):
    """`cp.async`, one group per step. Steps past the end fill their stage with zeros."""

    def fetch(self, params: Params, work: WorkTile, state: PipelineState) -> Registers:
        sources = self._sources(params, work, state)
        for target, source in zip(self._targets(state), sources, strict=True):
            isa.cp_async(target, *source)
        isa.cp_async_commit()
        return ()

    def wait(self, work: WorkTile, state: PipelineState) -> None:
        isa.cp_async_wait(self.tile.stages - 2)

    def close(self) -> None:
        isa.cp_async_wait(0)


class TmaLoader(Loader):
    """One thread asks TMA for whole tiles, and each stage's `mbarrier` counts their bytes."""

    def locate(self, *arguments: Any) -> tuple[Params, WorkTile]:
        pass_tensor_maps_by_value(2, self.element.arch)
        return super().locate(*arguments)

    def open(self) -> None:
        with when(isa.thread_index().equals(0)):
            self.init_barriers([1] * self.tile.stages)
        isa.sync_block()

    def fetch(self, params: Params, work: WorkTile, state: PipelineState) -> Registers:
        with when(isa.thread_index().equals(0) & (state.step < work.steps)):
            isa.fence_proxy_async()
            self.copy(params, work, state)
        isa.sync_warp()  # the matrix instructions that follow need the whole warp
        return ()

    def wait(self, work: WorkTile, state: PipelineState) -> None:
        with when(state.step < work.steps):
            isa.mbarrier_wait(self.barrier(state.stage), state.parity)
        isa.sync_warp()

    def barrier(self, index: Value) -> Value:
        """The address of an mbarrier. The first `stages` of them count each stage's bytes."""
        return shared_memory() + self.barriers + index * BARRIER_BYTES

    def init_barriers(self, arrivals: Sequence[int]) -> None:
        """For one thread to call, before a block-wide barrier."""
        for index, count in enumerate(arrivals):
            isa.mbarrier_init(self.barrier(constant(index)), count)
        isa.fence_proxy_async()

    def copy(self, params: Params, work: WorkTile, state: PipelineState) -> None:
        """For one thread to call: starts the step's copies, one for each panel."""
        barrier, k = self.barrier(state.stage), self._first_k(work, state)
        isa.mbarrier_expect_bytes(barrier, (self.tile.m + self.tile.n) * self.tile.k_bytes)
        for shared, tensor_map, box_at, first in (
            (self.a, params.a, self.index_map.a_box, work.row),
            (self.b, params.b, self.index_map.b_box, work.column),
        ):
            for byte in range(0, shared.line_bytes, shared.pitch):
                along = byte // self.element.size
                place = (first, k + along) if shared.k_major else (first + along, k)
                target = state.address + (shared.start + byte * shared.lines)
                isa.tma_load(target, tensor_map, barrier, *box_at(params, work.problem, *place))


LOADERS: dict[str, type[Loader]] = {"sync": SyncLoader, "async": AsyncLoader, "tma": TmaLoader}
