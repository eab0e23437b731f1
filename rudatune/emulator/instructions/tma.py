"""Bulk copies into shared memory: plain, tiled and im2col."""

import functools

import numpy as np

from rudatune.emulator.instructions.decoder import Decoder, instruction
from rudatune.emulator.instructions.mbarrier import BulkCopy, find_mbarriers
from rudatune.emulator.machine import tensor_map
from rudatune.emulator.machine.batch import Action, Batch
from rudatune.emulator.machine.memory import POISON
from rudatune.emulator.machine.spaces import UNITS
from rudatune.emulator.machine.tensor_map import TensorMap, swizzled
from rudatune.emulator.ptx.formats import F32, S32, U8, U16, U32, UNSIGNED, Array
from rudatune.emulator.ptx.kernel import Mask
from rudatune.emulator.ptx.syntax import elements
from rudatune.emulator.reports import Unsupported

_decode = functools.lru_cache(maxsize=64)(TensorMap.decode)
_POISON = np.full(16, POISON, U8).view(UNITS[16])
# By the tensor's rank. The hardware packs all the im2col offsets of a copy into 16 bits.
_TAP_BITS = {3: 16, 4: 8, 5: 5}


class _Destination:
    """The operands that all bulk copies have: the shared address and the mbarrier."""

    def __init__(self, op: Decoder, target: str, barrier: str) -> None:
        op.needs(90)
        if not op.option("shared::cta", "shared::cluster") or not op.option("global"):
            raise Unsupported("bulk copies are modelled only from .global to .shared")
        op.require("mbarrier::complete_tx::bytes")
        self._target, self._barrier = op.address(target), op.address(barrier)

    def start_copy(
        self, batch: Batch, lane: int, data: Array, align: int, swizzle: int = 16
    ) -> None:
        registers, only = batch.registers, batch.lanes == lane
        access = batch.spaces.locate_shared(
            "shared", self._target(registers), data.nbytes, only, align=align
        )
        offsets = swizzled(access.offsets[0] + np.arange(0, data.nbytes, 16), swizzle)
        cells = None
        if batch.races:
            batch.races.sync_warps(np.array([lane >> 5]))
            lanes = np.full(offsets.size, lane)
            cells = batch.races.start_write(lanes, offsets, 16, async_proxy=True)
        access.units(16).put(offsets >> 4, _POISON)
        ((barrier, _),) = find_mbarriers(batch, "shared", self._barrier(registers), only)
        barrier.copies.append(BulkCopy(offsets, data.view(UNITS[16]), cells))
        batch.progress += 1


@instruction("cp.async.bulk")
def copy_bytes(op: Decoder) -> Action:
    op.cache_hint()
    d, a, n, barrier = op.operands(4)
    destination, source, size = _Destination(op, d, barrier), op.address(a), op.source(n, U32)

    def run(batch: Batch, mask: Mask) -> None:
        for lane in batch.active(mask).nonzero()[0].tolist():
            address, count = int(source(batch.registers)[lane]), int(size(batch.registers)[lane])
            if address % 16 or count % 16:
                batch.fail("misaligned", "a bulk copy goes in aligned units of 16 bytes", lane)
            found = batch.spaces.allocation(address, count, lane)
            data = found.contents[address - found.address :][:count].copy()
            destination.start_copy(batch, lane, data, 16)

    return run


@instruction("cp.async.bulk.tensor")
def copy_tensor(op: Decoder) -> Action:
    rank = int(op.require("1d", "2d", "3d", "4d", "5d")[0])
    im2col = op.option("tile", "im2col") == "im2col"
    op.cache_hint()
    d, source, barrier, *offsets = op.operands(4 if im2col else 3)
    destination = _Destination(op, d, barrier)
    where, coordinates = elements(source)
    descriptor = op.address(f"[{where}]")
    starts = [op.source(x, S32) for x in op.vector(coordinates, rank)]
    taps = [op.source(x, U16) for x in op.vector(offsets[0], rank - 2)] if im2col else []

    def run(batch: Batch, mask: Mask) -> None:
        registers = batch.registers
        accesses = batch.spaces.locate(
            "generic", descriptor(registers), tensor_map.SIZE, mask, align=64
        )
        for access in accesses:
            for lane, offset in zip(access.lanes, access.offsets, strict=True):
                tensor = _decode(access.buffer[offset : offset + tensor_map.SIZE].tobytes())
                if access.space not in ("global", "param"):
                    detail = f"a tensor map cannot be used from {access.space} memory"
                    batch.fail("illegal instruction", detail, lane)
                if tensor is None or len(tensor.shape) != rank or bool(tensor.pixels) != im2col:
                    detail = "the address does not hold a tensor map of this rank and mode"
                    batch.fail("illegal instruction", detail, lane)
                start = [int(read(registers)[lane]) for read in starts]
                tap = [int(read(registers)[lane]) % (1 << _TAP_BITS[rank]) for read in taps]
                data = _gather(batch, lane, tensor, start, tap)
                destination.start_copy(batch, lane, data, 128, tensor.swizzle)

    return run


@instruction("cp.async.bulk.prefetch")
def prefetch(op: Decoder) -> Action:
    op.needs(90)
    if op.option("tensor"):
        op.require("1d", "2d", "3d", "4d", "5d")
        op.option("tile", "im2col")
    op.require("L2")
    op.require("global")
    op.cache_hint()
    return lambda batch, mask: None


def _gather(batch: Batch, lane: int, tensor: TensorMap, start: list[int], tap: list[int]) -> Array:
    if tensor.large_tensor_bit and tensor.span < tensor_map.LARGE_TENSOR_BYTES:
        detail = (
            f"the tensor map of a tensor of {tensor.span} bytes has bit 85 set, as drivers up to "
            "CUDA 13.1 leave it. TMA may then read past a tensor under 128 KiB: clear the bit"
        )
        batch.fail("out of bounds", detail, lane)
    if start[0] * tensor.itemsize % 16:
        batch.fail("misaligned", "a tile must start at a multiple of 16 bytes in its row", lane)
    if tensor.swizzle not in (16, tensor.box[0] * tensor.itemsize):
        batch.fail("unsupported", "rows shorter than the swizzle's span are not modelled", lane)
    if tensor.pixels and not tensor.starts_in_box(start):
        batch.fail("illegal instruction", f"the pixel {start} is outside the im2col box", lane)
    coordinates = tensor.column(start, tap) if tensor.pixels else tensor.tile(start)
    inside, offsets = np.ones(1, bool), np.zeros(1, np.int64)
    axes = list(zip(coordinates, tensor.shape, tensor.strides, strict=True))
    for index, size, stride in reversed(axes):
        inside = inside & (index >= 0) & (index < size)
        offsets = offsets + index * stride
    bits = UNSIGNED[tensor.itemsize]
    data = np.full(offsets.shape, np.iinfo(bits).max >> 1 if tensor.fills_nan else 0, bits)
    wanted = offsets[inside]
    if wanted.size:
        span = int(wanted.max()) + tensor.itemsize
        found = batch.spaces.allocation(tensor.address, span, lane)
        memory = found.contents[tensor.address - found.address :][:span].view(bits)
        data[inside] = memory.take(wanted // tensor.itemsize)
    if tensor.rounds_to_tf32:  # to nearest even
        rounded = (data + 0xFFF + (data >> 13 & 1)) & 0xFFFFE000
        data = np.where(np.isfinite(data.view(F32)), rounded, data)
    return data.ravel()
