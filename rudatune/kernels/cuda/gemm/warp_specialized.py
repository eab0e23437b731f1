"""The warp-specialized main loop, for sm_90a: a producer loads by TMA, and consumers run `wgmma`.

The block's last warp is the producer, and one thread of it issues every copy. Each stage has
two mbarriers, and the loop has no block-wide barrier:

| Barrier | Completes when                                   | Waited on by  |
| full    | the producer has arrived, and TMA's bytes landed | the consumers |
| empty   | every consumer warp has finished with the stage  | the producer  |

A consumer keeps one step's multiplies in flight while it starts the next. So it releases each
stage one step late, and never releases the last, which nothing would refill.

A single producer warp takes few enough registers that no `setmaxnreg` is needed. ptxas would ignore
it anyway in code that nvJitLink assembles (notice C7504).
"""

from __future__ import annotations

from typing import Any

from rudatune.kernels.cuda import instructions as isa
from rudatune.kernels.cuda.gemm.epilogue import store_results
from rudatune.kernels.cuda.gemm.index_map import Grid, Params, WorkTile
from rudatune.kernels.cuda.gemm.loaders import PipelineState, TmaLoader
from rudatune.kernels.cuda.gemm.multipliers import Registers
from rudatune.kernels.cuda.gemm.wgmma import WgmmaMultiplier
from rudatune.kernels.cuda.instructions import WARP, WARPGROUP
from rudatune.kernels.cuda.tracing import Value, traced, when


def warp_specialized_kernel(loader: TmaLoader, multiplier: WgmmaMultiplier) -> Any:
    tile = loader.tile

    def empty_barrier(state: PipelineState) -> Value:
        return loader.barrier(state.stage + tile.stages)

    @traced
    def prologue(params: Params) -> tuple[Value, Value, Value, PipelineState]:
        thread = isa.thread_index()
        with when(thread.equals(tile.threads)):
            isa.prefetch_tensor_map(params.a)
            isa.prefetch_tensor_map(params.b)
            loader.init_barriers([1] * tile.stages + [tile.warps] * tile.stages)
        isa.sync_block()
        # After the shuffle the assembler knows that a warp's lanes agree, as `wgmma` needs.
        warpgroup = isa.shuffle_from_lane_0(thread // WARPGROUP)
        is_consumer = warpgroup < tile.threads // WARPGROUP
        return warpgroup, is_consumer, thread.equals(tile.threads), loader.state(0)

    @traced
    def produce(params: Params, work: WorkTile, state: PipelineState) -> None:
        # A new mbarrier lets a wait for parity 1 through, so each stage starts as empty.
        isa.mbarrier_wait(empty_barrier(state), state.parity ^ 1)
        loader.copy(params, work, state)

    @traced
    def consume(
        accum: Registers, warpgroup: Value, state: PipelineState, previous: PipelineState
    ) -> Registers:
        isa.mbarrier_wait(loader.barrier(state.stage), state.parity)
        accum = multiplier.start_step(accum, warpgroup, state.address)
        isa.wgmma_wait(1)
        is_first_lane = (isa.thread_index() % WARP).equals(0)
        isa.mbarrier_arrive(empty_barrier(previous), is_first_lane & (state.step > 0))
        return accum

    @traced
    def store(params: Params, work: WorkTile, accum: Registers) -> None:
        isa.sync_threads(tile.threads)  # the epilogue overwrites stages that other warps read
        store_results(multiplier, loader.index_map, params, work, accum)

    locate, advance, zeros = traced(loader.locate), traced(loader.advance), traced(multiplier.zeros)
    finish = traced(multiplier.finish)

    def kernel(a: Value, b: Value, out: Value, epilogue: Any, grid: Grid, shape: Any) -> None:
        params, work = locate(a, b, out, epilogue, grid, shape)
        warpgroup, is_consumer, is_issuer, state = prologue(params)
        if is_consumer:
            accum, previous = zeros(), state
            # The zeros of a block with no steps must not meet running accumulators before the
            # last wait, or ptxas serialises every `wgmma` (notice C7515).
            if work.steps > 0:
                while True:
                    accum = consume(accum, warpgroup, state, previous)
                    previous, state = state, advance(state)
                    if state.step == work.steps:
                        break
                accum = finish(accum)
            store(params, work, accum)
        elif is_issuer:
            while state.step < work.steps:
                produce(params, work, state)
                state = advance(state)

    return kernel
