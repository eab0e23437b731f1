"""Tensor maps: what the driver encodes in 128 opaque bytes, and the elements that each one names.

Axes are in the driver's order, the contiguous one first.
"""

from __future__ import annotations

import struct

import attrs
import numpy as np

from rudatune.emulator.ptx.formats import Array

SIZE = 128
LARGE_TENSOR_BYTES = 128 * 1024
_LARGE_TENSOR_FLAG = 1 << 21  # of the second word: bit 85, where the real encoding has it
_MAGIC = b"EMULATED"
_LAYOUT = struct.Struct("<8s2Q4BH5I5Q5H5B3h3h")


@attrs.frozen(kw_only=True)
class TensorMap:
    """The contents of a `CUtensorMap`, in an encoding of the emulator's own."""

    address: int
    itemsize: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in bytes
    box: tuple[int, ...]  # for im2col, the channels alone
    steps: tuple[int, ...]
    swizzle: int  # the span in bytes; 16 is none
    fills_nan: bool = False
    pixels: int = 0  # of one im2col load; 0 for a tiled map
    lower: tuple[int, ...] = ()  # the corners of the im2col box, from W outward
    upper: tuple[int, ...] = ()
    rounds_to_tf32: bool = False
    large_tensor_bit: bool = False

    @property
    def span(self) -> int:
        """The bytes from the first element to the end of the last."""
        axes = zip(self.shape, self.strides, strict=True)
        return self.itemsize + sum((size - 1) * stride for size, stride in axes)

    def encode(self) -> bytes:
        def padded(values: tuple[int, ...], length: int) -> tuple[int, ...]:
            return values + (0,) * (length - len(values))

        flags = self.large_tensor_bit * _LARGE_TENSOR_FLAG | self.rounds_to_tf32
        head = flags, self.address, self.itemsize, len(self.shape), self.swizzle, self.fills_nan
        axes = (padded(x, 5) for x in (self.shape, self.strides, self.box, self.steps))
        corners = padded(self.lower, 3) + padded(self.upper, 3)
        data = _LAYOUT.pack(_MAGIC, *head, self.pixels, *sum(axes, ()), *corners)
        return data.ljust(SIZE, b"\0")

    @staticmethod
    def decode(data: bytes) -> TensorMap | None:
        magic, flags, address, *rest = _LAYOUT.unpack_from(data)
        itemsize, rank, swizzle, nan, pixels, *rest = rest
        if magic != _MAGIC:
            return None
        spatial = rank - 2 if pixels else 0
        return TensorMap(
            address=address,
            itemsize=itemsize,
            shape=tuple(rest[:rank]),
            strides=tuple(rest[5 : 5 + rank]),
            box=tuple(rest[10 : 10 + (1 if pixels else rank)]),
            steps=tuple(rest[15 : 15 + rank]),
            swizzle=swizzle,
            fills_nan=bool(nan),
            pixels=pixels,
            lower=tuple(rest[20 : 20 + spatial]),
            upper=tuple(rest[23 : 23 + spatial]),
            rounds_to_tf32=bool(flags & 1),
            large_tensor_bit=bool(flags & _LARGE_TENSOR_FLAG),
        )

    def tile(self, start: list[int]) -> list[Array]:
        """The coordinates of a tiled load, one array for each axis, which broadcast together."""
        return [
            np.arange(first, first + length, step).reshape(-1, *[1] * axis)
            for axis, (first, length, step) in enumerate(
                zip(start, self.box, (1, *self.steps[1:]), strict=True)
            )
        ]

    def starts_in_box(self, start: list[int]) -> bool:
        axes = zip(start[1:-1], self.shape[1:-1], self.lower, self.upper, strict=True)
        return all(lower <= first < size + upper for first, size, lower, upper in axes)

    def column(self, start: list[int], tap: list[int]) -> list[Array]:
        """The same for im2col: a walk through the box along W, H, D and N, moved by the tap."""
        coordinates: list[Array] = [np.arange(start[0], start[0] + self.box[0])]
        moves = np.arange(self.pixels)[:, None]
        for axis, (lower, upper) in enumerate(zip(self.lower, self.upper, strict=True), 1):
            first, step, end = start[axis], self.steps[axis], self.shape[axis] + upper
            in_first_line, in_line = len(range(first, end, step)), len(range(lower, end, step))
            line, place = np.divmod(moves - in_first_line, in_line)
            wrapped = moves >= in_first_line
            position = np.where(wrapped, lower + place * step, first + moves * step)
            coordinates.append(position + tap[axis - 1])
            moves = np.where(wrapped, line + 1, 0)
        return [*coordinates, start[-1] + moves * self.steps[-1]]


def swizzled(addresses: Array, span: int) -> Array:
    """Within each span, a 16-byte chunk's place is xor-ed with the number of its 128-byte row."""
    return np.asarray(addresses ^ (addresses >> 7 & span // 16 - 1) << 4)
