"""A frozen layer calls its kernel directly, for as long as the tuner would choose that."""

import pytest

import rudatune
from rudatune import ops

torch = pytest.importorskip("torch")
nn = torch.nn

from rudatune.torch import freeze  # noqa: E402
from rudatune.tuner.schedule import FIRST_GAP, SamplingPause  # noqa: E402


class TwoBranches(nn.Module):
    """The shortcut runs first, and the other convolution overwrites its result."""

    def __init__(self):
        super().__init__()
        self.shortcut, self.wide = nn.Conv2d(16, 16, 1), nn.Conv2d(16, 16, 3, padding=1)

    def forward(self, x):
        return (self.wide(x) + self.shortcut(x)).relu()


class Layers:
    """A frozen model, and the arguments of the calls that the tuner saw in its latest run."""

    def __init__(self):
        torch.manual_seed(0)
        self.model, self.x, self.seen = TwoBranches().eval(), torch.randn(1, 16, 12, 12), []
        self.frozen = freeze(self.model)

    def run(self, x=None):
        x = self.x if x is None else x
        self.seen.clear()
        with torch.no_grad():
            got, want = self.frozen(x), self.model(x)
        torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-4, equal_nan=True)
        return got

    def pin(self, shortcut, wide):
        self.run()
        calls = list(self.seen)
        for call, name in zip(calls, (shortcut, wide), strict=True):
            ops.TUNER.pin(*call, name)
        self.run()
        return calls


@pytest.fixture
def layers(warm_kernels, monkeypatch):
    layers, execute = Layers(), ops.TUNER.execute

    def noting(*arguments, **options):
        layers.seen.append(arguments)
        return execute(*arguments, **options)

    monkeypatch.setattr(ops.TUNER, "execute", noting)
    with rudatune.configure(mode="frozen"):
        yield layers


def test_only_our_kernels_are_called_directly(layers):
    layers.pin("torch", "winograd[tile=2]")
    layers.run()
    assert [inputs[-2].problem.kernel for _, _, inputs in layers.seen] == [(1, 1)]


def test_a_new_winner_takes_over(layers):
    calls = layers.pin("fallback", "winograd[tile=2]")
    before = layers.run()
    ops.TUNER.pin(*calls[1], "winograd[tile=4]")
    after = layers.run()
    assert not torch.equal(before, after)
    assert torch.equal(layers.run(), after) and not layers.seen


def test_values_that_the_kernel_refuses_go_to_the_next_best(layers):
    layers.pin("fallback", "winograd[tile=4]")
    x = layers.x.clone()
    x[0, 3, 5, 5] = float("nan")
    assert layers.run(x).isnan().sum() == 16 * 9 and len(layers.seen) == 1
    layers.run()
    assert not layers.seen


def test_pytorchs_settings_are_not_overlooked(layers):
    """This rests on Dynamo's guards."""
    layers.run()
    layers.run()
    assert not layers.seen
    threads = torch.get_num_threads()
    try:
        torch.set_num_threads(threads + 1)
        layers.run()
        assert [tunables._spec.threads for _, tunables, _ in layers.seen] == [threads + 1] * 2
        torch.set_num_threads(threads)
        torch.use_deterministic_algorithms(True)
        layers.run()
        assert [next(iter(tunables._spec)).name for _, tunables, _ in layers.seen] == ["torch"] * 2
    finally:
        torch.set_num_threads(threads)
        torch.use_deterministic_algorithms(False)


def test_the_tuner_still_gets_calls_for_a_second_race(layers, monkeypatch):
    monkeypatch.setattr(SamplingPause, "is_over", True)
    monkeypatch.setattr("rudatune.tuner.second_look.CLOSE_ENOUGH", float("inf"))
    with rudatune.configure(mode="tune", workers=1, preset="fast"):
        counts = []
        for _ in range(2 * FIRST_GAP):
            layers.run()
            counts.append(len(layers.seen))
    assert min(counts) == 0 and max(counts[3:]) > 0
