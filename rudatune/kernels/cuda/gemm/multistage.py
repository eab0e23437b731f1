"""The multistage main loop: every warp loads and multiplies, with one block-wide barrier a step."""

from __future__ import annotations

from typing import Any

from rudatune.kernels.cuda import instructions as isa
from rudatune.kernels.cuda.gemm.epilogue import store_results
from rudatune.kernels.cuda.gemm.index_map import Grid, Params, WorkTile
from rudatune.kernels.cuda.gemm.loaders import Loader, PipelineState
from rudatune.kernels.cuda.gemm.multipliers import Fragments, Multiplier, Registers
from rudatune.kernels.cuda.tracing import Value, traced


def multistage_kernel(loader: Loader, multiplier: Multiplier) -> Any:
    """Overlaps two things with the multiplies of each step.

    The loader prefetches into the stage that was read last, for the step `stages - 1` ahead.
    Fragments are loaded one slice ahead, also across the barrier.
    """
    tile, index_map = loader.tile, loader.index_map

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
    def store(params: Params, accum: Registers) -> None:
        loader.close()
        isa.sync_block()
        # Finding the tile again is cheaper than holding it in registers through the loop, where
        # the largest tiles have none to spare.
        work = loader.work_tile(params, isa.reread_block_index())
        store_results(multiplier, index_map, params, work, accum)

    zeros, multiply = traced(multiplier.zeros), traced(multiplier.multiply)
    fetch, finish = traced(loader.fetch), traced(loader.finish)
    locate, advance = traced(loader.locate), traced(loader.advance)

    def kernel(a: Value, b: Value, out: Value, epilogue: Any, grid: Grid, shape: Any) -> None:
        # a: [m, k]; b: [k, n]; out: [m, n]; each as the index map finds it
        params, work = locate(a, b, out, epilogue, grid, shape)
        reading, writing = prologue(params, work)
        accum = zeros()
        first = load_slice_0(work, reading)
        while reading.step < work.steps:
            second = load_slice_1(reading)
            in_flight = fetch(params, work, writing)
            accum, last = multiply_all_but_last(accum, first, second, reading)
            finish(writing, in_flight)
            reading, writing = advance(reading), advance(writing)
            first = load_slice_0(work, reading)
            accum = multiply(accum, last)
        store(params, accum)

    return kernel
