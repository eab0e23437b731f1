"""From a warp's sums to global memory, through shared memory, so that stores are whole chunks."""

from __future__ import annotations

from typing import cast

from rudatune.kernels.cuda import instructions as isa
from rudatune.kernels.cuda.elements import Element
from rudatune.kernels.cuda.gemm.index_map import BiasMap, Block, Call, IndexMap
from rudatune.kernels.cuda.gemm.multipliers import SLAB_ROWS, Multiplier, Registers
from rudatune.kernels.cuda.gemm.tiling import Tile
from rudatune.kernels.cuda.instructions import CHUNK, WARP, Shared
from rudatune.kernels.cuda.staging import Value, shared_memory


def _pitch(tile: Tile, element: Element) -> int:
    # The padding sends the rows that one store instruction writes to different banks.
    return tile.warp_shape[1] * element.sums.size + 2 * CHUNK


def epilogue_bytes(tile: Tile, element: Element) -> int:
    return tile.warps * SLAB_ROWS * _pitch(tile, element)


def store_results(
    multiplier: Multiplier, index_map: IndexMap, call: Call, block: Block, sums: Registers
) -> None:
    tile, element = multiplier.tile, multiplier.element
    (rows, columns), (first_row, first_column) = tile.warp_shape, tile.warp_corner()
    lane, pitch, width = isa.thread_index() % WARP, _pitch(tile, element), element.per_chunk
    slab_address = shared_memory() + isa.thread_index() // WARP * (SLAB_ROWS * pitch)

    # A thread stores the same chunk of columns in every row that it takes.
    across = columns // width
    own_row, own_column = lane // across, lane % across * width
    own_address = slab_address + own_row * pitch + own_column * element.sums.size
    column = block.column + first_column + own_column
    has_column = column < call.grid.n
    bias = _load_bias(element, index_map, call, block, column) if index_map.has_bias else None

    for slab in range(rows // SLAB_ROWS):
        multiplier.spill(sums, slab, slab_address, pitch)
        isa.sync_warp()
        for further in range(0, SLAB_ROWS, WARP // across):
            chunks = [
                isa.load_shared(Shared(own_address, further * pitch + byte), 4)
                for byte in range(0, width * element.sums.size, CHUNK)
            ]
            numbers = [number for chunk in chunks for number in element.sums.decode(chunk)]
            if bias:
                numbers = [number + term for number, term in zip(numbers, bias, strict=True)]
            row = block.row + first_row + own_row + (slab * SLAB_ROWS + further)
            offset, valid = index_map.out_row(call, block.job, row)
            valid &= has_column
            if index_map.splits_k and len(chunks) > 1:
                in_parts = call.grid.in_parts > 0
                address = isa.chunk_address(call.out, offset + column // element.sums.per_chunk)
                for index, chunk in enumerate(chunks):
                    isa.store_chunk(address + index * CHUNK, chunk, valid & in_parts)
                valid &= ~in_parts
            address = isa.chunk_address(call.out, offset + column // width)
            isa.store_chunk(address, element.encode(numbers), valid)
        isa.sync_warp()


def _load_bias(
    element: Element, index_map: IndexMap, call: Call, block: Block, column: Value
) -> list[Value]:
    offset = cast(BiasMap, index_map).bias_offset(call, block.job) + column // element.per_chunk
    valid = (column < call.grid.n) & ~call.bias.equals(0)
    return element.decode(isa.load_chunk(isa.chunk_address(call.bias, offset), valid))
