"""What a warp-specialised kernel needs: proxy fences, `setmaxnreg`, prefetches and cache hints."""

import numpy as np
import pytest

from rudatune.emulator.reports import KernelFault

FENCE = "fence.proxy.async.shared::cta;"
# Every thread writes 16 bytes of ones in float16. The first warpgroup then multiplies a 64x16
# tile of them by an 8x16 one, and keeps one sum. The descriptor's strides are 128 and 256 bytes.
MULTIPLY = """mad.lo.u32 %r1, %t, 16, %s; mov.b32 %r2, 0x3C003C00;
    st.shared.v4.b32 [%r1], {{%r2,%r2,%r2,%r2}};
    {between}
    setp.ge.u32 %p1, %t, 128; @%p1 ret;
    shr.u32 %r3, %s, 4; cvt.u64.u32 %d1, %r3; or.b64 %d1, %d1, 0x1000080000;
    wgmma.fence.sync.aligned;
    wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16 {{%r4,%r5,%r6,%r7}}, %d1, %d1, 0, 1, 1, 0, 0;
    wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;
    st.global.b32 [%own], %r4;"""
BULK_COPY = """setp.eq.u32 %p1, %t, 0; @%p1 mbarrier.init.shared.b64 [%s+1024], 1;
    mad.lo.u32 %r1, %t, 4, %s; {before} bar.sync 0;
    @%p1 mbarrier.arrive.expect_tx.shared.b64 _, [%s+1024], 128;
    @%p1 cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes{hint}
        [%s], [%b], 128, [%s+1024]{policy};
    mbarrier.try_wait.parity.shared.b64 %p3, [%s+1024], 0;
    ld.shared.u32 %r3, [%r1]; st.global.u32 [%own], %r3;"""
# The first warpgroup takes registers, and the second releases them.
REALLOCATE = """setp.ge.u32 %p1, %t, 128; @%p1 bra producer;
    setmaxnreg.inc.sync.aligned.u32 {more}; st.global.u32 [%own], 1; ret;
    producer: setmaxnreg.dec.sync.aligned.u32 {fewer};"""
WORDS = np.arange(32, dtype=np.uint32)


def fault_of(machine, body, *arrays, **options):
    with pytest.raises(KernelFault) as caught:
        machine.run(body, *arrays, **options)
    return caught.value.fault


@pytest.mark.parametrize("threads", [128, 160], ids=["a warpgroup", "and a lone warp"])
@pytest.mark.parametrize(
    "between", [f"{FENCE} bar.sync 0;", f"bar.sync 0; {FENCE}", "fence.proxy.async; bar.sync 0;"]
)
def test_wgmma_sees_writes_that_were_fenced_before_or_after_the_barrier(machine, between, threads):
    result = machine.run(MULTIPLY.format(between=between), threads=threads, grid=(2, 1, 1))
    np.testing.assert_array_equal(result[:128].view(np.float32), 16)


@pytest.mark.parametrize(
    "between",
    [
        "bar.sync 0;",
        "fence.acq_rel.cta; bar.sync 0;",
        "fence.proxy.async.global; bar.sync 0;",
        f"setp.lt.u32 %p2, %t, 32; @%p2 {FENCE} bar.sync 0;",
        f"{FENCE} st.shared.b32 [%r1], 0; bar.sync 0;",
    ],
    ids=["none", "another fence", "another space", "one warp only", "too early"],
)
def test_wgmma_after_writes_with_no_proxy_fence_is_reported(machine, between):
    fault = fault_of(machine, MULTIPLY.format(between=between), threads=128)
    assert fault.kind == "missing fence"
    assert fault.instruction.startswith("wgmma.mma_async")
    assert "fence.proxy.async" in fault.detail


def test_a_bulk_copy_needs_a_fence_after_writes_but_not_after_reads(machine):
    def copy(before):
        return BULK_COPY.format(before=before, hint="", policy=""), None, WORDS

    assert fault_of(machine, *copy("st.shared.u32 [%r1], 7;")).kind == "missing fence"
    for before in (f"st.shared.u32 [%r1], 7; {FENCE}", "ld.shared.u32 %r2, [%r1];"):
        np.testing.assert_array_equal(machine.run(*copy(before)), WORDS)


def test_wgmma_in_part_of_a_warpgroup_is_illegal(machine):
    body = MULTIPLY.format(between=f"{FENCE} bar.sync 0;")
    assert "whole warpgroup" in fault_of(machine, body, threads=96).detail


def test_a_warpgroup_gets_only_the_registers_that_another_releases(machine):
    options = {"threads": 256, "registers": 128, "grid": (2, 1, 1)}
    assert machine.run(REALLOCATE.format(more=216, fewer=40), **options).sum() == 128
    assert fault_of(machine, REALLOCATE.format(more=224, fewer=40), **options).kind == "deadlock"


@pytest.mark.parametrize(
    ("more", "fewer", "kind"),
    [
        (120, 40, "illegal instruction"),
        (128, 136, "illegal instruction"),
        (130, 40, "unsupported"),
        (128, 16, "unsupported"),
    ],
)
def test_a_bad_register_count_is_reported(machine, more, fewer, kind):
    body = REALLOCATE.format(more=more, fewer=fewer)
    assert fault_of(machine, body, threads=256, registers=128).kind == kind


@pytest.mark.parametrize(
    "body",
    [
        "prefetch.tensormap [%b]; ld.global.u32 %r3, [%d2];",
        "prefetch.param.tensormap [a]; ld.global.u32 %r3, [%d2];",
        "prefetch.global.L2::evict_last [%d2+4096]; ld.global.u32 %r3, [%d2];",
        "cp.async.bulk.prefetch.L2.global.L2::cache_hint [%b], 16, %d1; ld.global.u32 %r3, [%d2];",
        "cp.async.bulk.prefetch.tensor.2d.L2.global.tile [%b, {0, 0}]; ld.global.u32 %r3, [%d2];",
        "ld.global.L1::evict_unchanged.L2::cache_hint.L2::128B.u32 %r3, [%d2], %d1;",
        "st.global.L2::cache_hint.u32 [%own], %t, %d1; ld.global.u32 %r3, [%own];",
        "atom.global.add.L2::cache_hint.u32 %r3, [%d2], 5, %d1;",
        """mad.lo.u32 %r1, %t, 4, %s; cp.async.ca.shared.global.L2::cache_hint [%r1], [%d2], 4, %d1;
           cp.async.wait_all; ld.shared.u32 %r3, [%r1];""",
        BULK_COPY.format(before="", hint=".L2::cache_hint", policy=", %d1"),
    ],
)
def test_prefetches_and_cache_hints_change_no_result(machine, body):
    start = "createpolicy.fractional.L2::evict_first.b64 %d1, 0.5; mad.wide.u32 %d2, %t, 4, %b;"
    result = machine.run(f"{start} {body} st.global.u32 [%own], %r3;", None, WORDS)
    np.testing.assert_array_equal(result, WORDS)
