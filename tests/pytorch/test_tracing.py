"""Under a tracer a cold key never crashes, and nothing false is stored."""

import dataclasses
from typing import NamedTuple

import pytest

from rudatune import LocalTuner, NotTuned, Space, Tunable, TunableSet, anchor, get_device
from tests.scripted import stored_files

torch = pytest.importorskip("torch")


class NamedKey(NamedTuple):
    size: int
    dtype: object


@dataclasses.dataclass(frozen=True)
class DataKey:
    size: int


KEYS = {
    "anchored": lambda x: (anchor(x.shape[-1]), x.dtype),
    "shape": lambda x: x.shape,
    "named tuple": lambda x: NamedKey(anchor(x.shape[-1]), x.dtype),
    "dataclass": lambda x: DataKey(anchor(x.shape[-1])),
}
DEVICES = {
    "anchored": lambda x: "cpu",
    "shape": lambda x: x.device,
    "named tuple": get_device,
    "dataclass": lambda x: "cpu",
}


class Model(torch.nn.Module):
    """The candidates differ by a little, so that the result tells which one ran."""

    def __init__(self, key="anchored", **settings):
        super().__init__()
        self.device_of = DEVICES[key]
        self.tuner = LocalTuner("traced", **settings)
        self.tunables = (
            TunableSet(KEYS[key], tolerance=0.1)
            .with_(Tunable("reference", lambda x: x * 100))
            .with_space("k", Space({"n": [101, 102]}), lambda n: lambda x: x * n)
        )

    def forward(self, x):
        return self.tuner.execute(self.device_of(x), self.tunables, (x + 0,)) + 0


def compiled(**options):
    def trace(model, x):
        torch._dynamo.reset()
        return torch.compile(model, backend="eager", **options)(x)

    return trace


def exported(strict):
    return lambda model, x: torch.export.export(model, (x,), strict=strict).module()(x)


def made_fx(model, x):
    from torch.fx.experimental.proxy_tensor import make_fx

    return make_fx(model)(x)(x)


TRACERS = {
    "fullgraph": compiled(fullgraph=True),
    "export": exported(strict=False),
    "strict export": exported(strict=True),
    "make_fx": made_fx,
    "vmap": lambda model, x: torch.vmap(model)(x[None])[0],
    "grad": lambda model, x: torch.func.grad(lambda x: model(x).sum())(x),
}


@pytest.mark.parametrize(
    ("tracer", "key"),
    [
        *((tracer, "anchored") for tracer in TRACERS),
        *(("fullgraph", key) for key in list(KEYS)[1:]),
    ],
)
def test_a_stored_winner_else_the_untuned_choice_is_traced(tracer, key, cache_dir, warned):
    x = torch.ones(8)
    assert TRACERS[tracer](Model(key), x).tolist() == [100] * 8
    assert not stored_files(cache_dir) and not warned()
    model = Model(key)
    model.tuner.pin("cpu", model.tunables, (x,), "k[n=102]")
    assert TRACERS[tracer](model, x).tolist() == [102] * 8  # from the store
    model(x)
    assert TRACERS[tracer](model, x).tolist() == [102] * 8  # from a route


@pytest.mark.parametrize("key", KEYS)
@pytest.mark.parametrize("dynamic", [None, True])
def test_where_the_graph_may_break_a_cold_key_is_tuned(key, dynamic):
    torch._dynamo.reset()
    model = Model(key)
    fast = torch.compile(model, backend="eager", dynamic=dynamic)
    for size in (8, 8, 50, 200, 8):
        x = torch.ones(size)
        result = fast(x)
        decision = model.tuner.lookup("cpu", model.tunables, (x,))
        assert {trial.status for trial in decision.trials} == {"ok"}
        assert torch.equal(result, model(x))
    assert model.tuner.stats.tunings == 3


@pytest.mark.parametrize("key", KEYS)
def test_symbolic_sizes_do_not_crash(key, cache_dir):
    x = torch.ones(8)
    assert compiled(fullgraph=True, dynamic=True)(Model(key), x).tolist() == [100] * 8
    program = torch.export.export(Model(key), (x,), dynamic_shapes=[{0: torch.export.Dim.AUTO}])
    assert program.module()(x).tolist() == [100] * 8
    assert not stored_files(cache_dir)


@pytest.mark.parametrize("mode", ["tune", "adaptive", "frozen"])
def test_a_pass_on_meta_or_fake_tensors_leaves_the_key_for_real_ones(mode, cache_dir, tmp_path):
    from torch._subclasses.fake_tensor import FakeTensorMode

    model = Model(mode=mode, record=tmp_path / "misses.jsonl")
    for _ in range(3):
        assert model(torch.ones(8, device="meta")).is_meta
        assert model.tuner.execute(torch.device("meta"), model.tunables, (torch.ones(8),))[0] == 100
        with FakeTensorMode():
            assert model(torch.ones(8)).shape == (8,)
    assert not stored_files(cache_dir) and not (tmp_path / "misses.jsonl").exists()
    model(torch.ones(8))
    assert (model.tuner.stats.tunings, (tmp_path / "misses.jsonl").exists()) == (
        mode == "tune",
        True,
    )


def test_strict_mode_still_refuses_a_key_with_no_result():
    with pytest.raises(NotTuned):
        Model(mode="strict")(torch.ones(8, device="meta"))
