"""Stores a warp's accumulators through shared memory, so that global stores are whole chunks."""

from __future__ import annotations

from typing import cast

from rudatune.kernels.cuda import instructions as isa
from rudatune.kernels.cuda.activation import activated
from rudatune.kernels.cuda.elements import Element
from rudatune.kernels.cuda.gemm.index_map import BiasMap, IndexMap, Params, WorkTile
from rudatune.kernels.cuda.gemm.multipliers import SUBTILE_ROWS, Multiplier, Registers
from rudatune.kernels.cuda.instructions import CHUNK, WARP, Shared
from rudatune.kernels.cuda.tracing import Value, changed_if, select, shared_memory


def _pitch(multiplier: Multiplier) -> int:
    # The padding sends the rows that one store instruction writes to different banks.
    return multiplier.warp_shape[1] * multiplier.element.accum.size + 2 * CHUNK


def epilogue_bytes(multiplier: Multiplier) -> int:
    return multiplier.tile.warps * SUBTILE_ROWS * _pitch(multiplier)


def store_results(
    multiplier: Multiplier, index_map: IndexMap, params: Params, work: WorkTile, accum: Registers
) -> None:
    """Stores the rounded results or, with split-K, the accumulators as they are."""
    element, is_split = multiplier.element, params.grid.splits.value > 1
    (rows, columns), (first_row, first_column) = multiplier.warp_shape, multiplier.warp_corner()
    lane, pitch, width = isa.thread_index() % WARP, _pitch(multiplier), element.per_chunk
    warp_address = shared_memory() + isa.thread_index() // WARP * (SUBTILE_ROWS * pitch)

    # A thread stores the same chunk of columns in every row that it takes.
    across = columns // width
    own_row, own_column = lane // across, lane % across * width
    own_address = warp_address + own_row * pitch + own_column * element.accum.size
    column, has_column = index_map.out_column(params, work.column + first_column + own_column)
    bias = _load_bias(element, index_map, params, work, column) if index_map.has_epilogue else None

    for subtile in range(rows // SUBTILE_ROWS):
        multiplier.store_subtile(accum, subtile, warp_address, pitch)
        isa.sync_warp()
        for extra in range(0, SUBTILE_ROWS, WARP // across):
            chunks = [
                isa.load_shared(Shared(own_address, extra * pitch + byte), 4)
                for byte in range(0, width * element.accum.size, CHUNK)
            ]
            numbers = [number for chunk in chunks for number in element.accum.decode(chunk)]
            row = work.row + first_row + own_row + (subtile * multiplier.subtile_spacing + extra)
            offset, valid = index_map.out_row(params, work.problem, row)
            valid &= has_column
            if bias:
                numbers = [number + term for number, term in zip(numbers, bias, strict=True)]
                # A split sum's offsets count chunks of accumulators, which hold fewer elements.
                chunk = select(is_split, offset // len(chunks), offset) + column // width
                numbers = _finish(element, params, work, numbers, chunk, valid)
            if len(chunks) > 1:  # else rounding changes nothing, and one store serves both cases
                address = isa.chunk_address(params.out, offset + column // element.accum.per_chunk)
                words = element.accum.encode(numbers)
                for index in range(len(chunks)):
                    own = words[4 * index : 4 * index + 4]
                    isa.store_chunk(address + index * CHUNK, own, valid & is_split)
                valid &= ~is_split
            address = isa.chunk_address(params.out, offset + column // width)
            isa.store_chunk(address, element.encode(numbers), valid)
        isa.sync_warp()


def _finish(
    element: Element,
    params: Params,
    work: WorkTile,
    numbers: list[Value],
    chunk: Value,
    valid: Value,
) -> list[Value]:
    """Adds the residual, and applies the activation."""
    residual, activation = params.epilogue.residual, params.epilogue.activation

    def with_residual() -> list[Value]:
        terms = element.decode(isa.load_chunk(isa.chunk_address(residual, chunk), valid))
        return [number + term for number, term in zip(numbers, terms, strict=True)]

    adds = ~residual.equals(0) & work.problem.k_begin.equals(0)
    return activated(activation, changed_if(adds, numbers, with_residual))


def _load_bias(
    element: Element, index_map: IndexMap, params: Params, work: WorkTile, column: Value
) -> list[Value]:
    """Zeros if the bias is null, and in every split but the first."""
    first = cast(BiasMap, index_map).bias_offset(params, work.problem)
    bias, offset = params.epilogue.bias, first + column // element.per_chunk
    valid = (column < params.grid.n) & ~bias.equals(0) & work.problem.k_begin.equals(0)
    return element.decode(isa.load_chunk(isa.chunk_address(bias, offset), valid))
