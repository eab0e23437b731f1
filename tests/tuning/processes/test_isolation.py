"""`isolate` on the CPU."""

import ctypes
import importlib.util
import os
import sys
import threading
import time
import zipfile

import numpy as np
import pytest

from rudatune import Space, TunableSet, TuningError, Unsupported, configure
from rudatune.tuning.processes import isolation
from rudatune.tuning.processes.array_pickle import ArrayPickle
from tests.scripted import Lab, double, fail, one_key, ramp, refuse, statuses, trial_of


def segfault(x):
    ctypes.string_at(0)


def hang(x):
    time.sleep(1000)


def write_past_the_end(x):
    ctypes.memset(x.ctypes.data + x.nbytes, 0, 4)


def test_a_crash_a_hang_and_an_exit_are_failures_and_the_caller_gets_its_answer(warned):
    lab = Lab(isolate=2)
    tunables = lab.set_of(
        slow=3,
        crash=(1, segfault),
        hang=(1, hang),
        leave=(1, lambda x: os._exit(3)),
        stray=(1, write_past_the_end),
        fast=2,
    )
    assert lab.execute(tunables).tolist() == double(ramp()).tolist()
    assert set(lab.calls) == {"slow", "fast"}
    decision = lab.lookup(tunables)
    assert [t.status for t in decision.trials] == ["ok", *["failed"] * 3, "wrong", "ok"]
    assert "SIGSEGV" in trial_of(decision, "crash").reason
    assert "time limit of 2 s" in trial_of(decision, "hang").reason
    assert "status 3" in trial_of(decision, "leave").reason
    assert len(warned()) == 4


def test_a_shipped_file_in_a_zip_does_not_keep_a_child_from_starting(tmp_path, warned):
    with zipfile.ZipFile(tmp_path / "package.zip", "w") as archive:
        archive.writestr("tuned.json", '{"format": 1, "decisions": []}')
    lab = Lab(isolate=True)
    with (
        zipfile.ZipFile(archive.filename) as package,
        configure(shipped=zipfile.Path(package, "tuned.json")),
    ):
        assert lab.tune(lab.set_of(slow=3, fast=2)).winner == "fast"
    assert not warned()


def test_isolation_changes_no_ordinary_verdict():
    lab = Lab(isolate=True)
    tunables = lab.set_of(a=3, b=(1, refuse), c=(1, fail), d=(1, np.negative), e=2)
    decision = lab.tune(tunables)
    assert [t.status for t in decision.trials] == ["ok", "unsupported", "failed", "wrong", "ok"]
    assert decision.winner == "e"


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_what_cannot_be_pickled_is_isolated_in_a_fork(monkeypatch):
    monkeypatch.setattr(isolation, "LIMIT_SECONDS", 1.0)
    lab = Lab(isolate=True)
    tunables = lab.set_of(
        good=(2, lambda x, lock: x * 2),
        crash=(1, lambda x, lock: segfault(x)),
        hang=(1, lambda x, lock: hang(x)),
    )
    decision = lab.tune(tunables, ramp(), threading.Lock())
    assert statuses(decision) == {"good": "ok", "crash": "failed", "hang": "failed"}
    assert "SIGSEGV" in trial_of(decision, "crash").reason


def test_a_reference_that_crashes_is_replaced_and_never_answers():
    def make(n):
        def picky(x):
            if len(x) < 8:
                raise Unsupported("too short")
            return x * 2

        return picky if n else segfault

    lab = Lab(isolate=True)
    tunables = TunableSet(one_key).with_space("k", Space({"n": [0, 1]}), make)
    assert lab.tune(tunables).winner == "k[n=1]"
    with pytest.raises(TuningError, match="too short"):
        lab.execute(tunables, ramp(4))


def test_a_module_that_a_child_could_not_import_travels_whole(tmp_path, monkeypatch):
    path = tmp_path / "plug_in.py"
    path.write_text("import os\ndef leave(x):\n    os._exit(7)\n")
    spec = importlib.util.spec_from_file_location("plug_in", path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    monkeypatch.setitem(sys.modules, "plug_in", module)
    monkeypatch.delattr(os, "fork", raising=False)
    lab = Lab(isolate=True)
    assert "status 7" in lab.tune(lab.set_of(a=2, b=(1, module.leave))).trials[1].reason


def test_a_parcel_keeps_strides_alignment_and_overlap():
    base = ramp(64)
    sent = {"a": base[1:33].reshape(4, 8).T, "b": base[::-2], "none": base[:0], "n": 5}
    sent["b"].flags.writeable = False
    got = ArrayPickle.of(sent, None).open()
    for name in ("a", "b", "none"):
        np.testing.assert_array_equal(got[name], sent[name])
        assert got[name].strides == sent[name].strides
        assert got[name].flags.writeable == sent[name].flags.writeable
    assert got["a"].ctypes.data % 4096 == sent["a"].ctypes.data % 4096
    got["a"][0, 0] = -1
    assert (got["b"][-1], base[1], got["n"]) == (-1, 2, 5)


def test_a_parcel_swaps_the_callers_stream_for_the_default_one():
    assert ArrayPickle.of((0x7F00_0000, 3), 0x7F00_0000).open() == (0, 3)


FORKED = """
    import threading
    from rudatune import LocalTuner, Tunable, TunableSet

    tunables = TunableSet(lambda x, lock: 0)  # the lock cannot be pickled, so the child is a fork
    for name, fn in ("mul", lambda x, lock: x * 2), ("add", lambda x, lock: x + x):
        tunables = tunables.with_(Tunable(name, fn))
    decision = LocalTuner("t", isolate=60).tune("cpu", tunables, (x, threading.Lock()))
    print(*(trial.status for trial in decision.trials))
"""


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_fork_works_after_pytorch_has_used_its_threads(scripts):
    pytest.importorskip("torch")
    start = "    import torch; torch.set_num_threads(2); x = torch.ones(1 << 20).exp()"
    assert scripts.run(start + FORKED) == "ok ok"


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_fork_works_with_over_1024_open_files(scripts):
    start = """
    import os, resource
    limit = resource.RLIMIT_NOFILE
    resource.setrlimit(limit, (2048, resource.getrlimit(limit)[1]))
    x = len([os.open(os.devnull, os.O_RDONLY) for _ in range(1100)])"""
    assert scripts.run(start + FORKED) == "ok ok"
