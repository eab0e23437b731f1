"""Frozen models against the models themselves."""

import copy
import gc
import pickle
import weakref

import pytest

import rudatune
from rudatune import ops

torch = pytest.importorskip("torch")
nn, F = torch.nn, torch.nn.functional

from rudatune.testing import each_candidate  # noqa: E402
from rudatune.torch import convert, freeze  # noqa: E402
from rudatune.torch.freezing.constants import CONSTANTS  # noqa: E402
from tests.benchmarks import networks  # noqa: E402


@pytest.fixture(autouse=True)
def calls(warm_kernels, monkeypatch):
    """Each call that the tuner sees, as in `"residual relu"`. Untuned, they are quicker."""
    seen, execute = [], ops.TUNER.execute

    def noting(device, tunables, inputs, **options):
        task = inputs[-2]
        residual = task.residual and ("in-place" if task.in_place else "residual")
        seen.append(" ".join(filter(None, [residual, task.activation])) or task.conv_pass)
        return execute(device, tunables, inputs, **options)

    monkeypatch.setattr(ops.TUNER, "execute", noting)
    torch.manual_seed(0)
    with rudatune.configure(mode="off"):
        yield seen


def trained(model):
    """With norms that do something."""
    for module in model.modules():
        if hasattr(module, "running_var"):
            for tensor in module.running_var, *module.parameters():
                nn.init.uniform_(tensor, 0.5, 1.5)
            nn.init.normal_(module.running_mean, std=0.3)
    return model.eval()


class Model(nn.Module):
    """`run(self, x)`, with the units `a`, `b` and `c`: each a convolution and its norm."""

    def __init__(self, run):
        super().__init__()
        self.a, self.b, self.c = (networks.unit(4, 4, 3, activation=nn.Identity) for _ in range(3))
        self.run = run
        trained(self)

    def forward(self, x):
        return self.run(self, x)


def assert_same(frozen, model, *inputs, tolerance=1e-4, **named):
    own = copy.deepcopy(inputs)
    with torch.no_grad():
        got, want = frozen(*own, **named), model(*inputs, **named)
    torch.testing.assert_close(
        (got, own), (want, inputs), rtol=tolerance, atol=tolerance, check_stride=True
    )


def added_in_place(m, x):
    identity = m.a(x)
    y = m.b(identity)
    y += identity
    y.relu_()
    return y


def added_to_the_shortcut(m, x):
    identity = m.a(x).relu()
    identity += m.c(m.b(identity))
    return identity


def added_to_a_viewed_shortcut(m, x):
    identity = m.a(x)
    view = identity.view(-1)
    identity += m.b(x)
    return view


def added_to_the_input(m, x):
    x += m.a(x)
    return x.relu()


def input_changed_before_the_addition(m, x):
    y = m.a(x)
    x.mul_(2)
    return y + x


def residual_changed_before_the_activation(m, x):
    y = m.a(x) + x
    x.zero_()
    return y.relu()


def viewed_then_written(m, x):
    y = m.a(x)
    view = y.view(2, -1)
    y.relu_()
    return view, m.b(y)


def residual_needed_later(m, x):
    identity = m.a(x)
    return m.c(m.b(x) + identity) * identity


def reshaped_in_place(m, x):
    return m.a(x).unsqueeze_(0)


def statistics_changed(m, x):
    m.a[1].running_mean.add_(1)
    return m.a(x)


def broken_graph(m, x):
    y = m.a(x).relu()
    if y.sum() > 0:
        y = y.view(2, -1).view(y.shape)
    return F.silu(m.b(y) + y)


GRAPHS = {
    "used twice": (lambda m, x: ((y := m.a[0](x)).relu(), m.a[1](y)), ["forward"]),
    "added to itself": (lambda m, x: (y := m.a(x)) + y, ["forward"]),
    "added in place": (added_in_place, ["forward", "residual relu"]),
    "two branches": (
        lambda m, x: F.relu6(torch.add(m.a(x), m.b(x))),
        ["forward", "in-place relu6"],
    ),
    "added to the shortcut": (added_to_the_shortcut, ["relu", "forward", "in-place"]),
    "added to a viewed shortcut": (added_to_a_viewed_shortcut, ["forward"] * 2),
    "added to the input": (added_to_the_input, ["forward"]),
    "input changed": (input_changed_before_the_addition, ["forward"]),
    "residual changed": (residual_changed_before_the_activation, ["residual"]),
    "residual needed later": (residual_needed_later, ["forward", "residual", "forward"]),
    "viewed, then written": (viewed_then_written, ["forward"] * 2),
    "scaled or broadcast": (
        lambda m, x: m.a(x).add(x, alpha=2) + (m.b(x) + x[:1]),
        ["forward"] * 2,
    ),
    "other clamps": (lambda m, x: F.hardtanh(m.a(x)), ["forward"]),
    "pooled and enlarged": (
        lambda m, x: F.interpolate(F.adaptive_avg_pool2d(m.a(x), 1), size=3).view(2, -1),
        ["forward"],
    ),
    "computed weights": (lambda m, x: F.conv2d(m.a(x), m.b[0].weight.tanh()).view(-1), ["forward"]),
    "statistics changed": (statistics_changed, ["forward"]),
    "reshaped in place": (reshaped_in_place, []),
    "no batch axis": (lambda m, x: m.a[0](x[0]), []),
    "graph break": (broken_graph, ["relu", "residual silu"]),
}


@pytest.mark.parametrize("name", GRAPHS)
def test_a_frozen_graph_gives_the_same_values_and_strides_and_fuses_what_is_safe(name, calls):
    run, fused = GRAPHS[name]
    frozen = freeze(model := Model(run))
    for _ in range(2):
        assert_same(frozen, model, torch.randn(2, 4, 5, 6))
    assert calls == fused  # the second call went straight to the kernels


class Break(nn.Module):
    def forward(self, x):
        return x + 1 if x.sum() > 1e30 else x


def test_a_graph_break_in_a_sequence_leaves_the_rest_fused(calls):
    units = networks.unit(4, 4, 1), *networks.unit(4, 4, 1, activation=nn.SiLU)
    model = trained(nn.Sequential(units[0], Break(), *units[1:]))
    for each in model, trained(copy.deepcopy(model)):  # the second has other weights
        assert_same(freeze(each), each, torch.randn(1, 4, 3, 3))
    assert calls == ["relu", "silu"] * 2


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.unit = networks.unit(4, 4, 1)

    def forward(self, x):
        return self.unit(x)


class Looping(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList([Block(), Break(), Block()])

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        return x


def test_blocks_that_share_a_graph_keep_their_own_weights(calls):
    model = trained(Looping())
    assert_same(freeze(model), model, torch.randn(1, 4, 3, 3))
    assert calls == ["relu"] * 2


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("axes", [1, 2, 3])
def test_any_shape_and_format_is_taken_and_the_weights_are_packed_once(axes, calls):
    conv, transposed, norm = (
        getattr(nn, f"{kind}{axes}d") for kind in ("Conv", "ConvTranspose", "BatchNorm")
    )
    layers = conv(3, 4, 2, padding="same"), norm(4, affine=False), nn.ReLU6()
    model = trained(nn.Sequential(*layers, transposed(4, 6, 3, 2, groups=2), norm(6), nn.SiLU()))
    before, frozen = set(CONSTANTS), freeze(model)
    for batch, side in (1, 4), (3, 5), (2, 7), (0, 4):
        assert_same(frozen, model, torch.randn(batch, 3, *[side] * axes))
    assert_same(frozen, model, torch.randn(2, *[4] * axes, 3).movedim(-1, 1))
    assert calls == ["relu6", "dgrad"] * 4
    assert sum(len(CONSTANTS[each].folded) for each in set(CONSTANTS) - before) == 2


def test_every_candidate_runs_a_frozen_layer():
    model, x = Model(lambda m, x: F.silu(m.a(x) + x)), torch.randn(2, 4, 5, 6)
    frozen = freeze(model)
    frozen(x)
    results = dict(each_candidate(lambda: frozen(x)))
    assert {"fallback", "torch"} < results.keys()
    for got in results.values():
        torch.testing.assert_close(got, model(x), rtol=1e-4, atol=1e-4)


def test_a_tuned_model_races_pytorch_and_keeps_one_form_of_each_weight(calls, warned):
    model, before = Model(GRAPHS["added to the shortcut"][0]), set(CONSTANTS)
    frozen, tunings = freeze(model), ops.TUNER.stats.tunings
    with rudatune.configure(mode="tune", workers=1, preset="fast"):
        for _ in range(2):
            assert_same(frozen, model, torch.randn(2, 4, 5, 6))
    assert ops.TUNER.stats.tunings == tunings + 3 and not warned()
    packed = [
        weights
        for each in set(CONSTANTS) - before
        for weights, *_ in CONSTANTS[each].folded.values()
    ]
    assert [len(weights._forms) for weights in packed] == [1] * 3


def test_hooks_run_and_see_what_they_saw(calls):
    model, x, seen = Model(lambda m, x: m.b(m.a(x).relu()).relu()), torch.randn(2, 4, 5, 6), []
    model.a[0].register_forward_hook(lambda _, inputs, output: seen.append(output))
    model.b[1].register_forward_pre_hook(lambda _, inputs: inputs[0] * 2)
    assert_same(freeze(model), model, x)
    torch.testing.assert_close(*seen, check_stride=True)
    assert calls == ["forward"] * 2


def test_arguments_and_results_keep_their_structure():
    class Keywords(nn.Conv2d):
        def forward(self, pair, *, scale=1):
            return {"y": [super().forward(pair[0]) * scale], "rest": pair[1]}

    model = Keywords(4, 4, 1).eval()
    assert_same(freeze(model), model, (torch.randn(2, 4, 3, 3), 7), scale=3)


def test_a_model_in_training_mode_is_refused():
    model = Model(None)
    model.b[1].train()
    with pytest.raises(ValueError, match=r"'b\.1' is in training mode: call model\.eval"):
        freeze(model)
    with pytest.raises(ValueError, match="the model is in training mode"):
        freeze(model.train())
    with pytest.raises(TypeError, match="not builtin_function"):
        freeze(len)


def test_later_changes_have_no_effect_and_copies_work(calls):
    model, x = convert(trained(networks.unit(4, 4, 3))), torch.randn(2, 4, 5, 6)
    with torch.inference_mode():
        frozen = freeze(model)
    original = copy.deepcopy(model)
    for tensor in model.state_dict().values():
        tensor.zero_()
    want = original(x)
    calls.clear()
    for each in frozen.train(), copy.deepcopy(frozen), pickle.loads(pickle.dumps(frozen)):
        torch.testing.assert_close(each(x), want, rtol=1e-4, atol=1e-4)
    assert calls == ["relu"] * 3
    assert (
        not list(frozen.parameters()) and model[0].weight.requires_grad and freeze(frozen) is frozen
    )


def test_gradients_of_the_input_and_autocast_are_left_to_pytorch(calls):
    model, x = Model(added_in_place), torch.randn(2, 4, 5, 6, requires_grad=True)
    frozen = freeze(model)
    got, want = (torch.autograd.grad(each(x).square().sum(), x) for each in (frozen, model))
    torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-4)
    with torch.autocast("cpu"):
        assert_same(frozen, model, x.detach())
    assert not calls


def test_a_bfloat16_model_is_fused_too(calls):
    model = Model(added_in_place).bfloat16()
    assert_same(freeze(model), model, torch.randn(2, 4, 5, 6).bfloat16(), tolerance=0.05)
    assert len(calls) == 2


def test_a_dropped_model_frees_its_packed_weights():
    before, frozen = set(CONSTANTS), freeze(Model(broken_graph))
    frozen(torch.randn(2, 4, 5, 6))
    packed = [
        weakref.ref(folded[0])
        for each in set(CONSTANTS) - before
        for folded in CONSTANTS[each].folded.values()
    ]
    del frozen
    gc.collect()
    gc.collect()
    assert [each() for each in packed] == [None] * 2


@pytest.mark.slow
@pytest.mark.parametrize(("name", "count"), [("mobilenet_v2", 52), ("unet", 23)])
def test_whole_networks_are_fused_throughout(name, count, calls):
    model = trained(networks.NETWORKS[name][0]())
    assert_same(freeze(model), model, torch.randn(1, 3, 32, 32))
    assert len(calls) == count
