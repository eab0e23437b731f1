"""Tensor-core and copy forms that the Triton fixtures do not use."""

import itertools

import ml_dtypes
import numpy as np
import pytest

from rudatune.emulator.machine.tensor_map import TensorMap
from rudatune.emulator.reports import KernelFault

DTYPES = {"f16": np.float16, "bf16": ml_dtypes.bfloat16, "tf32": np.float32}
LAYOUTS = list(itertools.product(["row", "col"], repeat=3))


def registers(first, count):
    return "{" + ",".join(f"%r{first + i}" for i in range(count)) + "}"


@pytest.mark.parametrize("layouts", LAYOUTS, ids="-".join)
@pytest.mark.parametrize(
    ("name", "shape", "counts"),
    [
        ("f16", (16, 16, 16), (8, 8)),
        ("f16", (32, 8, 16), (8, 8)),
        ("bf16", (16, 16, 16), (4, 4)),
        ("bf16", (8, 32, 16), (2, 8)),
        ("tf32", (16, 16, 8), (4, 4)),
    ],
)
def test_wmma_multiplies_in_every_layout(machine, name, shape, counts, layouts):
    m, n, k = shape
    rng = np.random.default_rng(0)
    a, b, c = (rng.integers(-4, 5, size).astype("f4") for size in ((m, k), (k, n), (m, n)))
    operands, result = np.zeros((2, 32, 48), DTYPES[name]), np.zeros((32, 48), np.float32)
    for store, matrix, layout in zip((*operands, result), (a, b, c), layouts, strict=True):
        stored = matrix if layout == "row" else matrix.T
        store[: stored.shape[0], : stored.shape[1]] = stored
    size, types = f"m{m}n{n}k{k}", "f32.f32" if name == "f16" else f"f32.{name}.{name}.f32"
    left, right, total = registers(0, counts[0]), registers(8, counts[1]), registers(16, 8)
    body = f"""
        wmma.load.a.sync.aligned.{layouts[0]}.{size}.global.{name} {left}, [%b], 48;
        wmma.load.b.sync.aligned.{layouts[1]}.{size}.{name} {right}, [%b+{operands[0].nbytes}], 48;
        wmma.load.c.sync.aligned.{layouts[2]}.{size}.global.f32 {total}, [%a], 48;
        wmma.mma.sync.aligned.{layouts[0]}.{layouts[1]}.{size}.{types}
            {total}, {left}, {right}, {total};
        wmma.store.d.sync.aligned.row.{size}.global.f32 [%a], {total}, 48;"""
    np.testing.assert_array_equal(machine.run(body, result, operands)[:m, :n], a @ b + c)


def test_the_mma_of_sm_75_has_the_layout_of_the_isa(machine):
    rng = np.random.default_rng(0)
    a, b = rng.integers(-4, 5, (16, 8)), rng.integers(-4, 5, (8, 8))
    group, pair = np.arange(32)[:, None] >> 2, np.arange(32)[:, None] % 4 * 2 + [0, 1]
    held = np.hstack([a[group, pair], a[group + 8, pair], b[pair, group], 0 * pair]).astype("f2")
    body = """mad.wide.u32 %d1, %t, 16, %b; ld.global.v4.b32 {%r0,%r1,%r2,%r3}, [%d1];
        mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32
            {%r4,%r5,%r6,%r7}, {%r0,%r1}, {%r2}, {%r3,%r3,%r3,%r3};
        mad.wide.u32 %d1, %t, 16, %a; st.global.v4.b32 [%d1], {%r4,%r5,%r6,%r7};"""
    got, want = machine.run(body, np.zeros((32, 4), "f4"), held, arch="sm_75"), a @ b
    np.testing.assert_array_equal(got, np.hstack([want[group, pair], want[group + 8, pair]]))


def test_stmatrix_undoes_ldmatrix(machine):
    body = """mad.wide.u32 %d1, %t, 16, %b; ld.global.v4.b32 {%r0,%r1,%r2,%r3}, [%d1];
        mad.lo.u32 %r9, %t, 16, %s;
        stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%r9], {%r0,%r1,%r2,%r3};
        ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%r4,%r5,%r6,%r7}, [%r9];
        mad.wide.u32 %d1, %t, 16, %a; st.global.v4.b32 [%d1], {%r4,%r5,%r6,%r7};"""
    values = np.arange(256, dtype=np.uint16)
    np.testing.assert_array_equal(machine.run(body, np.zeros_like(values), values), values)


@pytest.mark.parametrize(
    ("last", "kept"),
    [("%r2", lambda t: t % 5), ("%p1", lambda t: 4 * (t % 5 != 0))],
    ids=["source size", "ignore source"],
)
def test_cp_async_fills_with_zeros_and_reads_no_more_than_it_keeps(machine, last, kept):
    body = f"""rem.u32 %r2, %t, 5; setp.eq.u32 %p1, %r2, 0; selp.b64 %d1, 1, %own, %p1;
        mad.lo.u32 %r1, %t, 4, %s; cp.async.ca.shared.global [%r1], [%d1], 4, {last};
        cp.async.wait_all; ld.shared.u32 %r3, [%r1]; st.global.u32 [%own], %r3;"""
    result = machine.run(body, np.full((32, 4), 7, np.uint8))
    np.testing.assert_array_equal(result, 7 * (np.arange(4) < kept(np.arange(32))[:, None]))


def load_with_tma(machine, tensor, form, operands, words):
    """What one bulk tensor copy leaves in shared memory."""
    body = f"""setp.eq.u32 %p1, %t, 0; @%p1 mbarrier.init.shared.b64 [%s+2048], 1; bar.sync 0;
        @%p1 mbarrier.arrive.expect_tx.shared.b64 _, [%s+2048], {4 * words};
        @%p1 cp.async.bulk.tensor.{form}.shared::cluster.global.mbarrier::complete_tx::bytes
            [%s], [%b, {operands.replace(";", "], [%s+2048]")};
        mbarrier.try_wait.parity.shared.b64 %p2, [%s+2048], 0;
        mad.lo.u32 %r1, %t, 4, %s; ld.shared.u32 %r2, [%r1]; st.global.u32 [%own], %r2;"""
    return machine.run(body, None, np.frombuffer(tensor.encode(), np.uint8), threads=words)


def map_of(machine, array, **fields):
    address, stored = machine.upload(array)
    layout = {"shape": stored.shape[::-1], "strides": stored.strides[::-1], "swizzle": 16}
    return TensorMap(address=address, itemsize=4, **layout | fields)


def test_a_tiled_load_steps_over_rows_and_fills_the_outside_with_zeros(machine):
    matrix = np.arange(1, 41, dtype=np.uint32).reshape(5, 8)
    tensor = map_of(machine, matrix, box=(8, 8), steps=(1, 2))
    got = load_with_tma(machine, tensor, "2d", "{4, -1};", 32)
    np.testing.assert_array_equal(got.reshape(4, 8), np.pad(matrix, ((1, 2), (0, 4)))[::2, 4:])


@pytest.mark.parametrize("stride", [1, 2])
@pytest.mark.parametrize("tap", [(0, 0), (1, 2), (2, 1)])
def test_an_im2col_load_gives_one_tap_of_consecutive_output_pixels(machine, stride, tap):
    images = np.arange(1, 241, dtype=np.uint32).reshape(2, 5, 6, 4)
    # A 3x3 kernel, with 1 pixel of padding above and below, and none at the sides.
    padded = np.pad(images, ((0, 9), (1, 1), (0, 0), (0, 0)))
    taps = padded[:, tap[0] : tap[0] + 5 : stride, tap[1] : tap[1] + 4 : stride]
    corners = {"lower": (0, -1), "upper": (-2, -1)}
    tensor = map_of(machine, images, box=(4,), steps=(1, stride, stride, 1), pixels=40, **corners)
    start = f"{{0, {stride}, {stride - 1}, 0}};, {{{tap[1]}, {tap[0]}}}"  # output pixel (1, 1)
    got = load_with_tma(machine, tensor, "4d.im2col", start, 160)
    np.testing.assert_array_equal(got.reshape(40, 4), taps.reshape(-1, 4)[taps.shape[2] + 1 :][:40])


def test_a_tensor_map_that_overstates_its_tensor_is_out_of_bounds(machine):
    tensor = map_of(machine, np.zeros((2, 8), np.uint32), shape=(8, 4), box=(8, 4), steps=(1, 1))
    with pytest.raises(KernelFault, match="out of bounds"):
        load_with_tma(machine, tensor, "2d", "{0, 0};", 32)


@pytest.mark.parametrize(("rank", "bits"), [(4, 8), (5, 5)])
def test_an_im2col_offset_keeps_only_the_bits_that_its_rank_leaves_it(machine, rank, bits):
    row = np.arange(1, 1201, dtype=np.uint32).reshape(300, 4)
    zeros = (0,) * (rank - 2)
    fields = {"box": (4,), "steps": (1,) * rank, "pixels": 8, "lower": zeros, "upper": zeros}
    tensor = map_of(machine, row.reshape(*[1] * (rank - 2), 300, 4), **fields)
    for offset, kept in (2**bits - 1, 2**bits - 1), (2**bits + 3, 3):
        operands = "{0" + ", 0" * (rank - 1) + f"}};, {{{offset}" + ", 0" * (rank - 3) + "}"
        got = load_with_tma(machine, tensor, f"{rank}d.im2col", operands, 32)
        np.testing.assert_array_equal(got.reshape(8, 4), row[kept : kept + 8])


def test_a_tf32_map_rounds_to_nearest_even_and_leaves_infinity_and_nan(machine):
    ulp = 2.0**-10
    given = [1 + ulp / 2, 1 + 3 * ulp / 2, -1 - 0.6 * ulp, 2 - ulp / 4, 0.5, 0, np.inf, np.nan]
    want = [1, 1 + 2 * ulp, -1 - ulp, 2, 0.5, 0, np.inf, np.nan]
    tensor = map_of(machine, np.float32([given]), box=(8, 1), steps=(1, 1), rounds_to_tf32=True)
    got = load_with_tma(machine, tensor, "2d", "{0, 0};", 8)
    np.testing.assert_array_equal(got.view(np.float32), want)
