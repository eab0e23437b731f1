"""`cold_cache` on the host."""

import tracemalloc

import numpy as np

from rudatune import TunableSet
from rudatune.tuning.trial import rotation
from rudatune.tuning.trial.copies import TrialCopies
from rudatune.tuning.trial.rotation import Rotation
from tests.scripted import Lab, one_key, ramp

MB = 1 << 20


def addresses_seen(**settings):
    lab, seen = Lab(store="memory", **settings), []

    def note(x):
        seen.append(x.ctypes.data)
        return x.sum()

    lab.tune(lab.set_of(TunableSet(one_key, read_only=[0]), a=(1, note), b=(1, note)))
    return seen


def test_the_cpu_times_warm_unless_asked():
    assert len(set(addresses_seen())) == 1


def test_each_cold_sample_gets_another_copy_even_of_a_read_only_input():
    seen = addresses_seen(cold_cache=True)
    assert len(set(seen)) == len(seen) - 1  # the two checks share the caller's


def test_the_copies_outgrow_the_cache_and_are_reset_before_they_come_round():
    main = TrialCopies((ramp(MB // 4),), (), None)
    main.fresh()[0][0] = 0
    main.note_writes()
    ring, addresses = Rotation(main, 4 * MB, None), []
    for _ in range(20):
        (x,) = ring.again()
        assert x[0] == 1
        x[0] = 0
        addresses.append(x.ctypes.data)
    assert len(set(addresses[:8])) == len(set(addresses)) == 8


def test_a_huge_cache_is_outgrown_only_up_to_the_memory_limit(monkeypatch):
    monkeypatch.setattr(rotation, "MEMORY_LIMIT_BYTES", 8 * MB)
    for size in (64, MB, 5 * MB, 20 * MB):
        main = TrialCopies((np.ones(size, np.uint8),), (), None)
        main.fresh()
        tracemalloc.start()
        try:
            assert Rotation(main, 1 << 40, None).again()[0].all()
            assert 7 * MB < tracemalloc.get_traced_memory()[1] < 10 * MB
        finally:
            tracemalloc.stop()


def test_a_cold_tuning_leaves_the_callers_array_alone():
    def add_one(x):
        assert x[0] == 1
        x += 1

    lab, x = Lab(cold_cache=True), ramp()
    lab.execute(lab.set_of(a=(2, add_one), b=(1, add_one)), x)
    assert x.tolist() == (ramp() + 1).tolist()
    assert lab.calls[-1] == "b"
