"""Three ways to bring a step's tiles from global to shared memory.

`fetch` starts on a step, `finish` does what is left of that once the thread has multiplied, and
`wait` holds the thread until a step has come. A barrier follows every `wait`.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple, cast

import attrs

from rudatune.kernels.cuda import instructions as isa
from rudatune.kernels.cuda.elements import Element
from rudatune.kernels.cuda.gemm.index_map import Block, BoxMap, Call, IndexMap
from rudatune.kernels.cuda.gemm.tiling import SharedTile, Tile
from rudatune.kernels.cuda.instructions import CHUNK, Shared
from rudatune.kernels.cuda.staging import Value, constant, select, shared_memory, when

BARRIER_BYTES = 8


class Turn(NamedTuple):
    """A step of the sum, and the stage of the ring that holds it."""

    step: Value
    stage: Value
    address: Value  # of the stage
    lap: Value  # the parity of the number of times that the ring has come round


@attrs.frozen
class Loader:
    tile: Tile
    element: Element
    index_map: IndexMap
    a: SharedTile
    b: SharedTile
    stage_bytes: int
    barriers: int  # where they start in shared memory

    def turn(self, step: int) -> Turn:
        """One of the ring's first lap."""
        address = shared_memory() + step * self.stage_bytes
        return Turn(constant(step), constant(step), address, constant(0))

    def following(self, turn: Turn) -> Turn:
        stays = turn.address < self.turn(self.tile.stages - 1).address
        return Turn(
            step=turn.step + 1,
            stage=select(stays, turn.stage + 1, 0),
            address=select(stays, turn.address + self.stage_bytes, shared_memory()),
            lap=select(stays, turn.lap, turn.lap ^ 1),
        )

    def open(self) -> None:
        pass

    def fetch(self, call: Call, block: Block, turn: Turn) -> Sequence[Sequence[Value]]:
        """Returns the chunks that wait in registers."""
        raise NotImplementedError

    def finish(self, turn: Turn, chunks: Sequence[Sequence[Value]]) -> None:
        pass

    def wait(self, block: Block, turn: Turn) -> None:
        pass

    def close(self) -> None:
        """Returns once nothing more will be written to the stages."""

    def _first_k(self, block: Block, turn: Turn) -> Value:
        return block.job.k_begin + turn.step * (self.tile.k_bytes // self.element.size)

    def _share(self, shared: SharedTile, *, in_runs: bool) -> list[tuple[Value, int, Value]]:
        """This thread's chunks of a tile: each a line, further lines, and a byte of the line."""
        thread, across = isa.thread_index(), shared.line_bytes // CHUNK
        down = self.tile.threads // across
        line, byte, count = thread // across, thread % across * CHUNK, shared.lines // down
        if not in_runs:
            return [(line, index * down, byte) for index in range(count)]
        run = min(count, self.element.per_chunk)
        return [
            (line * run, index // run * run * down + index % run, byte) for index in range(count)
        ]

    def _targets(self, turn: Turn) -> Iterator[Shared]:
        for shared, in_runs in ((self.a, False), (self.b, self.index_map.b_in_runs)):
            for line, further, byte in self._share(shared, in_runs=in_runs):
                yield shared.address(turn.address, line, byte, further)

    def _sources(self, call: Call, block: Block, turn: Turn) -> Iterator[tuple[Value, Value]]:
        """For each of `_targets`, its global address and whether there is anything to read."""
        first_k, index_map = self._first_k(block, turn), self.index_map
        for line, further, byte in self._share(self.a, in_runs=False):
            row, k = self._place(self.a, line + further, byte)
            offset, valid = index_map.a_chunk(call, block.job, block.row + row, first_k + k)
            yield isa.chunk_address(call.a, offset), valid
        for line, further, byte in self._share(self.b, in_runs=index_map.b_in_runs):
            in_run = further % self.element.per_chunk if index_map.b_in_runs else 0
            column, k = self._place(self.b, line + (further - in_run), byte)
            offset, valid = index_map.b_chunk(
                call, block.job, block.column + column, first_k + k, in_run
            )
            yield isa.chunk_address(call.b, offset), valid

    def _place(self, shared: SharedTile, line: Value, byte: Value) -> tuple[Value, Value]:
        """The row or column within the tile, and the k within the step."""
        along = byte // self.element.size
        return (line, along) if shared.k_major else (along, line)


class SyncLoader(Loader):
    """Vector loads into registers, stored to shared memory after the step's multiplies."""

    def fetch(self, call: Call, block: Block, turn: Turn) -> Sequence[Sequence[Value]]:
        return [isa.load_chunk(*source) for source in self._sources(call, block, turn)]

    def finish(self, turn: Turn, chunks: Sequence[Sequence[Value]]) -> None:
        for target, chunk in zip(self._targets(turn), chunks, strict=True):
            isa.store_shared(target, chunk)


class AsyncLoader(Loader):
    """`cp.async`, one group per step. Steps past the end fill their stage with zeros."""

    def fetch(self, call: Call, block: Block, turn: Turn) -> Sequence[Sequence[Value]]:
        sources = self._sources(call, block, turn)
        for target, source in zip(self._targets(turn), sources, strict=True):
            isa.copy_async(target, *source)
        isa.commit_copies()
        return ()

    def wait(self, block: Block, turn: Turn) -> None:
        isa.await_copies(self.tile.stages - 2)

    def close(self) -> None:
        isa.await_copies(0)


class TmaLoader(Loader):
    """One thread asks TMA for whole tiles, and each stage's `mbarrier` counts the bytes in."""

    def open(self) -> None:
        with when(isa.thread_index().equals(0)):
            for stage in range(self.tile.stages):
                isa.init_barrier(shared_memory() + (self.barriers + stage * BARRIER_BYTES))
            isa.fence_for_tma()
        isa.sync_block()

    def fetch(self, call: Call, block: Block, turn: Turn) -> Sequence[Sequence[Value]]:
        boxes = cast(BoxMap, self.index_map)
        operands = (
            (self.a, call.a, boxes.a_box, block.row),
            (self.b, call.b, boxes.b_box, block.column),
        )
        with when(isa.thread_index().equals(0) & (turn.step < block.steps)):
            barrier, k = self._barrier(turn), self._first_k(block, turn)
            isa.fence_for_tma()
            isa.expect_bytes(barrier, (self.tile.m + self.tile.n) * self.tile.k_bytes)
            for shared, tensor_map, box_at, first in operands:
                for byte in range(0, shared.line_bytes, shared.pitch):  # a copy per panel
                    along = byte // self.element.size
                    place = (first, k + along) if shared.k_major else (first + along, k)
                    target = turn.address + (shared.start + byte * shared.lines)
                    isa.copy_box(target, tensor_map, barrier, *box_at(call, block.job, *place))
        isa.sync_warp()  # the matrix instructions that follow need the whole warp
        return ()

    def wait(self, block: Block, turn: Turn) -> None:
        with when(turn.step < block.steps):
            isa.await_barrier(self._barrier(turn), turn.lap)
        isa.sync_warp()

    def _barrier(self, turn: Turn) -> Value:
        return shared_memory() + self.barriers + turn.stage * BARRIER_BYTES


LOADERS: dict[str, type[Loader]] = {"sync": SyncLoader, "async": AsyncLoader, "tma": TmaLoader}
