"""Times are filed under what made them, and results of release 0.1 answer as they did."""

import attrs
import pytest

from rudatune import LocalTuner, Tunable, TunableSet
from rudatune.devices import _devices, cpu
from rudatune.store.files import FileStore

SET = TunableSet(lambda x: 0).with_(Tunable("a", len)).with_(Tunable("b", len))
LIMITS = [
    {"NUMBA_CPU_FEATURES": "+avx,+avx2,+fma"},
    {"NUMBA_CPU_NAME": "generic"},
    {"ONEDNN_MAX_CPU_ISA": "AVX2"},
    {"NUMBA_DISABLE_JIT": "1"},
]


@pytest.fixture
def process(monkeypatch):
    """`process(**variables)` is a new tuner on an AVX-512 host, as in such a process."""
    monkeypatch.delenv("_RUDATUNE_EMULATOR", raising=False)
    monkeypatch.setattr(cpu, "_vector_extension", lambda machine: "avx512")

    def start(variables=(), **settings):
        with monkeypatch.context() as patch:
            for name in [*cpu._AVX2_LIMITS, *(name for each in LIMITS for name in each)]:
                patch.delenv(name, raising=False)
            for name, value in dict(variables).items():
                patch.setenv(name, value)
            monkeypatch.setitem(_devices, "cpu", cpu.open_cpu())
        return LocalTuner("lib", **settings)

    return start


@pytest.fixture
def torch():
    torch = pytest.importorskip("torch")
    before = torch.get_num_threads()
    yield torch
    torch.set_num_threads(before)


def winner(tuner, x=""):
    decision = tuner.lookup("cpu", SET, (x,))
    return decision and decision.winner


def make_old(cache_dir):
    store = FileStore(cache_dir)
    for record in list(store.records()):
        store.save(attrs.evolve(record, exact_hardware=False))


@pytest.mark.parametrize("limit", LIMITS, ids=lambda limit: next(iter(limit)))
def test_a_limited_process_decides_nothing_for_an_ordinary_one(process, limit, tmp_path):
    limited = process(limit)
    limited.pin("cpu", SET, ("",), "b")
    limited.export(tmp_path / "tuned.json")
    assert winner(process(limit)) == "b"
    assert winner(process(shipped=tmp_path / "tuned.json")) is None


@pytest.mark.parametrize("limit", LIMITS, ids=lambda limit: next(iter(limit)))
def test_only_a_run_without_the_jit_follows_an_ordinary_one(process, limit, cache_dir):
    process().pin("cpu", SET, ("",), "b")
    assert winner(process(limit)) == ("b" if "NUMBA_DISABLE_JIT" in limit else None)
    make_old(cache_dir)
    assert winner(process(limit)) == "b"
    process(limit).clear(device="cpu")
    assert winner(process(limit)) is None


def test_times_under_the_emulator_are_not_the_hosts(process, monkeypatch):
    monkeypatch.setenv("_RUDATUNE_EMULATOR", "h100")
    process().pin("cpu", SET, ("",), "b")
    assert winner(process()) == "b"
    monkeypatch.delenv("_RUDATUNE_EMULATOR")
    assert winner(process()) is None


def test_calls_on_tensors_are_filed_under_pytorchs_thread_count(torch):
    tuner, x = LocalTuner("lib"), [torch.ones(2)]
    for count, name in (1, "a"), (2, "b"):
        torch.set_num_threads(count)
        assert winner(tuner, x) is None
        tuner.pin("cpu", SET, (x,), name)
    torch.set_num_threads(1)
    assert winner(tuner, x) == "a"
    tuner.clear(device="cpu")
    assert winner(tuner, x) is None


def test_other_calls_and_results_of_release_0_1_take_no_notice_of_it(torch, cache_dir):
    LocalTuner("lib").pin("cpu", SET, ("",), "b")
    torch.set_num_threads(37)
    assert winner(LocalTuner("lib")) == "b"
    assert winner(LocalTuner("lib"), torch.ones(2)) is None
    make_old(cache_dir)
    assert winner(LocalTuner("lib"), torch.ones(2)) == "b"


def test_a_compiled_call_finds_the_result_of_that_thread_count(torch):
    torch.set_num_threads(3)
    tuner, x = LocalTuner("lib"), torch.ones(2)
    tunables = TunableSet(lambda x: 0).with_(Tunable("a", lambda x: x + 1))
    tunables = tunables.with_(Tunable("b", lambda x: x + 2))
    tuner.pin("cpu", tunables, (x,), "b")
    run = torch.compile(
        lambda x: tuner.execute("cpu", tunables, (x,)), backend="eager", fullgraph=True
    )
    assert run(x).tolist() == [3, 3]
