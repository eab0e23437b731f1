"""The PTX instructions that the kernels use, for traced functions.

Memory moves in chunks of 16 bytes, held as four 32-bit words whatever the element type.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from rudatune.kernels.cuda.tracing import Value, call_nvvm, constant, ptx

CHUNK = 16
WARP = 32
WARPGROUP = 4 * WARP

# One `try_wait` lasts from tens of cycles up to the hardware's time limit. After this many the
# kernel traps, so that a lost copy is an error and not a hang.
_BARRIER_TRIES = 1 << 26


class Shared(NamedTuple):
    """An address in shared memory. The offset goes into the instruction, and costs nothing."""

    base: Value
    offset: int = 0


def thread_index() -> Value:
    return call_nvvm("read.ptx.sreg.tid.x")


def block_index() -> Value:
    return call_nvvm("read.ptx.sreg.ctaid.x")


def reread_block_index() -> Value:
    """The same, but what is computed from it is not merged with earlier results."""
    return ptx("mov.u32 $0, %ctaid.x;", "r")[0]


def chunk_address(start: Value, chunks: Value) -> Value:
    """`start + 16 * chunks`. In PTX, or LLVM would do the arithmetic of `chunks` in 64 bits."""
    return ptx(f"mad.wide.s32 $0, $1, {CHUNK}, $2;", "l", chunks, start, pure=True)[0]


def _registers(first: int, count: int) -> str:
    return "{" + ", ".join(f"${first + index}" for index in range(count)) + "}"


def _vector(first: int, words: int) -> tuple[str, str]:
    """The type suffix and the operand of an access to that many words."""
    return (".b32", f"${first}") if words == 1 else (f".v{words}.b32", _registers(first, words))


def load_chunk(address: Value, valid: Value) -> list[Value]:
    """A chunk of global memory that no thread writes; zeros, and no access, unless `valid`."""
    clear = " ".join(f"mov.b32 ${index}, 0;" for index in range(4))
    load = f"@$5 ld.global.nc.v4.b32 {_registers(0, 4)}, [$4];"
    return ptx(f"{clear} {load}", "rrrr", address, valid)


def store_chunk(address: Value, words: Sequence[Value], valid: Value) -> None:
    ptx(f"@$1 st.global.v4.b32 [$0], {_registers(2, 4)};", "", address, valid, *words)


def load_shared(address: Shared, words: int) -> list[Value]:
    suffix, operand = _vector(0, words)
    text = f"ld.shared{suffix} {operand}, [${words}+{address.offset}];"
    return ptx(text, "r" * words, address.base)


def store_shared(address: Shared, words: Sequence[Value]) -> None:
    suffix, operand = _vector(1, len(words))
    ptx(f"st.shared{suffix} [$0+{address.offset}], {operand};", "", address.base, *words)


def sync_warp() -> None:
    ptx("bar.warp.sync 0xffffffff;")


def sync_block() -> None:
    ptx("bar.sync 0;")


def sync_threads(count: int) -> None:
    """A barrier for `count` of the block's threads, in whole warps."""
    ptx(f"bar.sync 1, {count};")


def shuffle_from_lane_0(word: Value) -> Value:
    return ptx("shfl.sync.idx.b32 $0, $1, 0, 31, 0xffffffff;", "r", word)[0]


def shuffle_xor(word: Value, lane_mask: int) -> Value:
    """The `word` of the lane `lane ^ lane_mask`."""
    return ptx(f"shfl.sync.bfly.b32 $0, $1, {lane_mask}, 31, 0xffffffff;", "r", word)[0]


def fma(left: Value, right: Value, total: Value) -> Value:
    precision = "f64" if total.kind == "d" else "f32"
    return ptx(f"fma.rn.{precision} $0, $1, $2, $3;", total.kind, left, right, total, pure=True)[0]


def cp_async(target: Shared, source: Value, valid: Value) -> None:
    """Starts copying a chunk; writes zeros, and reads nothing, unless `valid`."""
    copy = f"cp.async.cg.shared.global.L2::128B [$0+{target.offset}], [$1], {CHUNK}, $2;"
    ptx(copy, "", target.base, source, ~valid)


def cp_async_commit() -> None:
    ptx("cp.async.commit_group;")


def cp_async_wait(still_pending: int) -> None:
    ptx(f"cp.async.wait_group {still_pending};")


def mbarrier_init(barrier: Value, arrivals: int) -> None:
    ptx(f"mbarrier.init.shared::cta.b64 [$0], {arrivals};", "", barrier)


def mbarrier_arrive(barrier: Value, condition: Value) -> None:
    ptx("@$1 mbarrier.arrive.shared::cta.b64 _, [$0];", "", barrier, condition)


def fence_proxy_async() -> None:
    """Orders the shared-memory accesses so far before those of later TMA copies."""
    ptx("fence.proxy.async.shared::cta;")


def mbarrier_expect_bytes(barrier: Value, count: int) -> None:
    ptx("mbarrier.arrive.expect_tx.shared::cta.b64 _, [$0], $1;", "", barrier, constant(count))


def mbarrier_wait(barrier: Value, parity: Value) -> None:
    text = (
        "{ .reg .pred done, again; .reg .u32 tries; mov.u32 tries, 0;\n"
        "RETRY:\n"
        "mbarrier.try_wait.parity.shared::cta.b64 done, [$0], $1;\n"
        "@done bra ARRIVED;\n"
        f"add.u32 tries, tries, 1; setp.lt.u32 again, tries, {_BARRIER_TRIES};\n"
        "@again bra RETRY;\n"
        "trap;\n"
        "ARRIVED:\n"
        "}"
    )
    ptx(text, "", barrier, parity)


def prefetch_tensor_map(tensor_map: Value) -> None:
    ptx("prefetch.tensormap [$0];", "", tensor_map)


def tma_load(
    target: Value,
    tensor_map: Value,
    barrier: Value,
    corner: Sequence[Value],
    tap: Sequence[Value] = (),
) -> None:
    """Starts a TMA copy: in im2col mode if there is a `tap`. Innermost coordinates come first."""
    names = [f"tap{axis}" for axis in range(len(tap))]
    narrow = "".join(
        f".reg .b16 {name}; cvt.u16.u32 {name}, ${3 + len(corner) + axis}; "
        for axis, name in enumerate(names)
    )
    mode, offsets = (".im2col", ", {" + ", ".join(names) + "}") if tap else ("", "")
    copy = (
        f"cp.async.bulk.tensor.{len(corner)}d.shared::cta.global{mode}"
        f".mbarrier::complete_tx::bytes [$0], [$1, {_registers(3, len(corner))}], [$2]{offsets};"
    )
    ptx(f"{{ {narrow}{copy} }}", "", target, tensor_map, barrier, *corner, *tap)


def ldmatrix(address: Shared, *, transposed: bool) -> list[Value]:
    """Four 8x8 matrices of 16-bit elements. Lane `8 * i + j` points at row j of matrix i."""
    form = "x4.trans" if transposed else "x4"
    text = (
        f"ldmatrix.sync.aligned.m8n8.{form}.shared.b16 {_registers(0, 4)}, [$4+{address.offset}];"
    )
    return ptx(text, "rrrr", address.base)


def round_to_tf32(word: Value, arch: int) -> Value:
    """To nearest. Only ties-to-even is one machine instruction, and it needs sm_90."""
    rounding = "rn" if arch >= 90 else "rna"
    return ptx(f"cvt.{rounding}.tf32.f32 $0, $1;", "r", word.bits_as("f"), pure=True)[0]


def mma(
    instruction: str, a: Sequence[Value], b: Sequence[Value], accum: Sequence[Value]
) -> list[Value]:
    """`a @ b + accum` across the warp, by an `mma` or `wmma.mma` instruction."""
    groups, first = [], 0
    for registers in (accum, a, b, accum):
        groups.append(_registers(first, len(registers)))
        first += len(registers)
    return ptx(f"{instruction} {', '.join(groups)};", "f" * len(accum), *a, *b, *accum)


def wgmma(
    instruction: str, a: Value, b: Value, accum: Sequence[Value], transposed: tuple[bool, bool]
) -> list[Value]:
    """Starts `accum += a @ b` across the warpgroup. `a` and `b` are matrix descriptors.

    The accumulators are updated in place: copying them in makes ptxas wait for each `wgmma`.
    """
    count, flags = len(accum), ", ".join(str(int(flag)) for flag in transposed)
    operands = f"{_registers(0, count)}, ${2 * count}, ${2 * count + 1}, keep, 1, 1, {flags}"
    text = f"{{ .reg .pred keep; setp.ne.b32 keep, 1, 0; {instruction} {operands}; }}"
    return ptx(text, "f" * count, *accum, a, b, in_place=True)


def wgmma_fence() -> None:
    """Orders earlier register accesses before the `wgmma`s that follow."""
    ptx("wgmma.fence.sync.aligned;")


def wgmma_commit() -> None:
    ptx("wgmma.commit_group.sync.aligned;")


def wgmma_wait(still_pending: int) -> None:
    ptx(f"wgmma.wait_group.sync.aligned {still_pending};")


def pin_registers(numbers: Sequence[Value]) -> list[Value]:
    """No instruction, but LLVM moves no use or definition of `numbers` across this point."""
    return ptx("", "f" * len(numbers), *numbers, in_place=True)


def wmma_load(instruction: str, address: Shared, pitch: int, words: int) -> list[Value]:
    """A `wmma.load` of lines that are `pitch` elements apart."""
    text = f"{instruction} {_registers(0, words)}, [${words}+{address.offset}], ${words + 1};"
    return ptx(text, "r" * words, address.base, constant(pitch))


def wmma_store(instruction: str, address: Shared, pitch: int, accum: Sequence[Value]) -> None:
    text = f"{instruction} [$0+{address.offset}], {_registers(2, len(accum))}, $1;"
    ptx(text, "", address.base, constant(pitch), *accum)
