"""Element types: conversions between raw 32-bit words and the accumulators' floats."""

from __future__ import annotations

from collections.abc import Sequence

import attrs

from rudatune.kernels.cuda.instructions import CHUNK
from rudatune.kernels.cuda.tracing import Value, constant, ptx, select
from rudatune.kernels.tasks import ITEMSIZE, DType


def accum_dtype(dtype: DType) -> DType:
    """What products of `dtype` are summed in."""
    return "float64" if dtype == "float64" else "float32"


def chunk_length(dtype: DType) -> int:
    return CHUNK // ITEMSIZE[dtype]


@attrs.frozen
class Element:
    """A dtype on one architecture: how kernels load, convert and store it."""

    dtype: DType
    arch: int

    @property
    def size(self) -> int:
        return ITEMSIZE[self.dtype]

    @property
    def per_chunk(self) -> int:
        return chunk_length(self.dtype)

    @property
    def accum(self) -> Element:
        return Element(accum_dtype(self.dtype), self.arch)

    def zeros(self, count: int) -> list[Value]:
        return [constant(0.0, "d" if self.size == 8 else "f")] * count

    def decode(self, words: Sequence[Value]) -> list[Value]:
        """The numbers that `words` hold."""
        if self.dtype == "float64":
            pairs = zip(words[::2], words[1::2], strict=True)
            return [ptx("mov.b64 $0, {$1, $2};", "d", *pair, pure=True)[0] for pair in pairs]
        if self.dtype == "float32":
            return [word.bits_as("f") for word in words]
        return [number for word in words for number in self._decode_pair(word)]

    def encode(self, numbers: Sequence[Value]) -> list[Value]:
        """The words that hold `numbers`, rounded to nearest."""
        if self.dtype == "float64":
            split = "mov.b64 {$0, $1}, $2;"
            return [word for number in numbers for word in ptx(split, "rr", number, pure=True)]
        if self.dtype == "float32":
            return [number.bits_as("r") for number in numbers]
        return [self._encode_pair(*pair) for pair in zip(numbers[::2], numbers[1::2], strict=True)]

    def load_words(self, address: Value, valid: Value) -> list[Value]:
        """The bits of one element, or zero unless `valid`. A 16-bit one fills half a word."""
        if self.size == 8:
            text = "mov.b32 $0, 0; mov.b32 $1, 0; @$3 ld.global.nc.v2.b32 {$0, $1}, [$2];"
            return ptx(text, "rr", address, valid)
        text = f"mov.b32 $0, 0; @$2 ld.global.nc.u{8 * self.size} $0, [$1];"
        return ptx(text, "r", address, valid)

    def load(self, address: Value, valid: Value) -> Value:
        return self.decode(self.load_words(address, valid))[0]

    def store(self, address: Value, number: Value, valid: Value) -> None:
        words = self.encode([number, number] if self.size == 2 else [number])
        if self.size == 8:
            ptx("@$1 st.global.v2.b32 [$0], {$2, $3};", "", address, valid, *words)
        else:
            ptx(f"@$1 st.global.u{8 * self.size} [$0], $2;", "", address, valid, *words)

    def _decode_pair(self, word: Value) -> list[Value]:
        if self.dtype == "bfloat16":
            return [(word << 16).bits_as("f"), (word & -0x10000).bits_as("f")]
        text = (
            "{ .reg .b16 low, high; mov.b32 {low, high}, $2; "
            "cvt.f32.f16 $0, low; cvt.f32.f16 $1, high; }"
        )
        return ptx(text, "ff", word, pure=True)

    def _encode_pair(self, low: Value, high: Value) -> Value:
        if self.arch >= 80:
            pair = "f16x2" if self.dtype == "float16" else "bf16x2"
            return ptx(f"cvt.rn.{pair}.f32 $0, $2, $1;", "r", low, high, pure=True)[0]
        if self.dtype == "bfloat16":
            return _round_to_bfloat16(low) | (_round_to_bfloat16(high) << 16)
        text = (
            "{ .reg .b16 low, high; cvt.rn.f16.f32 low, $1; cvt.rn.f16.f32 high, $2; "
            "mov.b32 $0, {low, high}; }"
        )
        return ptx(text, "r", low, high, pure=True)[0]


def _round_to_bfloat16(number: Value) -> Value:
    """Nearest, ties to even, for devices with no such instruction."""
    bits = number.bits_as("r")
    is_nan = (bits & 0x7FFFFFFF) > 0x7F800000
    return select(~is_nan, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16, 0x7FFF)
