"""Each kind of kernel fault, planted in a few lines of PTX, beside the code that mends it."""

import numpy as np
import pytest

from rudatune.emulator.reports import KernelFault

# %r1 is the thread's word of shared memory, and %r2 that of a thread in the other warp.
WORDS = "mad.lo.u32 %r1, %t, 4, %s; xor.b32 %r2, %r1, 128;\n"
OUTPUT = "st.global.u32 [%own], %r3;"


def fault_of(machine, body, *arrays, **options):
    with pytest.raises(KernelFault) as caught:
        machine.run(body, *arrays, **options)
    return caught.value.fault


def test_a_report_gives_the_line_the_block_and_the_thread(machine):
    body = """mov.u32 %r1, %ctaid.x; mad.wide.u32 %d1, %r1, 128, %own;
        st.global.u32 [%d1], %t;"""
    fault = fault_of(machine, body, np.zeros(71, np.uint32), grid=(3, 1, 1))
    assert (fault.kind, fault.block, fault.thread) == ("out of bounds", (2, 0, 0), (7, 0, 0))
    assert machine.text.splitlines()[fault.line - 1].strip() == "st.global.u32 [%d1], %t;"
    assert "offset 284 of an allocation of 284 bytes" in str(fault)


@pytest.mark.parametrize(
    ("location", "source"),
    [
        (".loc 2 7 1", ("/données/a b.py", 7)),
        (".loc 1 9 3, function_name $name, inlined_at 2 7 1", ("inner.py", 9)),
        (".loc 2 0 1", (None, None)),
        ("", (None, None)),
    ],
)
def test_a_report_gives_the_source_line_where_the_ptx_has_one(machine, location, source):
    files = '.file 1 "inner.py"\n.file 2 "/donn\\303\\251es/a b.py"\n'
    earlier = files + ".func earlier() {\n.loc 1 3 1\nret; }"
    fault = fault_of(machine, f"{location}\ntrap;\n.loc 1 50 1\n", functions=earlier)
    assert (fault.source_file, fault.source_line) == source


@pytest.mark.parametrize(
    ("body", "kind", "words"),
    [
        ("ld.global.u32 %r1, [%own+-4];", "out of bounds", "offset -4"),
        ("ld.u32 %r1, [%b];", "out of bounds", "in no allocation"),
        ("st.shared.u32 [%s+4096], %t;", "out of bounds", "offset 4096 of 4096"),
        ("ld.shared.u32 %r1, [%s+-4];", "out of bounds", "offset -4"),
        (".local .b32 x[2]; st.local.u32 [x+8], %t;", "out of bounds", "local"),
        ("atom.global.add.u32 %r1, [%a+128], 1;", "out of bounds", "offset 128"),
        ("cp.async.ca.shared.global [%s], [%a+128], 4;", "out of bounds", "offset 128"),
        ("ld.global.u32 %r1, [%a+2];", "misaligned", "multiple of 4"),
        ("ld.global.v4.u32 {%r1,%r2,%r3,%r4}, [%a+8];", "misaligned", "multiple of 16"),
        ("ldmatrix.sync.aligned.m8n8.x1.shared.b16 {%r1}, [%s+8];", "misaligned", "16"),
        (
            "wmma.load.c.sync.aligned.row.m16n16k16.shared.f16 {%r1,%r2,%r3,%r4}, [%s], 20;",
            "misaligned",
            "stride",
        ),
        ("setp.eq.u32 %p1, %t, 3; @%p1 trap;", "trap", "thread (3, 0, 0)"),
        ("mbarrier.arrive.shared.b64 %d1, [%s];", "illegal instruction", "not initialised"),
        (
            "mbarrier.init.shared.b64 [%s], 8; mbarrier.arrive.shared.b64 %d1, [%s];",
            "illegal instruction",
            "32 arrivals",
        ),
    ],
)
def test_a_bad_access_is_reported(machine, body, kind, words):
    fault = fault_of(machine, body)
    assert fault.kind == kind
    assert words in str(fault)


def test_freed_memory_is_out_of_bounds(machine):
    address, _ = machine.upload(np.zeros(32, np.uint32))
    machine.memory.free(address)
    assert fault_of(machine, f"ld.global.u32 %r1, [{address}];").kind == "out of bounds"


def test_the_memory_of_another_device_is_out_of_bounds(machine):
    fault = fault_of(machine, "st.global.u32 [%own], %t;", devices=frozenset({1}))
    assert "device 0" in fault.detail


@pytest.mark.parametrize(
    "body",
    [
        "st.shared.u32 [%r1], %t; SYNC ld.shared.u32 %r3, [%r2];",
        "ld.shared.u32 %r3, [%r2]; SYNC st.shared.u32 [%r1], %t;",
        "st.shared.u32 [%r1], %t; SYNC st.shared.u32 [%r2], %t;",
        "st.shared.u8 [%r1+1], %t; SYNC ld.shared.u32 %r3, [%r2];",
        "st.shared.u32 [%r1], %t; SYNC atom.shared.add.u32 %r3, [%r2], 1;",
        "ld.shared.u32 %r3, [%r2]; SYNC cp.async.ca.shared.global [%r1], [%own], 4;",
        """cp.async.ca.shared.global [%r1], [%own], 4; cp.async.wait_all;
           SYNC ld.shared.u32 %r3, [%r2];""",
    ],
)
def test_warps_race_unless_a_block_barrier_parts_them(machine, body):
    machine.run(WORDS + body.replace("SYNC", "bar.sync 0;"), threads=64)
    for too_weak in ("", "bar.warp.sync -1;", "membar.cta;"):
        assert fault_of(machine, WORDS + body.replace("SYNC", too_weak), threads=64).kind == "race"


def test_lanes_of_one_warp_race_unless_a_warp_barrier_parts_them(machine):
    body = WORDS + "st.shared.u32 [%r1], %t; xor.b32 %r2, %r1, 4; SYNC ld.shared.u32 %r3, [%r2];"
    assert "thread 1 wrote" in fault_of(machine, body.replace("SYNC", "")).detail
    result = machine.run(body.replace("SYNC", "bar.warp.sync -1;") + OUTPUT)
    np.testing.assert_array_equal(result, np.arange(32) ^ 1)


def test_threads_may_write_one_word_only_if_they_agree(machine):
    machine.run("st.shared.u32 [%s], 7; st.shared.u32 [%s], 7;", threads=64)
    assert fault_of(machine, "st.shared.u32 [%s], %t;").kind == "race"


def test_neighbouring_bytes_do_not_race(machine):
    machine.run("add.u32 %r1, %s, %t; st.shared.u8 [%r1], %t; ld.shared.u8 %r2, [%r1];", threads=64)


def test_race_checking_can_be_turned_off(machine):
    body = WORDS + "st.shared.u32 [%r1], %t; ld.shared.u32 %r3, [%r2];" + OUTPUT
    result = machine.run(body, threads=64, check_races=False)
    np.testing.assert_array_equal(result, np.arange(64) ^ 32)


def test_a_named_barrier_orders_only_the_warps_that_meet_at_it(machine):
    body = """st.shared.u32 [%r1], %t; shr.u32 %r4, %t, 6; add.u32 %r4, %r4, 1; bar.sync %r4, 64;
        xor.b32 %r2, %r1, DISTANCE; ld.shared.u32 %r3, [%r2];"""
    machine.run(WORDS + body.replace("DISTANCE", "128"), threads=128)
    assert fault_of(machine, WORDS + body.replace("DISTANCE", "256"), threads=128).kind == "race"


@pytest.mark.parametrize(
    ("signal", "wait"),
    [
        ("bar.arrive 1, 64;", "bar.sync 1, 64;"),
        (
            "mbarrier.arrive.shared.b64 _, [%s+1024];",
            "mbarrier.try_wait.parity.shared.b64 %p3, [%s+1024], 0;",
        ),
        (
            "mbarrier.arrive.shared.b64 _, [%s+1024];",
            "poll: mbarrier.test_wait.parity.shared.b64 %p3, [%s+1024], 0; @!%p3 bra poll;",
        ),
    ],
)
def test_a_consumer_must_wait_for_its_producer(machine, signal, wait):
    body = f"""{WORDS} setp.eq.u32 %p1, %t, 0; @%p1 mbarrier.init.shared.b64 [%s+1024], 32;
        bar.sync 0; setp.ge.u32 %p2, %t, 32; @%p2 bra producer;
        WAIT ld.shared.u32 %r3, [%r2]; {OUTPUT} ret;
        producer: st.shared.u32 [%r1], %t; {signal}"""
    result = machine.run(body.replace("WAIT", wait), threads=64)
    np.testing.assert_array_equal(result[:32], np.arange(32, 64))
    assert fault_of(machine, body.replace("WAIT", ""), threads=64).kind == "race"


def test_a_copy_is_in_flight_until_its_own_group_is_awaited(machine):
    body = f"""{WORDS} cp.async.ca.shared.global [%r1], [%own], 4; cp.async.commit_group;
        cp.async.ca.shared.global [%r2], [%own], 4; cp.async.commit_group;
        cp.async.wait_group 1; ld.shared.u32 %r3, [WORD]; add.u32 %r3, %r3, 1; {OUTPUT}"""
    values = np.arange(32, dtype=np.uint32)
    np.testing.assert_array_equal(machine.run(body.replace("WORD", "%r1"), values), values + 1)
    assert fault_of(machine, body.replace("WORD", "%r2"), values).kind == "missing wait"
    unchecked = machine.run(body.replace("WORD", "%r2"), values, check_races=False)
    assert not unchecked.any()  # it read poison, all ones


def test_a_warp_that_did_not_wait_cannot_use_a_bulk_copy(machine):
    body = f"""{WORDS} setp.eq.u32 %p1, %t, 0; @%p1 mbarrier.init.shared.b64 [%s+1024], 1;
        bar.sync 0; @%p1 mbarrier.arrive.expect_tx.shared.b64 _, [%s+1024], 256;
        @%p1 cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes
            [%s], [%b], 256, [%s+1024];
        setp.lt.u32 %p2, %t, WAITERS;
        @%p2 mbarrier.try_wait.parity.shared.b64 %p3, [%s+1024], 0;
        ld.shared.u32 %r3, [%r1]; {OUTPUT}"""
    values = np.arange(64, dtype=np.uint32)
    result = machine.run(body.replace("WAITERS", "64"), None, values, threads=64)
    np.testing.assert_array_equal(result, values)
    fault = fault_of(machine, body.replace("WAITERS", "32"), None, values, threads=64)
    assert (fault.kind, fault.thread) == ("missing wait", (32, 0, 0))


@pytest.mark.parametrize(
    "body",
    [
        "shr.u32 %r1, %t, 5; bar.sync %r1;",
        "bar.sync 1, 96;",
        "setp.lt.u32 %p1, %t, 16; @%p1 bra low; bar.sync 0; ret; low: bar.warp.sync -1;",
        """setp.lt.u32 %p1, %t, 16; @%p1 bra low; bar.sync 0; ret;
           low: shfl.sync.bfly.b32 %r1, %t, 1, 31, -1;""",
        """mbarrier.init.shared.b64 [%s], 65; bar.sync 0; mbarrier.arrive.shared.b64 _, [%s];
           mbarrier.try_wait.parity.shared.b64 %p1, [%s], 0;""",
    ],
)
def test_a_wait_that_cannot_end_is_a_deadlock(machine, body):
    assert fault_of(machine, body, threads=64).kind == "deadlock"


def test_threads_that_have_exited_do_not_hold_up_a_barrier(machine):
    body = "setp.ge.u32 %p1, %t, 40; @%p1 ret; bar.sync 0; st.global.u32 [%own], 1;"
    assert machine.run(body, threads=96).sum() == 40


def test_an_endless_loop_times_out(machine):
    assert fault_of(machine, "again: bra again;", step_limit=1000).kind == "timeout"


@pytest.mark.parametrize(
    ("body", "arch", "words"),
    [
        ("dp4a.u32.u32 %r1, %r1, %r1, %r1;", "sm_90", "`dp4a` is not modelled"),
        ("add.sat.s32 %r1, %r1, 1;", "sm_90", "with .sat"),
        ("prmt.b32.f4e %r1, %r1, %r1, 0;", "sm_90", "with .f4e"),
        ("mov.u32 %r1, %clusterid.x;", "sm_90", "%clusterid.x"),
        ("min.f32 %r1, %r1, %r1, %r1;", "sm_90", "4 operands"),
        ("call.uni missing, ();", "sm_90", "`missing`"),
        ("cp.async.commit_group;", "sm_75", "needs sm_80"),
        ("mbarrier.arrive.expect_tx.shared.b64 _, [%s], 16;", "sm_80", "needs sm_90"),
    ],
)
def test_a_form_that_is_not_modelled_is_refused_even_if_never_reached(machine, body, arch, words):
    fault = fault_of(machine, "ret;\n" + body, arch=arch)
    assert fault.kind == "unsupported"
    assert words in fault.detail
    assert fault.instruction == body.rstrip(";")


TWO_ARRAYS = """.shared .align 4 .b8 first[128]; .shared .align 4 .b8 second[128];
mov.u32 %r1, first; mov.u32 %r2, second; mad.lo.u32 %r1, %t, 4, %r1; mad.lo.u32 %r2, %t, 4, %r2;
"""


@pytest.mark.parametrize(
    ("access", "offset"),
    [
        ("st.shared.u32 [%r1+4], %t;", 128),
        ("ld.shared.u32 %r3, [%r2+-4];", -4),
        ("atom.shared.add.u32 %r3, [%r2+128], 1;", 128),  # where the dynamic memory begins
        ("cvt.u64.u32 %d1, %r1; cvta.shared.u64 %d1, %d1; st.u32 [%d1+128], %t;", 128),
    ],
)
def test_an_access_that_leaves_its_shared_array_for_another_is_out_of_bounds(
    machine, access, offset
):
    fault = fault_of(machine, TWO_ARRAYS + access)
    assert fault.kind == "out of bounds"
    assert f"offset {offset} of an array of 128 bytes" in fault.detail


def test_each_thread_may_choose_its_own_shared_array(machine):
    body = f"""{TWO_ARRAYS} st.shared.u32 [%r1], 1; st.shared.u32 [%r2], 2;
        setp.lt.u32 %p1, %t, 8; selp.u32 %r4, %r1, %r2, %p1; ld.shared.u32 %r3, [%r4]; {OUTPUT}"""
    assert machine.run(body).tolist() == [1] * 8 + [2] * 24
