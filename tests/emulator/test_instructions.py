"""Scalar instructions at their edges, against answers worked out in exact arithmetic."""

import math
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest

from rudatune.emulator.ptx.formats import encode

REGISTERS = {2: "%h", 4: "%r", 8: "%d"}


def apply(machine, opcode, result_dtype, *operands):
    """Runs `opcode result, *operands`, with one element of each array for each thread."""
    result = np.zeros(len(operands[0]), result_dtype)
    table = np.zeros((len(result), len(operands)), np.uint64)
    lines, names = [f"mad.wide.u32 %d7, %t, {table.strides[0]}, %b;"], []
    for index, operand in enumerate(operands):
        table[:, index] = operand.view(f"u{operand.itemsize}")
        names.append(f"{REGISTERS[operand.itemsize]}{index + 1}")
        lines.append(f"ld.global.b{8 * operand.itemsize} {names[-1]}, [%d7+{8 * index}];")
    out = f"{REGISTERS[result.itemsize]}0"
    lines.append(f"{opcode} {out}, {', '.join(names)};")
    lines.append(f"mad.wide.u32 %d8, %t, {result.itemsize}, %a;")
    lines.append(f"st.global.b{8 * result.itemsize} [%d8], {out};")
    return machine.run("\n".join(lines), result, table, threads=len(result))


@pytest.mark.parametrize(
    ("opcode", "types", "operands", "expected"),
    [
        ("div.s32", "i4 i4 i4", (-7, 2), -3),
        ("rem.s32", "i4 i4 i4", (-7, 2), -1),
        ("mul.wide.s32", "i8 i4 i4", (-(2**31), 3), -3 * 2**31),
        ("mul.hi.u32", "u4 u4 u4", (2**32 - 1, 2**32 - 1), 2**32 - 2),
        ("mad.wide.u16", "u4 u2 u2 u4", (65535, 2, 5), 131075),
        ("mul24.lo.s32", "i4 i4 i4", (0x1FFFFFF, 5), -5),
        ("sad.u32", "u4 u4 u4 u4", (3, 10, 1), 8),
        ("shl.b32", "u4 u4 u4", (1, 32), 0),
        ("shr.s32", "i4 i4 u4", (-8, 200), -1),
        ("shr.u64", "u8 u8 u4", (2**63, 63), 1),
        ("shf.l.wrap.b32", "u4 u4 u4 u4", (0x80000000, 1, 33), 3),
        ("shf.r.clamp.b32", "u4 u4 u4 u4", (5, 9, 40), 9),
        ("bfe.s32", "i4 i4 u4 u4", (0xF0, 4, 4), -1),
        ("bfe.u32", "u4 u4 u4 u4", (0xABCD0000, 24, 16), 0xAB),
        ("bfi.b32", "u4 u4 u4 u4 u4", (0xFF, 0x1000, 4, 4), 0x10F0),
        ("prmt.b32", "u4 u4 u4 u4", (0x33221180, 0x77665544, 0x8740), 0xFF774480),
        ("clz.b64", "u4 u8", (0,), 64),
        ("bfind.s32", "u4 i4", (-1,), 0xFFFFFFFF),
        ("bfind.shiftamt.u32", "u4 u4", (1,), 31),
        ("brev.b32", "u4 u4", (6,), 0x60000000),
        ("cvt.s64.s16", "i8 i2", (-2,), -2),
        ("cvt.s32.s8", "i4 u4", (0x1FF,), -1),
        ("cvt.sat.u8.s32", "u4 i4", (300,), 255),
        ("cvt.rzi.s32.f32", "i4 f4", (3e9,), 2**31 - 1),
        ("cvt.rzi.u32.f32", "u4 f4", (-5.0,), 0),
        ("cvt.rzi.s32.f32", "i4 f4", (math.nan,), 0),
        ("cvt.rzi.u64.f64", "u8 f8", (1e30,), 2**64 - 1),
        ("cvt.rni.s32.f64", "i4 f8", (2.5,), 2),
        ("cvt.rmi.f32.f32", "f4 f4", (-0.5,), -1),
        ("cvt.rz.f32.s32", "f4 i4", (2**24 + 3,), 2**24 + 2),
        ("cvt.rp.f64.u64", "f8 u8", (2**63 + 1,), 2**63 + 2048),
        ("cvt.rz.f16.f32", "f2 f4", (1e9,), 65504),
        ("cvt.sat.f32.f32", "f4 f4", (math.nan,), 0),
        ("cvt.rna.tf32.f32", "f4 f4", (1 + 2**-11,), 1 + 2**-10),
        ("cvt.rn.f16x2.f32", "u4 f4 f4", (1.0, 2.0), 0x3C004000),
        ("cvt.rn.bf16x2.f32", "u4 f4 f4", (1.0, 2.0), 0x3F804000),
        ("add.f16x2", "u4 u4 u4", (0x3C004000, 0x3C003C00), 0x40004200),
        ("fma.rn.bf16", "u2 u2 u2 u2", (0x4000, 0x4000, 0x3F80), 0x40A0),
        ("neg.f16x2", "u4 u4", (0x3C00C000,), 0xBC004000),
        ("min.f32", "f4 f4 f4", (math.nan, 2), 2),
        ("max.NaN.f32", "f4 f4 f4", (math.nan, 2), math.nan),
        ("max.f32", "u4 f4 f4", (-0.0, 0.0), 0),
        ("mul.ftz.f32", "f4 f4 f4", (1e-40, 1e30), 0),
        ("copysign.f32", "f4 f4 f4", (-1, 2), -2),
        ("set.ltu.u32.f32", "u4 f4 f4", (math.nan, 0), 0xFFFFFFFF),
        ("set.ne.f32.f32", "f4 f4 f4", (math.nan, 0), 0),
    ],
)
def test_an_instruction_gives_what_the_isa_says(machine, opcode, types, operands, expected):
    result, *sources = types.split()
    arrays = [np.array([x], dtype) for x, dtype in zip(operands, sources, strict=True)]
    np.testing.assert_array_equal(apply(machine, opcode, result, *arrays), [expected])


@pytest.mark.parametrize("dtype", [np.int64, np.uint64])
def test_the_high_half_of_a_64_bit_product_is_exact(machine, dtype):
    limits = np.iinfo(dtype)
    a, b = np.random.default_rng(0).integers(limits.min, limits.max, (2, 64), dtype)
    high = apply(machine, "mul.hi.s64" if limits.min else "mul.hi.u64", dtype, a, b)
    assert high.tolist() == [x * y >> 64 for x, y in zip(a.tolist(), b.tolist(), strict=True)]


def rounded(exact, dtype, mode):
    guess = dtype(exact)
    around = [np.nextafter(guess, dtype(-np.inf)), guess, np.nextafter(guess, dtype(np.inf))]
    if mode == "rn":
        return min(around, key=lambda x: abs(Fraction(float(x)) - exact))
    if mode == "rm" or (mode == "rz" and exact > 0):
        return max(x for x in around if Fraction(float(x)) <= exact)
    return min(x for x in around if Fraction(float(x)) >= exact)


@pytest.mark.parametrize("mode", ["rn", "rz", "rm", "rp"])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_float_arithmetic_rounds_once_in_the_direction_asked(machine, dtype, mode):
    rng = np.random.default_rng(0)
    values = (rng.standard_normal((3, 64)) * 2.0 ** rng.integers(-40, 40, (3, 64))).astype(dtype)
    values[2, :16] = -values[0, :16] * values[1, :16]  # an fma then gives the product's own error
    rules = {
        "add": (lambda a, b: a + b, 2),
        "mul": (lambda a, b: a * b, 2),
        "div": (lambda a, b: a / b, 2),
        "fma": (lambda a, b, c: a * b + c, 3),
    }
    for name, (rule, count) in rules.items():
        got = apply(machine, f"{name}.{mode}.f{8 * values.itemsize}", dtype, *values[:count])
        exact = [rule(*map(Fraction, column)) for column in values[:count].T.tolist()]
        np.testing.assert_array_equal(got, [rounded(x, dtype, mode) for x in exact], name)


def test_bfloat16_rounds_to_nearest_even():
    bits = np.random.default_rng(0).integers(0, 0x7F000000, 4096, np.uint32)
    bits[::2] = bits[::2] & 0xFFFF0000 | 0x8000  # ties
    values = bits.view(np.float32)
    np.testing.assert_array_equal(
        encode(values, "bf16"), values.astype(ml_dtypes.bfloat16).view("u2")
    )


def test_a_carry_passes_along_a_chain(machine):
    body = """add.cc.u32 %r1, %t, 0xFFFFFFF0; addc.cc.u32 %r2, 0xFFFFFFFF, 0; addc.u32 %r3, 5, 0;
        sub.cc.u32 %r1, %t, 4; subc.u32 %r3, %r3, 0; st.global.u32 [%own], %r3;"""
    assert machine.run(body).tolist() == [4] * 4 + [5] * 12 + [6] * 16


def test_lanes_that_leave_a_loop_early_keep_their_registers(machine):
    body = """mov.u32 %r1, 0; mov.u32 %r2, 0;
        again: add.u32 %r2, %r2, %r1; add.u32 %r1, %r1, 1; setp.le.u32 %p1, %r1, %t; @%p1 bra again;
        st.global.u32 [%own], %r2;"""
    np.testing.assert_array_equal(machine.run(body, threads=50), np.arange(50).cumsum())


def test_a_called_function_gets_its_arguments_and_may_return_early(machine):
    function = """.func (.param .b32 out) twice_if_odd(.param .b32 x) {
        .reg .b32 %r<3>; .reg .pred %p1; ld.param.b32 %r1, [x]; st.param.b32 [out], %r1;
        and.b32 %r2, %r1, 1; setp.eq.u32 %p1, %r2, 0; @%p1 ret;
        add.u32 %r1, %r1, %r1; st.param.b32 [out], %r1; ret; }"""
    body = """{ .param .b32 p; .param .b32 r; st.param.b32 [p], %t; st.param.b32 [r], 0;
        setp.lt.u32 %p1, %t, 6; @%p1 call (r), twice_if_odd, (p); ld.param.b32 %r1, [r]; }
        st.global.u32 [%own], %r1;"""
    assert machine.run(body, threads=8, functions=function).tolist() == [0, 2, 2, 6, 4, 10, 0, 0]


def test_one_generic_access_may_reach_several_spaces(machine):
    body = """mad.wide.u32 %d1, %t, 4, buffer; cvta.shared.u64 %d1, %d1; setp.lt.u32 %p1, %t, 2;
        selp.b64 %d1, %d1, %own, %p1; st.u32 [%d1], %t; ld.u32 %r1, [%d1];
        add.u32 %r1, %r1, 10; @%p1 st.global.u32 [%own], %r1;"""
    assert machine.run(body, threads=4).tolist() == [10, 11, 2, 3]


def test_atomics_on_one_word_each_see_the_one_before(machine):
    body = "and.b32 %r1, %t, 1; mad.wide.u32 %d1, %r1, 4, %b; atom.global.inc.u32 %r2, [%d1], 2;"
    result = machine.run(body + "st.global.u32 [%own], %r2;", None, np.zeros(2, "u4"), threads=10)
    assert result.tolist() == [0, 0, 1, 1, 2, 2, 0, 0, 1, 1]


def test_a_thread_that_spins_on_a_flag_lets_the_others_run(machine):
    body = """setp.ne.u32 %p1, %t, 0; @%p1 bra others;
        spin: ld.volatile.global.u32 %r1, [%a+4]; setp.eq.u32 %p2, %r1, 0; @%p2 bra spin;
        others: st.global.u32 [%own], 1;"""
    assert machine.run(body).all()


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("shfl.sync.up.b32 %r1, %t, 3, 0, -1;", lambda t: t - 3 * (t % 32 >= 3)),
        ("shfl.sync.down.b32 %r1, %t, 2, 0x181F, -1;", lambda t: t + 2 * (t % 8 < 6)),
        ("shfl.sync.idx.b32 %r1, %t, 5, 0x101F, -1;", lambda t: t // 16 * 16 + 5),
        ("redux.sync.add.u32 %r1, %t, -1;", lambda t: 496 + t // 32 * 1024),
        ("shr.u32 %r2, %t, 4; match.any.sync.b32 %r1, %r2, -1;", lambda t: 0xFFFF << (t & 16)),
        ("setp.lt.u32 %p1, %t, 35; vote.sync.ballot.b32 %r1, !%p1, 0xFF;", lambda t: t // 32 * 248),
        ("setp.lt.u32 %p1, %t, 35; bar.red.popc.u32 %r1, 0, %p1;", lambda t: 35 + 0 * t),
        ("elect.sync _|%p1, -1; selp.u32 %r1, 1, 0, %p1;", lambda t: t % 32 == 0),
    ],
)
def test_warps_exchange_values(machine, body, expected):
    result = machine.run(body + "st.global.u32 [%own], %r1;", threads=64)
    np.testing.assert_array_equal(result, expected(np.arange(64)))


@pytest.mark.parametrize(
    ("stride", "load", "conflicts"),
    [
        (4, "ld.shared.u32 %r2", 0),
        (0, "ld.shared.u32 %r2", 0),
        (1, "ld.shared.u8 %r2", 0),
        (8, "ld.shared.u32 %r2", 1),
        (128, "ld.shared.u32 %r2", 31),
        (16, "ld.shared.v4.u32 {%r2,%r3,%r4,%r5}", 0),
        (128, "ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%r2,%r3,%r4,%r5}", 28),
        (80, "ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%r2,%r3,%r4,%r5}", 0),
    ],
)
def test_bank_conflicts_are_the_extra_passes(machine, stride, load, conflicts):
    machine.run(f"mad.lo.u32 %r1, %t, {stride}, %s; {load}, [%r1];")
    assert machine.counters.bank_conflicts == conflicts


def test_an_instruction_counts_once_for_each_warp_that_runs_it(machine):
    body = "setp.ge.u32 %p1, %t, 33; @%p1 ret; neg.s32 %r1, %t;"
    machine.run(body, threads=128, grid=(3, 1, 1))
    assert machine.counters.by_opcode["setp.ge.u32"] == 12
    assert machine.counters.by_opcode["neg.s32"] == 6
